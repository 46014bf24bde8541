"""The one verdict on two versions, from what became of each sample of each task."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Literal, Self

from mapl_flow.core import failures
from mapl_flow.core.grouping import grouped
from mapl_flow.core.records import Run
from mapl_flow.core.stats import (
    RISK,
    Difference,
    Interval,
    by_cluster,
    gap_interval,
    interval,
    sure_sign,
    within,
)

# A sample's reward, or why it has none. The last two mark a whole evaluation, whatever its runs scored:
# what the version changes was never called, or the comparison that it was part of gave no verdict.
Outcome = float | Literal["failed", "blocked", "left out", "uncalled", "void"]
# By the task's id, in the order of the samples.
Outcomes = Mapping[str, Sequence[Outcome]]
# By a task's id, a key for its conversation. A task that is not here stands alone.
Conversations = Mapping[str, str]

FAILURES = ("failed", "blocked")
MOST_LOST = 0.1
# Why a job's runs have changed each other, and the remedy.
REMEMBERS = (
    "So the app keeps something from one run to the next, such as a cache or a quota, or a service changed "
    "meanwhile. Keep it only if is_live(), or in the graph's state"
)
_LEFT_OUT = "left out, for a provider's fault or a missing reward, or for what the log lacks"


def outcomes_of(runs: Iterable[Run]) -> Outcomes:
    return dict(grouped((run.task.id, _outcome(run)) for run in runs))


def _outcome(run: Run) -> Outcome:
    match "outside" if failures.met_outage(run) else failures.fault_of(run):
        case "team":
            return "failed"
        case "blocked":
            return "blocked"
        case None if run.reward is not None:
            return float(run.reward)
    return "left out"


def problem_of(outcomes: Outcomes) -> str | None:
    """Why one version's evaluation can give no verdict, if it cannot."""
    count = Counter(one if isinstance(one, str) else "scored" for one in _samples(outcomes))
    if count["uncalled"]:
        return "what it changes was never called"
    if count["void"]:
        return "its evaluation was cut short, or the version that it was set against got no score"
    if not count["scored"]:
        return "none of its runs ended with a reward"
    for kind, what in (("blocked", "blocked"), ("left out", _LEFT_OUT)):
        if count[kind] > MOST_LOST * count.total():
            return f"{count[kind]} of its {count.total()} runs were {what}"
    return None


@dataclass(frozen=True)
class Result:
    """A version's score. Samples of one task are not independent, so the task is the unit.
    Nor are the turns of a conversation, which count as one in an interval.

    `failed` counts the runs that went in at the `floor`, of all the `runs` that went in, with these `values`.
    """

    by_task: Mapping[str, float]
    runs: int
    failed: int
    floor: float
    values: frozenset[float]
    conversations: Conversations

    @property
    def n(self) -> int:
        return len(self.by_task)

    @property
    def mean(self) -> float:
        return fmean(self.by_task.values())

    @cached_property
    def ci95(self) -> Interval | None:
        return interval(by_cluster(self.by_task, self.conversations), self.values)


def results(
    *sides: Outcomes, beside: Iterable[Outcomes] = (), conversations: Conversations | None = None
) -> list[Result]:
    """Each side's score, with one floor for all, and without any sample that one of them left out.

    The floor also covers the rewards `beside` them.
    """
    shared = [task for task in sides[0] if all(task in side for side in sides)]
    kept = {task: own for task in shared if all(own := _kept([side[task] for side in sides]))}
    floor = failures.floor(_rewards(*sides, *beside))
    found = []
    for place in range(len(sides)):
        side = {task: own[place] for task, own in kept.items()}
        means = {task: fmean(floor if isinstance(x, str) else x for x in own) for task, own in side.items()}
        samples = _samples(side)
        values = frozenset(floor if isinstance(one, str) else one for one in samples)
        failed = sum(one in FAILURES for one in samples)
        found.append(Result(means, len(samples), failed, floor, values, conversations or {}))
    return found


def _kept(sides: Sequence[Sequence[Outcome]]) -> list[list[Outcome]]:
    """Of one task. Samples are partners only if there are as many on each side."""
    if len(set(map(len, sides))) > 1:
        return [[one for one in side if one != "left out"] for side in sides]
    whole = [partners for partners in zip(*sides, strict=True) if "left out" not in partners]
    return [[partners[place] for partners in whole] for place in range(len(sides))]


@dataclass(frozen=True)
class Verdict:
    """One version against another, over the tasks that both were given. With a `problem` there is none."""

    ours: Result
    theirs: Result
    problem: str | None
    _rewards: frozenset[float]

    @classmethod
    def of(cls, ours: Outcomes, theirs: Outcomes, conversations: Conversations | None = None) -> Self:
        """Neither side may have a problem of its own."""
        shared = [task for task in ours if task in theirs]
        sides = [{task: side[task] for task in shared} for side in (ours, theirs)]
        new, old = results(*sides, conversations=conversations)
        given = sum(len(_samples(side)) for side in sides)
        lost = given - new.runs - old.runs
        problem = f"{lost} of the two versions' {given} runs were {_LEFT_OUT}"
        return cls(new, old, problem if lost > MOST_LOST * given else None, frozenset(_rewards(*sides)))

    @cached_property
    def gaps(self) -> dict[str, float]:
        pairs = ((task, new, self.theirs.by_task[task]) for task, new in self.ours.by_task.items())
        # Rounding in a mean is no win.
        return {task: 0.0 if math.isclose(new, old) else new - old for task, new, old in pairs}

    @cached_property
    def difference(self) -> Difference:
        return Difference(len(self.gaps), fmean(self.gaps.values()), self.interval(RISK))

    def interval(self, risk: float) -> Interval | None:
        """The true difference lies below it with a chance of at most `risk`, and likewise above it."""
        low, high = min([0.0, *self._rewards]), max([0.0, *self._rewards])
        scale = 1.0 if low == 0 and high <= 1 else high - low
        gaps = by_cluster(self.gaps, self.ours.conversations)
        return within(gap_interval(gaps, scale, risk), -scale, scale)

    @property
    def sign(self) -> int:
        return 0 if self.problem else sure_sign(self.difference.ci95)

    @property
    def holds_back(self) -> bool:
        """Whether `promote` refuses. Failing more often is made up for only by a sure gain."""
        fails_more = self.ours.failed * self.theirs.runs > self.theirs.failed * self.ours.runs
        return bool(self.problem) or math.fsum(self.gaps.values()) < -1e-9 or (fails_more and self.sign < 1)


def in_words(difference: Difference) -> str:
    words = {0: "cannot be told apart from", 1: "scores higher than", -1: "scores lower than"}
    return words[sure_sign(difference.ci95)]


def _samples(outcomes: Outcomes) -> list[Outcome]:
    return [one for own in outcomes.values() for one in own]


def _rewards(*sides: Outcomes) -> list[float]:
    return [one for side in sides for one in _samples(side) if not isinstance(one, str)]
