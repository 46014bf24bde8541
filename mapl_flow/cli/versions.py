"""`versions list`, `versions export`, `promote` and `rollback`."""

from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from mapl_flow.cli import options
from mapl_flow.cli.printing import clip, interval, minute, note, number, say, say_json, table
from mapl_flow.core.errors import InputError
from mapl_flow.core.records import BASE

if TYPE_CHECKING:
    from mapl_flow import Store, Team, Version
    from mapl_flow.evaluation.release_verdicts import ReleaseVerdict
    from mapl_flow.store.releases import Traffic

VersionName = Annotated[str, Argument(metavar="V", help="v1, latest, live or base.")]
TeamName = Annotated[
    str | None,
    Option("--team", metavar="NAME", help="A team's name or file, if several teams have versions."),
]


def _team(given: str | None, store: "Store") -> "Team | str":
    if given is not None:
        return options.team_or_name(given)
    teams = store.trainings.teams()
    if not teams:
        raise InputError(f"{store.database.name} has no versions. Make one with: mapl-flow train")
    if len(teams) > 1:
        raise InputError(f"Several teams have versions. Choose one with --team: {', '.join(teams)}.")
    return teams[0]


def stored_version(name: str, team: str | None, store: "Store") -> "Version":
    from mapl_flow.evaluation import promotion

    if not (found := store.version(promotion.name_of(_team(team, store)), name)):
        raise InputError(f'"{name}" is the untrained team, which has no weights or training of its own.')
    return found


def summaries_of(team: str, store: "Store", verdict: "ReleaseVerdict | None" = None) -> list[dict[str, Any]]:
    """Base first. `evaluation` is the newest that gave a score. `verdict` is on the newest release."""
    from mapl_flow.data.feedback.splits import ancestry
    from mapl_flow.evaluation.release_verdicts import newest_verdict
    from mapl_flow.evaluation.standings import scored, unsettled

    trained, traffic, scores = store.versions(team), store.releases.traffic(team), store.releases.scores(team)
    live, verdict = traffic.live, verdict or newest_verdict(store, team)
    shares = (
        {one.version: one.share, live: round(1 - one.share, 12)} if (one := traffic.release) else {live: 1.0}
    )
    summaries = []
    for version in [None, *trained]:
        name = version.name if version else BASE
        own: dict[str, Any] = {
            key: getattr(version, key, None) for key in ("parent", "algorithm", "steps", "created_at")
        }
        own["lineage"] = [*(one.name for one in (ancestry(version, trained) if version else ())), BASE]
        own["runs"], own["evaluation"] = len(version.runs) if version else None, None
        for newest, result in islice(scored(scores, name), 1):
            own["evaluation"] = {"reward": newest.reward, "agent": newest.agent, "n": result.n}
            own["evaluation"] |= {"mean": result.mean, "ci95": result.ci95}
        own["problem"] = unsettled(scores, name)
        own["share"] = shares.get(name, 0.0)
        own["release"] = verdict.summary() if verdict and verdict.release.version == name else None
        summaries.append({"team": team, "version": name, "live": name == live, **own})
    return summaries


def list_versions(usual: options.Usual, team: TeamName = None) -> None:
    """List versions and their scores. It also compares a release's two sides."""
    from mapl_flow.evaluation.release_verdicts import newest_verdict

    teams = [only] if (only := options.team_name(team)) else usual.opened.trainings.teams()
    verdicts = {name: newest_verdict(usual.opened, name) for name in teams}
    summaries = [one for name in teams for one in summaries_of(name, usual.opened, verdicts[name])]
    if usual.json:
        for one in summaries:
            say_json(one)
    elif not summaries:
        first = usual.command("train", "ALGO", "TEAM")
        note(f"{usual.opened.database.name} has no versions. Make one with: {first}")
    else:
        head = ("team", "version", "", "from", "trainer", "steps", "runs", "made")
        table([(*head, "reward", "95% interval", "on"), *map(_row, summaries)])
        for verdict in filter(None, verdicts.values()):
            _show_release(verdict)


def _show_release(verdict: "ReleaseVerdict") -> None:
    say(f"\n{clip(verdict.release.team, 24)}: from {minute(verdict.release.created_at)}, {verdict.release}.")
    rows: list[tuple[str, ...]] = [("", "version", "threads", "rated", "mean rating", "failed", "outages")]
    for side in verdict.sides:
        counts = [f"{count:,}" for count in (side.threads, side.rated, side.failed, side.outages)]
        rows.append(("", side.version, *counts[:2], number(side.mean), *counts[2:]))
    table(rows)
    say(f"  {verdict}")


def _row(one: dict[str, Any]) -> tuple[str, ...]:
    made = minute(one["created_at"]) if one["created_at"] else "-"
    scored = ("-", "-", "no verdict" if one["problem"] else "")
    if own := one["evaluation"]:
        by = f"as {own['agent']}" if own["agent"] else f"by {own['reward'].partition('@')[0]}"
        on = f"{own['n']} tasks, {clip(by, 30)}{'; no verdict on others' * bool(one['problem'])}"
        scored = (number(own["mean"]), interval(own["ci95"]), on)
    trained = ("-" if one[key] is None else str(one[key]) for key in ("parent", "algorithm", "steps", "runs"))
    gets = ["live"] * one["live"] + [f"{one['share'] * 100:g}%"] * (0 < one["share"] < 1)
    return (clip(one["team"], 24), one["version"], ", ".join(gets), *trained, made, *scored)


def export(
    version: VersionName,
    folder: Annotated[Path, Argument(metavar="FOLDER", help="A new or empty folder.")],
    usual: options.Usual,
    merged: Annotated[bool, Option("--merged", help="Whole models, with each adapter folded in.")] = False,
    agent: options.Agents = None,
    team: TeamName = None,
) -> None:
    """Write a version as PEFT folders or merged weights. Each has a model card."""
    from mapl_flow.training.export import export_version

    found = stored_version(version, team, usual.opened)
    folders = export_version(found, folder, merged=merged, agents=agent or (), store=usual.opened)
    if usual.json:
        say_json({"version": found.name, "team": found.team, "artifacts": folders})
    else:
        say(f"Exported {found.team} {found}.")
        table([(f"  {name}", str(path)) for name, path in folders.items()])


def promote(
    version: VersionName,
    usual: options.Usual,
    share: Annotated[
        float | None, Option(metavar="X", help="Give it only this share of the threads, such as 0.1.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Even if it did worse, or got no verdict.")] = False,
    team: TeamName = None,
) -> None:
    """Make a version the live one. run and load_team use it, and running apps take it up between runs."""
    from mapl_flow.evaluation import promotion

    chosen = _team(team, usual.opened)
    before = usual.opened.releases.traffic(name := promotion.name_of(chosen))
    promotion.replace_live(chosen, version, before, usual.opened, share=share, force=force)
    after, own = usual.opened.releases.traffic(name), ["--team", team] * bool(team)
    _say_traffic(name, before, after, json=usual.json)
    if after.release and not usual.json:
        note(f"To compare the two: {usual.command('versions', 'list', *own)}")
        end = usual.command("promote", after.release.version, *own)
        note(f"To end it: {end}, or {usual.command('rollback', *own)}")
    elif after.live != before.live and not usual.json:
        note(f"To undo it: {usual.command('rollback', *own)}")


def rollback(usual: options.Usual, team: TeamName = None) -> None:
    """Undo the last promotion. If a version has a share of the traffic, take that away."""
    from mapl_flow.evaluation import promotion

    chosen = _team(team, usual.opened)
    before = usual.opened.releases.traffic(name := promotion.name_of(chosen))
    promotion.roll_back(chosen, before, usual.opened)
    _say_traffic(name, before, usual.opened.releases.traffic(name), json=usual.json)


def _say_traffic(team: str, before: "Traffic", after: "Traffic", *, json: bool) -> None:
    release = after.release
    if json:
        own = {"team": team, "version": release.version if release else after.live, "previous": before.live}
        say_json(own | ({"share": release.share} if release else {}))
    elif release:
        say(f"{team} {release.version} gets {release.percent} of the threads, and {after.live} the rest.")
    elif after.live != before.live:
        say(f"{team} {after.live} is live, in place of {before.live}.")
    elif before.release:
        say(f"{team} {before.release.version} has no share any more. {after.live} gets all the traffic.")
