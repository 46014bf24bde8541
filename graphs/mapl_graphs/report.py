"""What `report` shows of a routing team, a reasoner and an mmoa team, beside each version's score."""

import copy
from collections.abc import Sequence
from functools import partial
from statistics import fmean

from mapl_flow.core.errors import InputError, suggest
from mapl_flow.core.records import Run, Task
from mapl_flow.evaluation.analyses import Report
from mapl_flow.evaluation.compare import score_teams
from mapl_flow.evaluation.turns import Turns
from mapl_flow.store import Store
from mapl_flow.teams.team import Team
from mapl_graphs.layouts import Cascade, Layers, Routing
from mapl_graphs.reasoners.measures import lengths_of, rate, reasoning_row
from mapl_graphs.reasoners.page import page
from mapl_graphs.reasoners.roles import in_three_roles, is_reasoner
from mapl_graphs.routers.measures import routing_row

# How many tasks' reasoning is cut up and rated.
_RATED = 8


def report(
    team: Team,
    versions: Sequence[str],
    tasks: Sequence[Task],
    store: Store,
    *,
    samples: int,
    seed: int,
    concurrency: int,
    category: str | None,
) -> Report:
    if not (isinstance(team.layout, Routing | Cascade | Layers) or is_reasoner(team)):
        raise InputError(
            f'There are reports for the structures routing, mmoa, scma and single, and "{team.name}" has '
            "none of them. Score it with: mapl-flow eval"
        )
    if category and not any(category in task.fields for task in tasks):
        raise InputError(f'The tasks have no column "{category}". {suggest(category, tasks[0].fields)}')
    teams = {one.version_name: one for one in (team.with_version(name, store) for name in versions)}
    score = partial(
        score_teams, tasks=tasks, store=store, samples=samples, seed=seed, concurrency=concurrency
    )
    if isinstance(team.layout, Layers):
        return Report(score({"moa": _as_moa(list(teams.values())[-1], team.layout), **teams}))
    if isinstance(team.layout, Cascade):
        order, newest = team.layout.order, list(teams.values())[-1]
        # The last agent comes first, so that each difference is from what a cascade has to match.
        result = score({f"{name} alone": _alone(newest, name) for name in reversed(order)} | teams)
        return Report(result, {e.label: _asked(order, e.runs) for e in result.teams if e.label in teams})
    if isinstance(team.layout, Routing):
        result = score(teams)
        return Report(
            result,
            {e.label: routing_row(teams[e.label], e.runs, category or "category") for e in result.teams},
        )

    def in_all_roles(scorer: str, roles: Team) -> Sequence[Run]:
        label = f"{roles.version_name}, {scorer} scorer"
        return Turns({label: roles}, tasks[:_RATED], store, 1, seed, concurrency, True).runs()[label]

    in_three_roles(team, frozen=True).check(tasks)
    result = score({label: in_three_roles(one, frozen=True, alone=True) for label, one in teams.items()})
    lengths = {entry.label: lengths_of(team, entry.runs) for entry in result.teams}
    rated = {label: rate(one, in_all_roles) for label, one in teams.items()}
    measures = {label: reasoning_row(lengths[label], rated[label]) for label in teams}
    return Report(result, measures, page(team.name, result.teams, lengths, rated))


def _asked(order: Sequence[str], runs: Sequence[Run]) -> dict[str, float]:
    """The share of the runs in which each agent was asked."""
    called = [{call.agent for call in run.calls} for run in runs]
    return {f"asked/{name}": fmean(name in own for own in called) for name in order if called}


def _alone(team: Team, name: str) -> Team:
    one = copy.copy(team)
    one.roles, one.agents = [name], {name: team.agents[name]}
    one = one.restructured("single").with_weights(team.version_name, lambda _: team.agents[name].weights)
    one.name = f"{team.name} ({name})"
    return one


def _as_moa(team: Team, layout: Layers) -> Team:
    """The same agents, with the same weights, all running in every layer."""
    moa = team.restructured("moa", layers=layout.count, aggregator=layout.aggregator)
    moa = moa.with_weights(team.version_name, lambda agent: team.agents[agent.name].weights)
    moa.name = f"{team.name} (moa)"
    return moa
