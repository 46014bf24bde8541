"""A task of one letter for each agent, which preferences can teach."""

from mapl_flow import evaluate
from toy_task import toy_team

TASK = ["1"]
# In this order, the model starts at about 5% for each of "b" and "B".
LETTERS = "a3012bB:"
FAST = {"learning_rate": 0.01, "progress": False}


def cases(task, run):
    return ((run.outputs["low"] == "b") + (run.outputs["up"] == "B")) / 2


def team_of(model, **settings):
    """Each agent writes one token, which at first is seldom the right one."""
    return toy_team(model, max_tokens=1, **{"reward": cases, **settings})


def assert_learned(team, version, reward=cases):
    result = evaluate(team, TASK, reward=reward, version=version, against="base", samples=24, progress=False)
    assert result.against.mean < 0.25
    assert result.mean > result.against.mean + 0.3


SMALL = {"tasks": TASK, "steps": 2, "samples": 4, **FAST}


def varied(task, run):
    return sum(sum(call.completion_ids or ()) for call in run.calls)
