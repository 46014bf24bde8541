"""What an evaluation was made on. It is stored with the scores, so that later ones can tell an edit."""

from collections.abc import Sequence
from pathlib import Path
from types import FunctionType

from mapl_flow.core.records import BASE, Run, digest, spelled
from mapl_flow.core.text.templates import placeholders
from mapl_flow.rewards import Reward, reward_name
from mapl_flow.rewards.names import reward_source
from mapl_flow.teams.edits import team_hash
from mapl_flow.teams.team import Team


def app_of(team: Team) -> str:
    """The same at every version."""
    return team_hash(team.with_version(BASE))


def place_of(reward: Reward) -> str | None:
    """What an edit leaves as it is. None for a reward that could not be told from another by it."""
    if reward_source(reward) == "judge":
        name = reward_name(reward).rpartition("@")[0]
        return None if name == "judge" else name
    if type(reward) is FunctionType and "<" not in reward.__code__.co_qualname:
        return digest([Path(reward.__code__.co_filename).parts[-2:], reward.__code__.co_qualname])
    return None


def questions_of(team: Team, runs: Sequence[Run]) -> dict[str, str]:
    """By a task's id, a hash of what the team saw of it. A reference answer is no part of that."""
    if not team.built_in:
        given = ("input", "config", "context")
        return {run.task.id: digest([run.start[key] for key in given]) for run in runs if run.start}
    texts = (text or "" for agent in team.agents.values() for text in (agent.system, agent.prompt))
    shown = sorted({name for text in texts for name in placeholders(text)})
    found = {}
    for task in (run.task for run in runs):
        filled = [task.fields[key] for name in shown if (key := spelled(name, task.fields.keys()))]
        found[task.id] = digest([task.input, task.messages, filled])
    return found
