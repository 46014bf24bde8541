"""How well a reward agrees with people: on which of two runs is better, and on their ratings."""

from bisect import bisect_left, bisect_right, insort
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from mapl_flow.core.records import Preference, Run
from mapl_flow.core.stats import Interval, share_interval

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
    latest = {(frozenset((p.winner, p.loser)), p.name): p for p in preferences if p.source == "person"}
    votes = Counter((p.winner, p.loser) for p in latest.values())
    return [(winner, loser) for (winner, loser), count in votes.items() if count > votes[loser, winner]]


def rating_by_people(run: Run) -> float | None:
    """The mean of each person's latest rating of the whole run."""
    own = (f for f in run.feedback if f.source == "person" and f.agent is None)
    latest = {f.name: f.value for f in own if f.value is not None}
    return fmean(latest.values()) if latest else None


def on_preferences(outcomes: Sequence[int | None]) -> PreferenceAgreement:
    """An outcome is 1 if the reward chose the run that people did, -1 if the other, and 0 for a tie."""
    count = Counter(outcomes)
    decided = count[1] + count[-1]
    share = count[1] / decided if decided else None
    ci95 = None if share is None else share_interval(share, decided)
    return PreferenceAgreement(
        len(outcomes), count[1], count[-1], count[0], count[None], share, ci95, decided >= ENOUGH_PAIRS
    )


def on_ratings(rated: Sequence[tuple[float, float]]) -> RatingAgreement:
    """For (rating, reward): among pairs rated differently, the share in that order less the share reversed.

    Spearman's and Kendall's correlations cannot reach 1 against thumbs up and down, and this can.
    """
    by_rating: dict[float, list[float]] = defaultdict(list)
    for rating, reward in rated:
        by_rating[rating].append(reward)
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
    # Pairs that share a run are not independent, so count only as many as can be made without sharing.
    # Unlike a bootstrap, this leaves room for doubt when a few runs are in perfect order.
    separate = min(len(rated) // 2, len(rated) - max(map(len, by_rating.values())))
    share = in_order / pairs
    low, high = share_interval(share, separate)
    return RatingAgreement(len(rated), 2 * share - 1, (2 * low - 1, 2 * high - 1), separate >= ENOUGH_PAIRS)
