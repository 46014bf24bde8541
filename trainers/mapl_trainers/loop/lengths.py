"""Noticing that a team is paid for writing more."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import correlation, fmean

from scipy.special import stdtr

from mapl_flow.core.answers import answers_in, is_cut_off
from mapl_flow.core.grouping import grouped
from mapl_flow.core.records import Run

logger = logging.getLogger(__name__)

# Low, as it looks after every step and at every agent.
_RISK = 0.005
# A smaller rise is not worth a warning: a factor for the length, and a difference for the share cut off.
_LONGER, _MORE_CUT_OFF = 1.2, 0.15
_FEWEST = 6
_ADVICE = "Read some answers, and check that the reward does not pay for length alone."

# For a task in one step: the step's number, the mean reward, and an agent's two `lengths`.
_Point = tuple[float, float, float, float]


def lengths(runs: Sequence[Run], agent: str | None = None) -> dict[str, float]:
    """The mean length of the answers, and the share of them that was cut off."""
    if not (answers := [call for run in runs for call in answers_in(run, agent)]):
        return {}
    # An imported call may have no count.
    tokens = fmean(call.output_tokens or len(call.output) / 4 for call in answers)
    return {"answer_tokens": tokens, "cut_off": fmean(map(is_cut_off, answers))}


class LengthWatch:
    """Warns once. A task is the unit, as its runs are alike."""

    def __init__(self) -> None:
        self._warned = False
        self._fresh: dict[str, list[_Point]] = defaultdict(list)
        # By agent and then by task: the `lengths` of its worst runs and of its best.
        self._ranked: dict[str, dict[str, list[dict[str, float]]]] = defaultdict(dict)

    def sampled(self, step: int, runs: Sequence[Run]) -> None:
        """For fresh runs: whether they grow longer from step to step, while their reward rises."""
        for own in _rewarded_by_task(runs):
            reward = fmean(run.reward or 0 for run in own)
            for agent in _speakers(own):
                found = lengths(own, agent)
                self._fresh[agent].append((step, reward, found["answer_tokens"], found["cut_off"]))
        for agent, points in self._fresh.items():
            if len(points) < _FEWEST:
                continue
            steps, rewards, tokens, cut = zip(*points, strict=True)
            third = len(points) // 3
            first, last = (
                [*map(fmean, zip(*part, strict=True))] for part in (points[:third], points[-third:])
            )
            if last[1] > first[1] and _rises(steps, rewards):
                rise = f"By step {step} it goes from {first[1]:.3g} to {last[1]:.3g}, and"
                self._warn_if(rise, agent, first[2:], last[2:], _rises(steps, tokens), _rises(steps, cut))

    def ranked(self, runs: Sequence[Run]) -> None:
        """For runs that were made earlier: whether a task's best are longer than its worst."""
        for own in _rewarded_by_task(runs):
            rewards = {run.reward or 0 for run in own}
            ends = [[run for run in own if run.reward == end] for end in (min(rewards), max(rewards))]
            for agent in _speakers(own) if len(rewards) > 1 else ():
                if all(sides := [lengths(end, agent) for end in ends]):
                    self._ranked[agent][own[0].task.id] = sides
        for agent, tasks in self._ranked.items():
            if len(tasks) < _FEWEST:
                continue
            keys = "answer_tokens", "cut_off"
            worst, best = (
                [fmean(own[side][key] for own in tasks.values()) for key in keys] for side in (0, 1)
            )
            sure = [_above_zero([high[key] - low[key] for low, high in tasks.values()]) for key in keys]
            self._warn_if("From a task's worst runs to its best,", agent, worst, best, *sure)

    def _warn_if(
        self, rise: str, agent: str, low: Sequence[float], high: Sequence[float], longer: bool, more_cut: bool
    ) -> None:
        said = []
        if longer and high[0] >= _LONGER * low[0]:
            said.append(f"grow from {low[0]:.0f} to {high[0]:.0f} tokens")
        if more_cut and high[1] >= low[1] + _MORE_CUT_OFF:
            said.append(f"go from {low[1]:.0%} to {high[1]:.0%} cut off")
        if said and not self._warned:
            self._warned = True
            logger.warning(
                'The reward rises along with length. %s the answers of "%s" %s. %s',
                rise,
                agent,
                " and ".join(said),
                _ADVICE,
            )


def _rewarded_by_task(runs: Sequence[Run]) -> list[list[Run]]:
    distinct = {run.id: run for run in runs if run.reward is not None and run.status == "ok"}
    return list(grouped((run.task.id, run) for run in distinct.values()).values())


def _speakers(runs: Sequence[Run]) -> list[str]:
    return sorted({call.agent for run in runs for call in answers_in(run)})


def _rises(steps: Sequence[float], values: Sequence[float]) -> bool:
    if len(set(steps)) < 2 or len(set(values)) < 2:
        return False
    r, freedom = correlation(steps, values), len(steps) - 2
    return _is_sure(r * math.sqrt(freedom), 1 - r * r, freedom)


def _above_zero(gaps: Sequence[float]) -> bool:
    mean, freedom = fmean(gaps), len(gaps) - 1
    return _is_sure(mean * math.sqrt(freedom), fmean((gap - mean) ** 2 for gap in gaps), freedom)


def _is_sure(effect: float, variance: float, freedom: int) -> bool:
    """Student's one-sided test."""
    return effect > 0 and (variance <= 0 or stdtr(freedom, -effect / math.sqrt(variance)) < _RISK)
