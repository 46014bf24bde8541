"""Rewards: functions that score a run. Each built-in one is a file here."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

from mapl_flow.core.caps import CapError, all_or_nothing
from mapl_flow.core.errors import AccessError, InputError, UnreachableError, describe, finite, last_line
from mapl_flow.core.process.threads import run_on_loop
from mapl_flow.core.records import Feedback, Run, Score, Task
from mapl_flow.rewards.names import counts_under as counts_under
from mapl_flow.rewards.names import function_of, in_use
from mapl_flow.rewards.names import is_scored as is_scored
from mapl_flow.rewards.names import reward_name as reward_name
from mapl_flow.rewards.names import reward_source as reward_source

Reward = Callable[[Task, Run], float | Score | Awaitable[float | Score | None] | None]

# Given the agents' names and the tasks, raises InputError if the reward could not score them.
RewardCheck = Callable[[Sequence[str], Sequence[Task]], None]


# A model that the reward asks cannot be had. That is no fault of one run.
NO_MODEL = (AccessError, UnreachableError)
REWARDS_AT_ONCE = 8


def checked_by(check: RewardCheck) -> Callable[[Reward], Reward]:
    """Attach a check that jobs run before they spend anything on the reward's runs."""

    def attach(reward: Reward) -> Reward:
        reward.check = check  # type: ignore[attr-defined]
        return reward

    return attach


def check_reward(reward: Reward | None, agents: Sequence[str], tasks: Sequence[Task]) -> None:
    if check := getattr(reward, "check", None) or getattr(getattr(reward, "func", None), "check", None):
        check(agents, tasks)


def score(reward: Reward, run: Run) -> Feedback:
    """Apply a reward. Whatever goes wrong, short of `NO_MODEL` or a cap, the value is missing and never 0."""
    name, source = reward_name(reward), reward_source(reward)
    try:
        with in_use(reward), all_or_nothing():
            result: Any = reward(run.task, run)
            if inspect.iscoroutine(result):
                result = run_on_loop("rewards", result).result()
        if result is None:
            return Feedback(None, source, name)
        if not isinstance(result, Score):
            result = Score(result)
        metrics = {str(key): finite(value, f'The metric "{key}"') for key, value in result.metrics.items()}
        return Feedback(finite(result.value, "A reward"), source, name, metrics=metrics)
    except (*NO_MODEL, CapError):
        raise
    except (Exception, SystemExit) as error:
        return missing(reward, error)


def missing(reward: Reward, error: BaseException) -> Feedback:
    source = reward_source(reward)
    place = _place(error, reward) if source == "function" else ""
    return Feedback(None, source, reward_name(reward), error=describe(error) + place)


def _place(error: BaseException, reward: Reward) -> str:
    """The last line of the reward's own file that the error passed through."""
    file = getattr(getattr(function_of(reward), "__code__", None), "co_filename", "")
    line = last_line(error, file)
    return f" ({Path(file).name}, line {line})" if line and not isinstance(error, InputError) else ""
