"""What an evaluation was made on. It is stored with the scores, as later verdicts need it too."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from types import FunctionType
from typing import Any

from mapl_flow.core.call_marks import LOOKUP, RETRIEVAL
from mapl_flow.core.records import BASE, Run, Task, digest, spelled
from mapl_flow.core.text.templates import placeholders
from mapl_flow.data.feedback.logs import in_pages
from mapl_flow.rewards import Reward, reward_name
from mapl_flow.rewards.names import reward_source
from mapl_flow.runtime.state_codec import as_json
from mapl_flow.store import Store
from mapl_flow.store.earlier_runs import app_starts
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
        return {run.task.id: digest(_given_in(run.start)) for run in runs if run.start}
    texts = (text or "" for agent in team.agents.values() for text in (agent.system, agent.prompt))
    shown = sorted({name for text in texts for name in placeholders(text)})
    found = {}
    for task in (run.task for run in runs):
        filled = [task.fields[key] for name in shown if (key := spelled(name, task.fields.keys()))]
        found[task.id] = digest([task.input, task.messages, filled])
    return found


def _given_in(start: Mapping[str, Any]) -> Any:
    held = [saved["values"] for saved in start["checkpoints"]]
    return as_json([start["input"], start["config"], start["context"], held])


def retrieved_in(runs: Sequence[Run]) -> dict[str, dict[str, str]]:
    """By a task's id and a hash of a search, a hash of what it found. The app's hash covers no database.

    Nor does it cover which version an inner team is at, so that counts as found too.
    """
    found: dict[str, dict[str, str]] = {}
    for run in runs:
        for team, version in (run.start or {}).get("inner_versions", {}).items():
            if team != run.team:
                found.setdefault(run.task.id, {})[digest(team)[:12]] = version
        for call in run.calls:
            if call.settings.get(LOOKUP) == RETRIEVAL and call.raw and call.status == "ok":
                asked = digest([call.settings, call.tool_calls[0]["function"]])[:12]
                found.setdefault(run.task.id, {}).setdefault(asked, digest(call.output)[:12])
    return found


def conversations_of(store: Store, team: str, tasks: Sequence[Task]) -> dict[str, str]:
    """By a task's id, a key that the turns of one conversation share. They are not independent."""
    turns = {task.id: _turns(task) for task in tasks}
    # The longest comes last. Tasks that only share some examples are no turns of each other.
    last = {
        turn: task for task in sorted(turns, key=lambda task: len(turns[task])) for turn in turns[task][:-1]
    }
    found = {task: last.get(own[-1], task) for task, own in turns.items()}
    for ids in in_pages(turns):
        for task, (newest, *_) in app_starts(store, team, ids, ["checkpoints"]).items():
            # An app with no checkpointer may give all its runs one thread.
            if newest["thread"] and newest.get("checkpoints"):
                found[task] = digest(newest["thread"])
    return found


def _turns(task: Task) -> list[str]:
    """A hash of what the user has said up to each turn."""
    said = [*(one.get("content") for one in task.messages if one["role"] == "user"), task.input]
    return [*accumulate(said, lambda before, text: digest([before, text]), initial="")][1:]
