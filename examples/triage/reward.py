import re

from mapl_flow import Score

NAMED = {"queue": r"billing|delivery|login", "order": r"\d+"}


def right(task, outputs):
    """By agent, whether its answer names the expected queue or number, and no other."""
    return {
        agent: set(re.findall(NAMED[agent], text.lower())) == {task.fields[agent]}
        for agent, text in outputs.items()
    }


def filed(task, run):
    """The share of the two fields that is right. It is for evaluation: training never sees it."""
    parts = right(task, run.outputs)
    return Score(sum(parts.values()) / len(parts), parts)
