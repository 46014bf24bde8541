"""The one verdict on a release to a share of traffic, from its threads' feedback and failures."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from statistics import fmean
from typing import Any, NamedTuple

from mapl_flow.core import failures, sequential
from mapl_flow.core.grouping import grouped
from mapl_flow.core.sequential import Kind
from mapl_flow.core.sources import reward_from, source_of, sources_in
from mapl_flow.core.stats import RISK, Interval
from mapl_flow.core.tally import counted
from mapl_flow.evaluation.verdicts import MOST_LOST
from mapl_flow.store import Store
from mapl_flow.store.release_runs import Assigned, release_runs
from mapl_flow.store.releases import Release

_STARS = 5.0
_MOST_KNOWN = 100_000
_READ_AT_ONCE = 100
# Whether a provider failed a run, by the run's id and latency. That takes a slow read of its calls.
_was_outage: dict[tuple[str, float], bool] = {}


class Thread(NamedTuple):
    """One with a rating or a run that failed. `failed` counts the team's own, and `outages` a provider's."""

    tag: str
    ratings: Sequence[float] = ()
    failed: int = 0
    outages: int = 0


@dataclass(frozen=True)
class Side:
    """`rated`, `failed` and `outages` count threads. `mean` has the team's failures at the floor."""

    version: str
    threads: int
    runs: int
    rated: int
    mean: float | None
    failed: int
    outages: int


@dataclass(frozen=True)
class ReleaseVerdict:
    """`threads` and `runs` are counts, by the release's tag. `source` is whose ratings these are."""

    release: Release
    threads: Mapping[str, int]
    runs: Mapping[str, int]
    notable: Sequence[Thread]
    source: str | None = None

    @cached_property
    def _scale(self) -> Interval:
        """The floor and the best rating. Thumbs end at 1, and stars at 5."""
        given = [rating for thread in self.notable for rating in thread.ratings]
        best = max([1.0, *given])
        return failures.floor(given), best if best == 1 else max(best, _STARS)

    @cached_property
    def _scores(self) -> Mapping[Kind, float]:
        """Every failure is seen, and few ratings. So a failure weighs as much as its chance of a rating."""
        (low, high), sides = self._scale, self.release.tags
        sound = [one for one in self.notable if not one.failed]
        rated = sum(bool(one.ratings) for one in sound)
        lost = len(self.notable) - rated
        coverage = rated / (sum(self.threads.values()) - lost) if rated else 0.0
        scores: dict[Kind, float] = {}
        for one in self.notable:
            if weight := coverage if one.failed else float(bool(one.ratings)):
                score = (fmean([*one.ratings, *[low] * one.failed]) - low) / (high - low)
                kind = Kind(*sides[one.tag], score)
                scores[kind] = scores.get(kind, 0.0) + weight
        return scores

    @property
    def _is_comparable(self) -> bool:
        return len({kind.is_new for kind in self._scores}) == 2

    @cached_property
    def sides(self) -> tuple[Side, Side]:
        """The new version's, and the live one's."""
        return self._side(self.release.version, is_new=True), self._side(self.release.against, is_new=False)

    def _side(self, version: str, *, is_new: bool) -> Side:
        tags = {tag for tag, (new, _) in self.release.tags.items() if new == is_new}
        own, (low, high) = [one for one in self.notable if one.tag in tags], self._scale
        scores = {kind: weight for kind, weight in self._scores.items() if kind.is_new == is_new}
        mean = fmean([kind.score for kind in scores], list(scores.values())) if scores else None
        return Side(
            version,
            threads=sum(self.threads.get(tag, 0) for tag in tags),
            runs=sum(self.runs.get(tag, 0) for tag in tags),
            rated=sum(bool(one.ratings) for one in own),
            mean=None if mean is None else low + mean * (high - low),
            failed=sum(bool(one.failed) for one in own),
            outages=sum(bool(one.outages) for one in own),
        )

    @property
    def difference(self) -> float | None:
        """In the ratings' own units, as the intervals are."""
        low, high = self._scale
        return sequential.difference(self._scores) * (high - low) if self._is_comparable else None

    @cached_property
    def ci95(self) -> Interval | None:
        if not self._is_comparable:
            return None
        (low, high), ends = self._scale, sequential.difference_interval(self._scores)
        return ends[0] * (high - low), ends[1] * (high - low)

    @cached_property
    def problem(self) -> str | None:
        """Why the ratings give no verdict, if they do not."""
        lost = Counter[bool]()
        for one in self.notable:
            lost[self.release.tags[one.tag][0]] += one.outages
        for side, is_new in zip(self.sides, (True, False), strict=True):
            if lost[is_new] > MOST_LOST * side.runs:
                return f"A provider failed {lost[is_new]:,} of the {side.runs:,} runs of {side.version}."
        return None

    @cached_property
    def outcome(self) -> str:
        """One of "fails more", "worse", "better" and "undecided"."""
        failed = Counter(Kind(*self.release.tags[one.tag]) for one in self.notable if one.failed)
        if failed and sequential.fails_more(list(failed), list(failed.values())):
            return "fails more"
        if self.problem:
            return "undecided"
        kinds, counts = list(self._scores), list(self._scores.values())
        if self._is_comparable and sequential.exceeds(sequential.mirrored(kinds), counts, 0):
            return "worse"
        if self._is_comparable and sequential.exceeds(kinds, counts, 0, self.release.risk):
            return "better"
        return "undecided"

    @property
    def holds_back(self) -> bool:
        return self.outcome in ("fails more", "worse")

    def summary(self) -> dict[str, Any]:
        own = {key: getattr(self.release, key) for key in ("version", "against", "share", "ending")}
        own |= {"created_at": self.release.created_at, "ended_at": self.release.ended_at}
        figures = {key: getattr(self, key) for key in ("source", "difference", "ci95", "outcome")}
        return {**own, "sides": {side.version: vars(side) for side in self.sides}, **figures}

    def __str__(self) -> str:
        new, old = self.sides
        said = ""
        if self.outcome == "fails more":
            said = f"{new.version} fails more often than {old.version}: in {new.failed:,} of "
            said += f"{counted(new.threads, 'thread')}, against {old.failed:,} of {old.threads:,}."
        if self.problem:
            return said or f"There is no verdict on {new.version} against {old.version}. {self.problem}"
        if not self.ci95:
            return said or f"There is no feedback yet to compare {new.version} with {old.version} on."
        by = "" if self.source in (None, "person") else f" by {str(self.source).partition('@')[0]}"
        said += f" Against {old.version}, {new.version} is rated {self.difference:+.3f} "
        said += f"({self.ci95[0]:+.3f} to {self.ci95[1]:+.3f}){by}, "
        said += f"on {counted(new.rated + old.rated, 'thread')}."
        if self.outcome == "undecided" and self.ci95[0] > 0 and not math.isclose(self.release.risk, RISK):
            said += f" This round needs a {1 - 2 * self.release.risk:.3%} interval above 0."
        elif self.outcome != "fails more":
            words = {"undecided": "cannot be told apart from", "better": "is better than"}
            said += f" It {words.get(self.outcome, 'is worse than')} {old.version}."
        return said.strip()


def release_verdict(store: Store, release: Release) -> ReleaseVerdict:
    """By people's ratings, or if there are none, by the reward that was the first to rate one of its runs.

    If a later one could take over, to try another judge would change what the release is decided by.
    """
    found = release_runs(store, release)
    runs, outages = [one.run for one in found.notable], _outages(store, found.notable)

    def rank(source: str) -> tuple[bool, datetime]:
        given = (one for run in runs for one in run.feedback)
        own = (one for one in given if source_of(one).partition("@")[0] == source.partition("@")[0])
        return source != "person", min(one.created_at for one in own)

    def by(source: str | None) -> ReleaseVerdict:
        threads = []
        for (tag, _), own in grouped(((one.tag, one.thread), one.run) for one in found.notable).items():
            kept = [run for run in own if run.id not in outages]
            given = (reward_from(run, source) for run in kept if source and run.status != "failed")
            failed, outside = sum(run.status == "failed" for run in kept), len(own) - len(kept)
            ratings = [rating for rating in given if rating is not None]
            if ratings or failed or outside:
                threads.append(Thread(tag, ratings, failed, outside))
        return ReleaseVerdict(release, found.threads, found.runs, threads, source)

    sources = sorted(sources_in(runs, None), key=rank)
    verdict = by(sources[0] if sources else None)
    # A few thumbs must not clear a version that the reward has found to be worse.
    is_open = verdict.source == "person" and verdict.outcome == "undecided"
    if is_open and sources[1:] and (other := by(sources[1])).holds_back:
        return other
    return verdict


def _outages(store: Store, assigned: Sequence[Assigned]) -> set[str]:
    """The ids of the runs that a provider failed. A model that is not there to be called is no outage."""
    failed = [one for one in assigned if one.run.status == "failed" or one.has_failed_call]
    found = {one.run.id: _was_outage.get((one.run.id, one.run.latency)) for one in failed}
    found |= {
        one.run.id: failures.fault_of(one.run) == "outside" for one in failed if not one.has_failed_call
    }
    if len(_was_outage) > _MOST_KNOWN:
        _was_outage.clear()
    unknown = [run for run, known in found.items() if known is None]
    for start in range(0, len(unknown), _READ_AT_ONCE):
        for run in store.by_id(unknown[start : start + _READ_AT_ONCE]).values():
            is_outage = failures.met_outage(run) and not failures.had_no_access(run)
            found[run.id] = _was_outage[run.id, run.latency] = is_outage
    return {run for run, is_outage in found.items() if is_outage}


def newest_verdict(store: Store, team: str) -> ReleaseVerdict | None:
    """On the team's release that is going, or else on its last, unless the live version has changed since."""
    releases, history = store.releases.shares(team), store.releases.history(team)
    ended = releases[-1].ended_at if releases else None
    if not releases or (ended and history and history[-1].created_at > ended):
        return None
    return release_verdict(store, releases[-1])
