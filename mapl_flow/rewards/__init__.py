"""Rewards: functions that score a run. Each built-in one is a file here."""

import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

from mapl_flow.errors import InputError, describe
from mapl_flow.records import Feedback, Run, Score, Task

Reward = Callable[[Task, Run], float | Score | None]

# Given the agents' names and the tasks, raises InputError if the reward could not score them.
RewardCheck = Callable[[Sequence[str], Sequence[Task]], None]


def checked_by(check: RewardCheck) -> Callable[[Reward], Reward]:
    """Attach a check that jobs run before they spend anything on the reward's runs."""

    def attach(reward: Reward) -> Reward:
        reward.check = check  # type: ignore[attr-defined]
        return reward

    return attach


def reward_name(reward: Reward) -> str:
    """The name that a reward's values are stored under."""
    inner = getattr(reward, "func", reward)
    return str(getattr(inner, "__name__", type(inner).__name__))


def score(reward: Reward, run: Run) -> Feedback:
    """Apply a reward. Whatever goes wrong, the value is missing and never 0."""
    name = reward_name(reward)
    try:
        result = reward(run.task, run)
        if result is None:
            return Feedback(None, "function", name)
        if not isinstance(result, Score):
            result = Score(result)
        metrics = {str(key): finite(value, f'The metric "{key}"') for key, value in result.metrics.items()}
        return Feedback(finite(result.value, "A reward"), "function", name, metrics=metrics)
    except Exception as error:
        return Feedback(None, "function", name, error=describe(error))


def finite(value: Any, what: str) -> float:
    # NumPy's booleans and one-element tensors are not `Real`, but have `item`.
    number = value.item() if hasattr(value, "item") else value
    if not isinstance(number, Real) or not math.isfinite(number):
        raise InputError(f"{what} must be a finite number, not {value!r:.60}.")
    return float(number)
