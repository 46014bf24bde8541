"""Versions: how they scored, what they answer, and which one is live."""

from dataclasses import dataclass
from itertools import islice

from starlette.responses import Response

from mapl_flow.core.records import BASE
from mapl_flow.core.stats import Interval
from mapl_flow.core.versions import Version
from mapl_flow.data.feedback.splits import ancestry
from mapl_flow.evaluation import promotion
from mapl_flow.evaluation.standings import scored, standings, unsettled
from mapl_flow.server.pages import scoreboard
from mapl_flow.server.pages.rendering import link, redirect, render
from mapl_flow.server.pages.visits import RefusalError, Visit
from mapl_flow.store import Store
from mapl_flow.store.releases import Promotion
from mapl_flow.teams.team import Team

_ANSWERS = 25
_EVALUATIONS = 10


@dataclass(frozen=True)
class Board:
    """`previous` is the version that a rollback would make live."""

    team: str
    rows: list[scoreboard.Row]
    scale: Interval
    live: str
    previous: str | None
    history: list[Promotion]


def show_all(visit: Visit) -> Response:
    teams = _teams(visit.store)
    shown = [_team_name(visit)] if visit.get("team") else teams
    return render("versions.html", boards=[_board(visit.store, team) for team in shown], teams=teams)


def show(visit: Visit) -> Response:
    store, team = visit.store, _team_name(visit)
    versions = store.versions(team)
    name, version = _version(visit, team)
    others = [other for other in (BASE, *(one.name for one in versions)) if other != name]
    against = visit.choice("against", others) or (version.parent if version else None)
    evaluations = store.releases.scores(team)
    results = list(islice(scored(evaluations, name), _EVALUATIONS))
    if results and against:
        results += islice(scored(evaluations, against), _EVALUATIONS)
    compared = standings(evaluations, name, against) if against else []
    newest = min(
        (one for one in compared if not one.verdict.problem), key=lambda one: bool(one.agent), default=None
    )
    answers = scoreboard.answers(store, team, name, against, newest) if against else []
    start = visit.serial("from") or 0
    return render(
        "version.html",
        team=team,
        name=name,
        version=version,
        lineage=[BASE, *(one.name for one in reversed(ancestry(version, versions)))] if version else [],
        live=store.releases.live(team),
        others=others,
        against=against,
        results=results,
        scale=scoreboard.scale(result for _, result in results),
        problem=unsettled(evaluations, name),
        standings=compared,
        newest=newest,
        answers=answers,
        start=start,
        end=start + _ANSWERS,
    )


def promote(visit: Visit) -> Response:
    store, team = visit.store, _team_name(visit)
    name, live = _version(visit, team)[0], _still_live(visit, team)
    force = visit.choice("force", ("yes",)) is not None
    try:
        promotion.replace_live(_served(visit, team), name, live, store, force=force)
    except promotion.RefusedError:
        objections = promotion.objections(store, team, name, live)
        return render("refused.html", status=409, team=team, name=name, live=live, objections=objections)
    return redirect(link("/ui/versions", team=team))


def roll_back(visit: Visit) -> Response:
    team = _team_name(visit)
    _still_live(visit, team)
    promotion.rollback(_served(visit, team), store=visit.store)
    return redirect(link("/ui/versions", team=team))


def _teams(store: Store) -> list[str]:
    return sorted({*store.trainings.teams(), *store.releases.teams()})


def _team_name(visit: Visit) -> str:
    if (team := visit.need("team")) not in _teams(visit.store):
        raise RefusalError(
            404, f'Team "{team:.60}" has no version or evaluation. Make one with: mapl-flow train'
        )
    return team


def _version(visit: Visit, team: str) -> tuple[str, Version | None]:
    named = {BASE: None, **{version.name: version for version in visit.store.versions(team)}}
    if (name := visit.need("version")) not in named:
        raise RefusalError(404, f'Team "{team}" has no version "{name:.60}". It has: {", ".join(named)}.')
    return name, named[name]


def _served(visit: Visit, name: str) -> Team | str:
    """With the team itself, a version that it could not run is refused."""
    return visit.served.teams.get(name, name)


def _still_live(visit: Visit, team: str) -> str:
    """The form names the version that was live when its page was made."""
    if (live := visit.store.releases.live(team)) != visit.need("live"):
        raise RefusalError(409, f"{live} has become live since that page was loaded. Open Versions again.")
    return live


def _board(store: Store, team: str) -> Board:
    rows = scoreboard.family_tree(store.versions(team), store.releases.scores(team))
    history = store.releases.history(team)
    *earlier, _ = promotion.live_in_turn(history)
    scale = scoreboard.scale(row.newest[1] for row in rows if row.newest)
    return Board(team, rows, scale, store.releases.live(team), earlier[-1] if earlier else None, history)
