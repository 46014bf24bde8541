"""Before a job pays for model calls, it shows its plan, and may be refused."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from mapl_flow.core.errors import MaplFlowError
from mapl_flow.core.escapes import inert
from mapl_flow.rewards import Reward
from mapl_flow.rewards.judge import Judge

P = TypeVar("P")


@dataclass(frozen=True)
class Plan:
    summary: str
    uses_api: bool

    def __str__(self) -> str:
        return self.summary


def is_api_judge(reward: Reward | None) -> bool:
    """Only a judge's calls can be counted, and not those that a reward function makes."""
    return isinstance(reward, Judge) and not reward.is_local


def agree_on(plan: P, confirm: Callable[[P], bool] | None, *, show: bool = True) -> None:
    if show:
        print(inert(str(plan)), file=sys.stderr)
    if confirm and not confirm(plan):
        raise MaplFlowError("The plan was refused, and nothing was spent on it.")
