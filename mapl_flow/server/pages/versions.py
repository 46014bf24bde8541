"""Versions: how they scored, what they answer, and which one is live."""

from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from starlette.responses import Response

from mapl_flow.core.errors import InputError
from mapl_flow.core.records import BASE
from mapl_flow.core.stats import Interval
from mapl_flow.core.versions import Version
from mapl_flow.data.feedback.splits import ancestry
from mapl_flow.evaluation import promotion
from mapl_flow.evaluation.release_verdicts import ReleaseVerdict, newest_verdict
from mapl_flow.evaluation.standings import scored, standings, unsettled
from mapl_flow.server.pages import scoreboard
from mapl_flow.server.pages.rendering import link, redirect, render
from mapl_flow.server.pages.version_settings import changed_settings
from mapl_flow.server.pages.visits import RefusalError, Visit
from mapl_flow.store import Store
from mapl_flow.store.releases import Promotion, Traffic
from mapl_flow.teams.team import Team

_ANSWERS = 25
_EVALUATIONS = 10


@dataclass(frozen=True)
class Board:
    """`previous` is the version that a rollback would make live.

    `is_untested` says that nothing has compared the live version with that one.
    """

    team: str
    rows: list[scoreboard.Row]
    scale: Interval
    traffic: Traffic
    verdict: ReleaseVerdict | None
    previous: str | None
    history: list[Promotion]
    is_untested: bool


def show_all(visit: Visit) -> Response:
    teams = _teams(visit.store)
    shown = [_team_name(visit)] if visit.get("team") else teams
    boards = [_board(visit.store, team) for team in shown]
    return render("versions.html", boards=boards, teams=teams, after=visit.get("after"))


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
    start, verdict = visit.serial("from") or 0, newest_verdict(store, team)
    return render(
        "version.html",
        team=team,
        name=name,
        version=version,
        lineage=[BASE, *(one.name for one in reversed(ancestry(version, versions)))] if version else [],
        traffic=store.releases.traffic(team),
        released=verdict if verdict and name in (verdict.release.version, verdict.release.against) else None,
        others=others,
        against=against,
        changed_settings=changed_settings(versions, name, against),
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
    name, traffic = _version(visit, team)[0], _unchanged(visit, team)
    force = visit.choice("force", ("yes",)) is not None
    try:
        promotion.replace_live(_served(visit, team), name, traffic, store, share=_share(visit), force=force)
    except promotion.RefusedError:
        objections = promotion.objections(store, team, name, traffic.live)
        shown = {"team": team, "name": name, "traffic": traffic, "percent": visit.get("percent")}
        return render("refused.html", status=409, objections=objections, **shown)
    return redirect(link("/ui/versions", team=team, after="promote"))


def roll_back(visit: Visit) -> Response:
    team = _team_name(visit)
    promotion.roll_back(_served(visit, team), _unchanged(visit, team), visit.store)
    return redirect(link("/ui/versions", team=team, after="rollback"))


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


def _share(visit: Visit) -> float | None:
    if (percent := visit.get("percent")) is None:
        return None
    with suppress(ValueError):
        if 0 < float(percent) <= 100:
            return round(float(percent) / 100, 12)
    raise InputError(f'"percent" must be above 0 and at most 100, and not "{percent:.60}".')


def _unchanged(visit: Visit, team: str) -> Traffic:
    """The form names the live version and the release that there were when its page was made."""
    traffic = visit.store.releases.traffic(team)
    if traffic.live != visit.need("live"):
        raise RefusalError(
            409, f"{traffic.live} has become live since that page was loaded. Open Versions again."
        )
    if (traffic.release and traffic.release.id) != visit.get("release"):
        raise RefusalError(
            409, "A release has begun or ended since that page was loaded. Open Versions again."
        )
    return traffic


def _board(store: Store, team: str) -> Board:
    rows = scoreboard.family_tree(store.versions(team), store.releases.scores(team))
    history = store.releases.history(team)
    *earlier, _ = promotion.live_in_turn(history)
    scale = scoreboard.scale(row.newest[1] for row in rows if row.newest)
    traffic, verdict = store.releases.traffic(team), newest_verdict(store, team)
    previous = earlier[-1] if earlier else None
    was_released = any(
        (one.version, one.against) == (traffic.live, previous) for one in store.releases.shares(team)
    )
    is_untested = previous and not (
        was_released or standings(store.releases.scores(team), traffic.live, previous)
    )
    return Board(team, rows, scale, traffic, verdict, previous, history, bool(is_untested))
