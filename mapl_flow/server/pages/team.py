"""A team's page, the place to start: how its runs are going, and what to do next."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from statistics import fmean

from starlette.responses import Response

from mapl_flow.core.grouping import grouped
from mapl_flow.core.records import BASE, Origin, Run
from mapl_flow.core.sources import Edits, latest_from, reward_from, source_of
from mapl_flow.evaluation.blaming.findings import by_agent
from mapl_flow.evaluation.promotion import objections
from mapl_flow.evaluation.standings import scored
from mapl_flow.server.pages import blame, charts
from mapl_flow.server.pages.call_graph import COLOURS
from mapl_flow.server.pages.rendering import render
from mapl_flow.server.pages.visits import RefusalError, Visit
from mapl_flow.store import Store
from mapl_flow.store.labels import scales_of
from mapl_flow.store.overview import MOST_RUNS, overview
from mapl_flow.store.search import Search, search_runs, team_names

_STRETCHES = 12
_NEWEST = 5
_SHOWN: tuple[Origin, ...] = ("live", "imported", "rollout", "eval")


@dataclass(frozen=True)
class Summary:
    """Of one version's runs. `good` and `bad` count those that people rated so."""

    runs: int
    failed: int
    good: int
    bad: int
    rewards: list[float]
    latency: float

    @property
    def reward(self) -> float | None:
        return fmean(self.rewards) if self.rewards else None


def show(visit: Visit) -> Response:
    store = visit.store
    teams = sorted({*team_names(store), *visit.served.teams})
    newest = search_runs(store, Search(team=visit.get("team"), origins=_SHOWN), size=_NEWEST).runs
    team = visit.get("team") or next((run.team for run in newest), None) or next(iter(teams), None)
    if not team:
        return render("team.html", team=None)
    if team not in teams and not newest:
        raise RefusalError(404, f'There is no team "{team:.60}". Choose one under Team.')
    found = overview(store, team)
    runs = list(map(scales_of(store, team).apply, found.runs))
    source = _reward_source(runs)
    by_version = grouped((run.version, run) for run in runs)
    examined, about = blame.examined(visit, team)
    blamed = by_agent(examined, {run.id: run.blame for run in examined if run.blame})
    total, live = _summary(runs, source), store.releases.live(team)
    measures: dict[str, Callable[[Run], float | None]] = {
        "Rated good by people": lambda run: (side > 0) if (side := _side(run)) else None,
        "Reward": lambda run: reward_from(run, source) if source else None,
        "Failed": lambda run: run.status == "failed",
    }
    colours = {version: place % COLOURS for place, version in enumerate(by_version)}
    return render(
        "team.html",
        team=team,
        teams=teams,
        live=live,
        total=total,
        limit=MOST_RUNS if len(runs) == MOST_RUNS else None,
        since=runs[0].started_at if runs else None,
        source=source,
        versions={version: _summary(own, source) for version, own in by_version.items()},
        colours=colours,
        charts=list(filter(None, (_over_time(*one, runs, colours) for one in measures.items()))),
        frame=charts,
        agents=found.agents,
        errors=found.errors,
        blamed=blamed,
        examined=len(examined),
        basis=about["basis"],
        newest=[run for run in newest if run.team == team],
        next_step=_next_step(store, team, live, total, has_blame=any(r.version == live for r in examined)),
    )


def _side(run: Run) -> int:
    rating = latest_from(run, "person")
    return rating.side() if rating else 0


def _reward_source(runs: Sequence[Run]) -> str | None:
    """Of the rewards that are no person's, the one that has scored the most runs."""
    given = grouped((source_of(f), run.id) for run in runs for f in run.feedback if f.value is not None)
    current = sorted(given.keys() - {"person"} - Edits(runs).outdated(None))
    return max(current, key=lambda name: len(set(given[name])), default=None)


def _summary(runs: Sequence[Run], source: str | None) -> Summary:
    sides = list(map(_side, runs))
    rewards = [value for run in runs if source and (value := reward_from(run, source)) is not None]
    failed = sum(run.status == "failed" for run in runs)
    latency = fmean(run.latency for run in runs) if runs else 0.0
    return Summary(len(runs), failed, sides.count(1), sides.count(-1), rewards, latency)


def _over_time(
    name: str, measure: Callable[[Run], float | None], runs: Sequence[Run], colours: dict[str, int]
) -> charts.Chart | None:
    """A line for each version, through its means over equal stretches of time."""
    measured = [
        (run.version, run.started_at.timestamp(), v) for run in runs if (v := measure(run)) is not None
    ]
    if not measured:
        return None
    first, last = (end(run.started_at for run in runs).timestamp() for end in (min, max))
    width = (last - first) / _STRETCHES * 1.000001 or 1.0
    stretches = grouped(((version, (at - first) // width), (at, value)) for version, at, value in measured)
    points = grouped(
        (version, (fmean(at for at, _ in own), fmean(value for _, value in own)))
        for (version, _), own in sorted(stretches.items(), key=lambda item: item[0][1])
    )
    form = "%b %d" if last - first > 3 * 86400 else "%b %d, %H:%M" if last - first > 600 else "%H:%M:%S"
    return charts.over_time(
        name,
        points,
        colours,
        lambda at: f"{datetime.fromtimestamp(at, UTC):{form}}",
        (first, last),
        is_share=name != "Reward",
    )


def _next_step(store: Store, team: str, live: str, total: Summary, *, has_blame: bool) -> tuple[str, str]:
    """Why, and the command."""
    names = [version.name for version in store.versions(team)]
    was_live = {BASE, live, *(one.version for one in store.releases.history(team))}
    if names and (latest := names[-1]) not in was_live:
        if not any(scored(store.releases.scores(team), latest)):
            words = f"mapl-flow eval TEAM --tasks logged:held-out --version {latest} --against {live}"
            return f"{latest} has not been evaluated.", words
        release = store.releases.traffic(team).release
        if not release and not objections(store, team, latest, live):
            words = f"mapl-flow promote {latest} --team {shlex.quote(team)} --share 0.1"
            return f"{latest} is evaluated, and has no traffic yet.", words
    if not total.runs:
        return "The team has no runs yet.", 'mapl-flow run TEAM --input "Hello"'
    if not (total.good or total.bad or total.rewards or total.failed):
        return "No run is rated. Open one and press Good or Bad, or:", "mapl-flow feedback RUN --thumb down"
    if not has_blame and (total.bad or total.failed or len(set(total.rewards)) > 1):
        return "Find the agent at fault in the bad runs.", "mapl-flow blame TEAM"
    if has_blame:
        return (
            "Have an expert model of your choice improve the blamed agents' instructions.",
            "mapl-flow train prompts TEAM --expert openai/gpt-4o",
        )
    return "See what these runs can train.", "mapl-flow check sft TEAM"
