"""Preference pairs: from rewards and from stored preferences, and as the tokens that they differ in."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations, product
from typing import Literal

from mapl_flow.core.answers import answers_in
from mapl_flow.core.failures import fault_of, floored
from mapl_flow.core.records import Preference, Run
from mapl_flow.data.feedback.logs import latest_preferences, settled_pairs
from mapl_flow.models.agent import Agent
from mapl_flow.models.engine.requests import Example
from mapl_trainers.loop.tokens import to_example
from mapl_trainers.objectives.groups import Group, content_order

Ranking = Literal["winner", "gap"]


@dataclass(frozen=True)
class Pair:
    """A run that is on both sides stands for itself with a person's corrections, and without."""

    winner: Run
    loser: Run


def top_pairs(group: Group, k: int, by: Ranking) -> list[Pair]:
    """The k best pairs, by the winner's reward or by the gap. Ties are no pairs."""
    return _top(permutations(zip(group.runs, group.rewards, strict=True), 2), k, by)


def best_pairs(ours: Sequence[Run], theirs: Sequence[Run], k: int, by: Ranking) -> list[Pair]:
    """The k best pairs of one run from each side, whichever side wins."""
    rewards = {run.id: run.reward for run in floored([*ours, *theirs])}
    left, right = (
        [(run, reward) for run in side if (reward := rewards[run.id]) is not None] for side in (ours, theirs)
    )
    return _top([*product(left, right), *(() if ours is theirs else product(right, left))], k, by)


def _top(candidates: Iterable[Sequence[tuple[Run, float]]], k: int, by: Ranking) -> list[Pair]:
    def rank(pair: Sequence[tuple[Run, float]]) -> tuple[float, float]:
        (_, won), (_, lost) = pair
        return (won, won - lost) if by == "winner" else (won - lost, won)

    ordered = [pair for pair in candidates if pair[0][1] > pair[1][1]]
    return [Pair(won, lost) for (won, _), (lost, _) in sorted(ordered, key=rank, reverse=True)[:k]]


def pairs_by_task(
    runs: Sequence[Run], groups: Sequence[Group], preferences: Sequence[Preference], k: int, by: Ranking
) -> dict[str, list[Pair]]:
    """A stored preference is always kept. On its two runs it overrules rewards, and its giver's last."""
    ended = {run.id: run for run in runs if run.status == "ok"}
    usable = {run.id: run for run in runs if fault_of(run) in (None, "team")}
    latest = latest_preferences(preferences)
    stated = [
        Pair(ended[p.winner], usable[p.loser]) for p in latest if p.winner in ended and p.loser in usable
    ]
    settled = settled_pairs(latest, runs)
    derived = [pair for group in groups for pair in top_pairs(group, k, by)]

    by_task: dict[str, list[Pair]] = defaultdict(list)
    for pair in sorted(stated, key=lambda pair: (content_order(pair.winner), content_order(pair.loser))):
        by_task[pair.winner.task.id].append(pair)
    for pair in derived:
        if frozenset((pair.winner.id, pair.loser.id)) not in settled:
            by_task[pair.winner.task.id].append(pair)
    return dict(by_task)


# For each agent, by name: how many more times the winner made each call than the loser did.
Contrast = Mapping[str, Mapping[Example, int]]


def contrast(pair: Pair, agents: Sequence[Agent]) -> Contrast:
    """A call that both runs share cancels, and is left out. So is an agent with no other call."""
    found = {}
    for agent in agents:
        surplus = Counter(to_example(call, agent) for call in answers_in(pair.winner, agent.name))
        surplus.subtract(to_example(call, agent) for call in answers_in(pair.loser, agent.name))
        if differing := {example: count for example, count in surplus.items() if count}:
            found[agent.name] = differing
    return found
