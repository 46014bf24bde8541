"""Preference pairs: from rewards and from stored preferences, and as the tokens that they differ in."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import Literal

from mapl_flow.agent import Agent
from mapl_flow.engine.work import Example
from mapl_flow.records import Preference, Run
from mapl_trainers.examples import own_calls, to_example
from mapl_trainers.groups import Group, content_order

Ranking = Literal["winner", "gap"]


@dataclass(frozen=True)
class Pair:
    winner: Run
    loser: Run


def top_pairs(group: Group, k: int, by: Ranking) -> list[Pair]:
    """The k best pairs, by the winner's reward or by the gap. Ties are no pairs."""
    rewards = group.rewards
    ordered = [(w, l) for w, l in permutations(range(len(rewards)), 2) if rewards[w] > rewards[l]]  # noqa: E741

    def rank(pair: tuple[int, int]) -> tuple[float, float]:
        won, lost = rewards[pair[0]], rewards[pair[1]]
        return (won, won - lost) if by == "winner" else (won - lost, won)

    return [
        Pair(group.runs[won], group.runs[lost]) for won, lost in sorted(ordered, key=rank, reverse=True)[:k]
    ]


def pairs_by_task(
    runs: Sequence[Run], groups: Sequence[Group], preferences: Sequence[Preference], k: int, by: Ranking
) -> dict[str, list[Pair]]:
    """A stored preference is always kept. On its two runs it overrules rewards, and its giver's last."""
    usable = {run.id: run for run in runs if run.status == "ok"}
    latest = {(frozenset((p.winner, p.loser)), p.source, p.name): p for p in preferences}
    stated = [
        Pair(usable[p.winner], usable[p.loser])
        for p in latest.values()
        if p.winner in usable and p.loser in usable
    ]
    settled = {both for both, _, _ in latest}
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
        surplus = Counter(to_example(call, agent) for call in own_calls(pair.winner, agent))
        surplus.subtract(to_example(call, agent) for call in own_calls(pair.loser, agent))
        if differing := {example: count for example, count in surplus.items() if count}:
            found[agent.name] = differing
    return found
