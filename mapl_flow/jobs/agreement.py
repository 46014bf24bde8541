"""How well a reward agrees with people: on which of two runs is better, and on their ratings."""

from bisect import bisect_left, bisect_right, insort
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from mapl_flow.core.grouping import grouped
from mapl_flow.core.holding import last_words
from mapl_flow.core.records import Preference, Run, digest
from mapl_flow.core.scales import comparable
from mapl_flow.core.stats import Interval, share_interval, units_of
from mapl_flow.jobs.comparisons import Comparison

# With fewer independent pairs, an interval spans most of the scale.
ENOUGH_PAIRS = 10


@dataclass(frozen=True)
class PreferenceAgreement:
    """Of `n` pairs, those that the reward ordered as people did, the other way, alike, or not at all.

    `share` is of the pairs that it put in some order.
    """

    n: int
    agreed: int
    disagreed: int
    ties: int
    missing: int
    share: float | None
    ci95: Interval | None
    enough: bool


@dataclass(frozen=True)
class RatingAgreement:
    """Somers' D over the `n` runs with both a rating and a reward. None if all were rated alike."""

    n: int
    correlation: float | None
    ci95: Interval | None
    enough: bool


def preferred_by_people(preferences: Iterable[Preference]) -> list[tuple[str, str]]:
    """Each pair once, as (winner, loser), by the majority of each person's latest word on it."""
    latest = last_words(p for p in preferences if p.source == "person")
    votes = Counter((p.winner, p.loser) for p in latest)
    return [(winner, loser) for (winner, loser), count in votes.items() if count > votes[loser, winner]]


def _rating_by_people(run: Run) -> float | None:
    """The mean of each person's latest rating of the whole run."""
    latest = [one.value or 0.0 for one in run.ratings if one.agent is None]
    return fmean(latest) if latest else None


def on_preferences(compared: Sequence[Comparison]) -> PreferenceAgreement:
    """In each comparison, the first run is the one that people preferred."""
    count = Counter(one.outcome for one in compared)
    counts = (len(compared), count[1], count[-1], count[0], count[None])
    if not (decided := [(one.first, one.second) for one in compared if one.outcome]):
        return PreferenceAgreement(*counts, None, None, False)
    units = _units([run for pair in decided for run in pair])
    involved = Counter(unit for first, second in decided for unit in units[first.id] | units[second.id])
    share, trials = count[1] / len(decided), _trials(len(decided), involved.values())
    return PreferenceAgreement(*counts, share, share_interval(share, trials), trials >= ENOUGH_PAIRS)


def on_ratings(scored: Sequence[tuple[Run, float]]) -> RatingAgreement:
    """Among pairs of runs that people rated differently, the share in that order less the share reversed.

    Spearman's and Kendall's correlations cannot reach 1 against thumbs up and down, and this can.
    """
    alike = zip(comparable([run for run, _ in scored]), (value for _, value in scored), strict=True)
    rated = [(run, rating, value) for run, value in alike if (rating := _rating_by_people(run)) is not None]
    units = _units([run for run, _, _ in rated])
    by_rating = grouped((rating, value) for _, rating, value in rated)
    by_unit: dict[str, Counter[float]] = defaultdict(Counter)
    for run, rating, _ in rated:
        for unit in units[run.id]:
            by_unit[unit][rating] += 1
    if len(by_rating) < 2:
        return RatingAgreement(len(rated), None, None, False)
    lower: list[float] = []
    pairs, in_order = 0, 0.0
    for _, rewards in sorted(by_rating.items()):
        pairs += len(lower) * len(rewards)
        # A tie in the reward counts as half.
        in_order += sum(bisect_left(lower, reward) + bisect_right(lower, reward) for reward in rewards) / 2
        for reward in rewards:
            insort(lower, reward)

    def involved(own: Counter[float]) -> float:
        # A pair within the unit is met from both of its runs, so each meeting counts half.
        total = own.total()
        return sum(n * (len(rated) - len(by_rating[rating]) - (total - n) / 2) for rating, n in own.items())

    share, trials = in_order / pairs, _trials(pairs, list(map(involved, by_unit.values())))
    low, high = share_interval(share, trials)
    return RatingAgreement(len(rated), 2 * share - 1, (2 * low - 1, 2 * high - 1), trials >= ENOUGH_PAIRS)


def _units(runs: Iterable[Run]) -> dict[str, set[str]]:
    """By each run's id, what it may share with others: its task, and its conversation if it is in one."""
    distinct = {run.id: run for run in runs}.values()
    units = units_of([(run.thread, run.task) for run in distinct])
    return {run.id: {unit, digest(run.input)} for run, unit in zip(distinct, units, strict=True)}


def _trials(pairs: int, involved: Collection[float]) -> float:
    """How many independent pairs these are worth, if those that share a unit always come out alike.

    `involved` counts the pairs that each unit is in. Either term bounds the share's variance: the first by
    the unit with the most pairs, and the second (Kish's) by the chance that two pairs share a unit.
    Unlike a bootstrap, this leaves room for doubt when a few runs are in perfect order.
    """
    return max(pairs / max(involved), pairs**2 / sum(n**2 for n in involved))
