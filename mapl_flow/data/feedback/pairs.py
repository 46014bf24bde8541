"""Preference pairs: two runs of which one is better. Trainers, `export dpo` and `check` all take these."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from heapq import nlargest
from itertools import chain, permutations, product
from math import isqrt
from typing import Literal

from mapl_flow.core.answers import as_corrected, rival_answers, said
from mapl_flow.core.failures import floored
from mapl_flow.core.grouping import grouped
from mapl_flow.core.records import TIE, Call, Preference, Run
from mapl_flow.data.feedback.corrections import without_stale_corrections
from mapl_flow.data.feedback.groups import Group, content_order, group_runs, is_teams_work
from mapl_flow.data.feedback.logs import Logs, in_pages, latest_preferences

Ranking = Literal["winner", "gap", "spread"]

PAIRS_PER_TASK = 16


@dataclass(frozen=True)
class Pair:
    """A run that is on both sides stands for itself with its corrections, and without.

    `by_person` says that it comes from a person's preference, ratings or correction.
    """

    winner: Run
    loser: Run
    by_person: bool = field(default=False, compare=False)

    @property
    def is_correction(self) -> bool:
        return self.winner.id == self.loser.id


@dataclass(frozen=True)
class AnswerPair:
    """Two answers of one agent to the same prompt. `run` is the better one's."""

    run: Run
    chosen: Call
    rejected: Call


def top_pairs(group: Group, k: int, by: Ranking) -> list[Pair]:
    """The k best pairs, by the winner's reward, by the gap, or spread over the rewards. Ties are no pairs."""
    every = permutations(zip(group.runs, group.rewards, strict=True), 2)
    return _top((pair for pair in every if _are_rivals(pair[0][0], pair[1][0])), group.rewards, k, by)


def _are_rivals(one: Run, other: Run) -> bool:
    """Of the logged runs, a replay is compared only with the one that it replays."""
    is_alike = (one.origin == "counterfactual") == (other.origin == "counterfactual")
    return is_alike or one.source == other.id or other.source == one.id


def best_pairs(ours: Sequence[Run], theirs: Sequence[Run], k: int, by: Ranking) -> list[Pair]:
    """The k best pairs of one run from each side, whichever side wins."""
    rewards = {run.id: run.reward for run in floored([*ours, *theirs])}
    left, right = (
        [(run, reward) for run in side if (reward := rewards[run.id]) is not None] for side in (ours, theirs)
    )
    every = [*product(left, right), *(() if ours is theirs else product(right, left))]
    return _top(every, (reward for _, reward in (*left, *right)), k, by)


def _top(
    candidates: Iterable[Sequence[tuple[Run, float]]], rewards: Iterable[float], k: int, by: Ranking
) -> list[Pair]:
    ordered = (pair for pair in candidates if pair[0][1] > pair[1][1])
    rungs = _rungs(sorted(set(rewards)), k)
    seen: Counter[tuple[float, float]] = Counter()

    def rank(pair: Sequence[tuple[Run, float]]) -> tuple[float, float]:
        (_, won), (_, lost) = pair
        if by == "spread":
            if not {won, lost} <= rungs:
                return False, won - lost
            seen[won, lost] += 1
            return True, -seen[won, lost]
        return (won, won - lost) if by == "winner" else (won - lost, won)

    return [Pair(won, lost) for (won, _), (lost, _) in nlargest(k, ordered, key=rank)]


def _rungs(rewards: Sequence[float], k: int) -> set[float]:
    """As many as k pairs can all compare, evenly spaced by rank from the lowest to the highest."""
    gaps = max((isqrt(8 * k + 1) - 1) // 2, 1)
    return {rewards[round(i * (len(rewards) - 1) / gaps)] for i in range(gaps + 1) if rewards}


def pairs_by_task(
    runs: Sequence[Run],
    groups: Sequence[Group],
    preferences: Sequence[Preference],
    k: int = PAIRS_PER_TASK,
    by: Ranking = "winner",
    *,
    source: str | None = None,
) -> dict[str, list[Pair]]:
    """Every stored preference and correction, and the k best pairs by people's ratings and of each group.

    On its two runs, a preference or a tie overrules their ratings, and those overrule their rewards. With
    a `source` that is not people, their ratings make no pairs.
    """
    usable = {run.id: run for run in runs if is_teams_work(run)}
    ended = {run.id: run for run in usable.values() if run.status == "ok"}
    latest = latest_preferences(preferences)
    stated = [
        Pair(ended[p.winner], usable[p.loser], p.source == "person")
        for p in latest
        if p.winner in ended and p.loser in usable
    ]
    stated.sort(key=lambda pair: (content_order(pair.winner), content_order(pair.loser)))
    ties = ((run.id, tag.split(":")[1]) for run in runs for tag in run.tags if tag.startswith(TIE))
    settled = {*(frozenset((p.winner, p.loser)) for p in latest), *map(frozenset, ties)}
    by_people = source in (None, "person") and any(
        one.agent is None for run in ended.values() for one in run.ratings
    )
    rated = group_runs(runs, "person", warn=False)[0] if by_people else []
    derived = []
    for own, by_person in ((rated, True), (groups, False)):
        ranked = (replace(pair, by_person=by_person) for group in own for pair in top_pairs(group, k, by))
        derived += [pair for pair in ranked if _both(pair.winner, pair.loser) not in settled]
        if by_person:
            every = (permutations(zip(group.runs, group.rewards, strict=True), 2) for group in own)
            settled |= {_both(one, other) for (one, won), (other, lost) in chain(*every) if won > lost}
    corrected = (
        Pair(run, run, any(one.source == "person" for one in run.corrections))
        for run in map(without_stale_corrections, runs)
        if run.corrections
    )
    return dict(grouped((pair.winner.task.id, pair) for pair in chain(stated, derived, corrected)))


def _both(one: Run, other: Run) -> frozenset[str]:
    return frozenset((one.id, other.id))


def count_by_people(groups: Iterable[Iterable[Pair]]) -> int:
    """A pair that is drawn several times counts once."""
    return len({id(pair) for pairs in groups for pair in pairs if pair.by_person})


def whole_pairs(pairs: Iterable[Pair], logs: Logs) -> Iterator[Pair]:
    """Each as `whole_pair` gives it. Corrected runs come first."""
    for page in in_pages(sorted(pairs, key=lambda pair: not pair.is_correction)):
        whole = logs.whole(run.id for pair in page for run in (pair.winner, pair.loser))
        yield from (whole_pair(pair, whole) for pair in page)


def whole_pair(pair: Pair, whole: Mapping[str, Run]) -> Pair:
    """With its runs' calls, and a corrected run's corrections swapped into the winner."""
    won, lost = whole[pair.winner.id], whole[pair.loser.id]
    better = as_corrected(replace(won, corrections=pair.winner.corrections)) if pair.is_correction else won
    return replace(pair, winner=better, loser=lost)


def answer_pairs(pair: Pair) -> list[AnswerPair]:
    """Where an agent was asked the same on both sides of a whole pair, and answered differently."""
    won, lost = pair.winner, pair.loser
    if pair.is_correction:
        # By place, as an agent may have been asked the same more than once.
        calls = zip(won.calls, lost.calls, strict=True)
        return [AnswerPair(won, better, call) for better, call in calls if said(better) != said(call)]
    return [AnswerPair(won, *rivals) for rivals in rival_answers(won, lost)]
