"""What `report` shows of a routing team, a reasoner and an mmoa team, beside each version's score."""

from collections.abc import Sequence
from functools import partial

from mapl_flow.core.errors import InputError, suggest
from mapl_flow.core.records import Run, Task
from mapl_flow.evaluation.analyses import Report
from mapl_flow.evaluation.compare import score_teams
from mapl_flow.evaluation.evaluate import evaluation_runs
from mapl_flow.store import Store
from mapl_flow.teams.team import Team
from mapl_graphs.layouts import Layers, Routing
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
    if not (isinstance(team.layout, Routing | Layers) or is_reasoner(team)):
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
    if isinstance(team.layout, Routing):
        result = score(teams)
        return Report(
            result,
            {e.label: routing_row(teams[e.label], e.runs, category or "category") for e in result.teams},
        )

    def in_all_roles(scorer: str, roles: Team) -> Sequence[Run]:
        label = f"{roles.version_name}, {scorer} scorer"
        return evaluation_runs(label, roles, tasks[:_RATED], store, 1, seed, concurrency, True)

    in_three_roles(team, frozen=True).check(tasks)
    result = score({label: in_three_roles(one, frozen=True, alone=True) for label, one in teams.items()})
    lengths = {entry.label: lengths_of(team, entry.runs) for entry in result.teams}
    rated = {label: rate(one, in_all_roles) for label, one in teams.items()}
    measures = {label: reasoning_row(lengths[label], rated[label]) for label in teams}
    return Report(result, measures, page(team.name, result.teams, lengths, rated))


def _as_moa(team: Team, layout: Layers) -> Team:
    """The same agents, with the same weights, all running in every layer."""
    moa = team.restructured("moa", layers=layout.count, aggregator=layout.aggregator)
    moa = moa.with_weights(team.version_name, lambda agent: team.agents[agent.name].weights)
    moa.name = f"{team.name} (moa)"
    return moa
