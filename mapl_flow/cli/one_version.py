"""`versions new` and `versions show`, and the group of commands that they are in."""

import json
from difflib import ndiff
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import mapl_flow
from mapl_flow.cli import options
from mapl_flow.cli.option_groups import subcommands
from mapl_flow.cli.printing import labelled, minute, note, say, say_json
from mapl_flow.cli.versions import TeamName, VersionName, export, list_versions, stored_version, summaries_of
from mapl_flow.core.errors import InputError
from mapl_flow.core.text.files import read_text
from mapl_flow.core.version_differences import Difference, differences
from mapl_flow.core.versions import BY_HAND

if TYPE_CHECKING:
    from mapl_flow import Store, Version

_SETTING = "AGENT.SETTING"


def new(
    team_file: options.TeamFile,
    usual: options.Usual,
    given: Annotated[
        list[str] | None,
        Option(
            "--set",
            metavar=f"{_SETTING}=VALUE",
            help="Set instructions, examples, model, temperature or max_tokens. Can be repeated.",
        ),
    ] = None,
    set_file: Annotated[
        list[str] | None,
        Option(metavar=f"{_SETTING}=FILE", help="Read instructions from text, or examples from JSON lines."),
    ] = None,
    unset: Annotated[list[str] | None, Option(metavar=_SETTING, help="Go back to what the app has.")] = None,
    file: Annotated[
        Path | None,
        Option("--file", metavar="FILE", help="Settings by agent in JSON, as export writes them."),
    ] = None,
    start: options.Start = None,
) -> None:
    """Make a version by hand. It sets agents' instructions, examples, models or sampling."""
    changes = _parsed(read_text(file), str(file)) if file else {}
    if not (isinstance(changes, dict) and all(isinstance(own, dict) for own in changes.values())):
        raise InputError(
            f'{file} must hold settings by agent, as in {{"billing": {{"instructions": "..."}}}}.'
        )
    files = options.pairs("--set-file", set_file or [], f"{_SETTING}=FILE")
    values: dict[str, Any] = {key: read_text(path).strip() for key, path in files.items()}
    values |= options.pairs("--set", given or [], f"{_SETTING}=VALUE") | dict.fromkeys(unset or ())
    for key, value in values.items():
        agent, _, setting = key.rpartition(".")
        if not agent:
            raise InputError(f'"{key}" names no agent. Write it as {_SETTING}, such as billing.instructions.')
        if setting == "examples" and value is not None:
            value = _examples(value, files.get(key, key))
        changes.setdefault(agent, {})[setting] = value
    if not changes:
        raise InputError('Say what to change, as in: --set billing.instructions="Quote the order number."')
    team = mapl_flow.load_team(team_file, version=start, store=usual.opened)
    made = mapl_flow.new_version(team, changes, store=usual.opened)
    found = from_parent(made, usual.opened)
    if usual.json:
        say_json({"version": made.name, "team": made.team, "parent": made.parent, "changes": found})
        return
    say(f"Made {made.team} {made} from {made.parent}.")
    say_differences(found)
    on = ["--tasks", "FILE", "--version", made.name, "--against", made.parent]
    note(f"It is not live yet. Check it first: {usual.command('eval', team_file, *on)}")


def _examples(text: str, source: str) -> Any:
    """A JSON array, or an object on each line."""
    if text.lstrip().startswith("["):
        return _parsed(text, source)
    lines = enumerate(text.split("\n"), 1)
    return [_parsed(line, f"Line {number} of {source}") for number, line in lines if line.strip()]


def _parsed(text: str, source: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source} is not JSON: {error}.") from None


def from_parent(version: "Version", store: "Store") -> list[Difference]:
    return differences(version, store.version(version.team, version.parent))


def say_differences(found: list[Difference]) -> None:
    for one in found:
        say(f"  {one.agent}.{one.setting}:")
        for line in ndiff(one.before.splitlines(), one.after.splitlines()):
            if not line.startswith("?"):
                say(f"    {line}".rstrip())


def show(version: VersionName, usual: options.Usual, team: TeamName = None) -> None:
    """Show what a version changes. Its lineage, scores and promotions follow."""
    from mapl_flow.evaluation.standings import standings

    found = stored_version(version, team, usual.opened)
    summary = next(one for one in summaries_of(found.team, usual.opened) if one["version"] == found.name)
    history = [one for one in usual.opened.releases.history(found.team) if one.version == found.name]
    changes = from_parent(found, usual.opened)
    if usual.json:
        say_json({**vars(found), **summary, "changes": changes, "runs": found.runs, "promotions": history})
        return
    say(f"{found.team} {found}{' (live)' * summary['live']}, from {', from '.join(summary['lineage'][1:])}")
    made = minute(found.created_at)
    if found.algorithm == BY_HAND:
        labelled("made", f"{made} {BY_HAND}")
    else:
        labelled("trained", f"{made} by {found.algorithm}, {found.steps} steps on {len(found.runs)} runs")
        labelled(
            "settings", ", ".join(f"{key} {v}" for key, v in found.config.items() if v not in (None, []))
        )
    say_differences(changes)
    changed = {(one.agent, one.setting) for one in changes}
    if kept := [
        f"{a}.{key}" for a, own in found.settings.items() for key in own.given if (a, key) not in changed
    ]:
        labelled(f"as in {found.parent}", ", ".join(kept))
    for name, artifact in found.artifacts.items():
        own = found.agents.get(name, {})
        model = f" of {own['model']}{', a student' * bool(own.get('student'))}" if own else ""
        labelled(name, f"{artifact.kind}{model}, in {artifact.path}")
    scores = usual.opened.releases.scores(found.team)
    for other in dict.fromkeys([found.parent, usual.opened.releases.live(found.team)]):
        for standing in standings(scores, found.name, other) if other != found.name else ():
            say(f"  {standing}")
    if summary["problem"]:
        say(f"  {summary['problem']}")
    for one in history:
        how = {"promote": "promoted", "force": "promoted by force", "rollback": "rolled back to"}[one.kind]
        labelled(how, minute(one.created_at))


app = subcommands(
    "Make, browse and export a team's versions.", new=new, list=list_versions, show=show, export=export
)
