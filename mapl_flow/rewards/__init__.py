"""Rewards: functions that score a run. Each built-in one is a file here."""

import inspect
import os
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

from mapl_flow.core.caps import CapError, all_or_nothing
from mapl_flow.core.errors import AccessError, InputError, UnreachableError, describe, finite, last_line
from mapl_flow.core.process.threads import run_on_loop
from mapl_flow.core.records import Feedback, Run, Score, Task
from mapl_flow.rewards.basis import noting_basis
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


def unsuitable(task: Task, field: str, reward: str, fix: str) -> InputError:
    """The error for a task that a reward cannot score."""
    problem = "no" if task.fields.get(field) in (None, "") else "a malformed"
    shown = " ".join(task.input.split())
    return InputError(
        f'The task "{shown[:60]}{"..." * (len(shown) > 60)}" has {problem} "{field}", '
        f"which the {reward} reward needs. {fix}"
    )


def require_posix(reward: str) -> None:
    if os.name != "posix":
        raise InputError(f"The {reward} reward needs the process limits of Linux or macOS. Use WSL.")


def check_reward(reward: Reward | None, agents: Sequence[str], tasks: Sequence[Task]) -> None:
    if check := getattr(reward, "check", None) or getattr(getattr(reward, "func", None), "check", None):
        check(agents, tasks)


def score(reward: Reward, run: Run) -> Feedback:
    """Apply a reward. Whatever goes wrong, short of `NO_MODEL` or a cap, the value is missing and never 0."""
    name, source = reward_name(reward), reward_source(reward)
    try:
        with in_use(reward), all_or_nothing(), noting_basis(reward, name, run) as basis:
            result: Any = reward(run.task, run)
            if inspect.iscoroutine(result):
                result = run_on_loop("rewards", result).result()
        if result is None:
            return Feedback(None, source, name, comment=basis.comment())
        if not isinstance(result, Score):
            result = Score(result)
        metrics = {str(key): finite(value, f'The metric "{key}"') for key, value in result.metrics.items()}
        value = finite(result.value, "A reward")
        return Feedback(value, source, name, metrics=metrics, comment=basis.comment())
    except (*NO_MODEL, CapError):
        raise
    except (Exception, SystemExit) as error:
        return missing(reward, error)


def missing(reward: Reward, error: BaseException) -> Feedback:
    """The error's text ends with the last line of the reward's own file that it passed through."""
    source, text = reward_source(reward), describe(error)
    file = getattr(getattr(function_of(reward), "__code__", None), "co_filename", "")
    if source == "function" and not isinstance(error, InputError) and (line := last_line(error, file)):
        text += f" ({Path(file).name}, line {line})"
    return Feedback(None, source, reward_name(reward), error=text)
