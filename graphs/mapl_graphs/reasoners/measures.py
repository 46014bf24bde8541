"""A reasoner on evaluation runs: how long it reasons, and what its scorer and a frozen one make of that."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from mapl_flow.core.records import Run
from mapl_flow.teams.team import Team
from mapl_graphs.layouts import Roles
from mapl_graphs.reasoners.chain import Chain, chain_in, reasoner_tokens, usable_replies
from mapl_graphs.reasoners.roles import in_three_roles, reasoner_of


@dataclass(frozen=True)
class Rated:
    """Runs in all three roles. `scorer` is "own" if that has the version's weights, and else "frozen"."""

    scorer: str
    runs: Sequence[Run]
    chains: Sequence[Chain]


def lengths_of(team: Team, runs: Sequence[Run]) -> list[tuple[int, float]]:
    """Each scored run's tokens of reasoning and answer, and its reward."""
    name = reasoner_of(team).name
    return [(reasoner_tokens(run, name), run.reward) for run in runs if run.reward is not None]


def rate(team: Team, run_all: Callable[[str, Team], Sequence[Run]]) -> list[Rated]:
    """A trained scorer is paid for rating everything 5, so a frozen one stands beside it."""
    own = in_three_roles(team, frozen=False)
    assert isinstance(own.layout, Roles)
    scorers = {"own": own} if own.agents[own.layout.scorer].weights.adapter else {}
    found = []
    for scorer, roles in (scorers | {"frozen": in_three_roles(team, frozen=True)}).items():
        runs = [run for run in run_all(scorer, roles) if run.status == "ok"]
        found.append(Rated(scorer, runs, [chain_in(run, own.layout) for run in runs]))
    return found


def reasoning_row(lengths: Sequence[tuple[int, float]], rated: Sequence[Rated]) -> dict[str, float]:
    row = {"length": fmean(tokens for tokens, _ in lengths)} if lengths else {}
    for one in rated:
        if ratings := [rating for chain in one.chains if chain.scorer_usable for rating in chain.importance]:
            row[f"importance/{one.scorer}"] = fmean(ratings)
        row |= {f"usable/{one.scorer} {role}": fmean(own) for role, own in usable_replies(one.chains).items()}
    return row
