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


def summaries_of(team: str, store: "Store") -> list[dict[str, Any]]:
    """Base first. `evaluation` is the newest that gave a score."""
    from mapl_flow.data.feedback.splits import ancestry
    from mapl_flow.evaluation.standings import scored, unsettled

    trained, live, scores = store.versions(team), store.releases.live(team), store.releases.scores(team)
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
        summaries.append({"team": team, "version": name, "live": name == live, **own})
    return summaries


def list_versions(usual: options.Usual, team: TeamName = None) -> None:
    """List versions, each with its parent and its newest evaluation."""
    teams = [only] if (only := options.team_name(team)) else usual.opened.trainings.teams()
    summaries = [one for name in teams for one in summaries_of(name, usual.opened)]
    if usual.json:
        for one in summaries:
            say_json(one)
    elif not summaries:
        first = usual.command("train", "ALGO", "TEAM")
        note(f"{usual.opened.database.name} has no versions. Make one with: {first}")
    else:
        head = ("team", "version", "", "from", "trainer", "steps", "runs", "made")
        table([(*head, "reward", "95% interval", "on"), *map(_row, summaries)])


def _row(one: dict[str, Any]) -> tuple[str, ...]:
    made = minute(one["created_at"]) if one["created_at"] else "-"
    scored = ("-", "-", "no verdict" if one["problem"] else "")
    if own := one["evaluation"]:
        by = f"as {own['agent']}" if own["agent"] else f"by {own['reward'].partition('@')[0]}"
        on = f"{own['n']} tasks, {clip(by, 30)}{'; no verdict on others' * bool(one['problem'])}"
        scored = (number(own["mean"]), interval(own["ci95"]), on)
    trained = ("-" if one[key] is None else str(one[key]) for key in ("parent", "algorithm", "steps", "runs"))
    return (clip(one["team"], 24), one["version"], "live" * one["live"], *trained, made, *scored)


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
    force: Annotated[bool, Option("--force", help="Even if it evaluated worse, or got no verdict.")] = False,
    team: TeamName = None,
) -> None:
    """Make a version the live one. run and load_team use it, and running apps take it up between runs."""
    from mapl_flow.evaluation import promotion

    chosen = _team(team, usual.opened)
    before = usual.opened.releases.live(promotion.name_of(chosen))
    live = promotion.replace_live(chosen, version, before, usual.opened, force=force)
    _say_live(promotion.name_of(chosen), live, before, json=usual.json)
    if live != before and not usual.json:
        note(f"To undo it: {usual.command('rollback', *['--team', team] * bool(team))}")


def rollback(usual: options.Usual, team: TeamName = None) -> None:
    """Undo the last promotion. The version before it is live again."""
    from mapl_flow.evaluation import promotion

    chosen = _team(team, usual.opened)
    before = usual.opened.releases.live(promotion.name_of(chosen))
    live = promotion.rollback(chosen, store=usual.opened)
    _say_live(promotion.name_of(chosen), live, before, json=usual.json)


def _say_live(team: str, live: str, before: str, *, json: bool) -> None:
    if json:
        say_json({"team": team, "version": live, "previous": before})
    elif live != before:
        say(f"{team} {live} is live, in place of {before}.")
