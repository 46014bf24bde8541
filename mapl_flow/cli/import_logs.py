"""`import`."""

from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from mapl_flow.cli import options
from mapl_flow.cli.printing import clip, note, say, say_json
from mapl_flow.core.errors import InputError

if TYPE_CHECKING:
    from mapl_flow.data.importers.imported import Imported

_TEAMS_SHOWN = 10


def import_logs(
    files: Annotated[
        list[Path], Argument(metavar="FILE", help="Chats, preferences, traces, exported runs or feedback.")
    ],
    usual: options.Usual,
    team: Annotated[
        str | None, Option(metavar="NAME", help="The runs' team, or a team file. By default the file's name.")
    ] = None,
    agent: Annotated[
        str | None, Option(metavar="NAME", help="Who answers in a chat. By default 'assistant'.")
    ] = None,
    tag: Annotated[
        list[str] | None, Option(metavar="TEXT", help="Tag the new runs. May be repeated.")
    ] = None,
    labelled_by: Annotated[
        Literal["person", "judge", "function"] | None,
        Option(
            help="Who gave the labels that do not say. By default a judge for a data set, a person for a "
            "table of feedback, and a function for a trace's scores."
        ),
    ] = None,
    redact: Annotated[
        str | None, Option(metavar="FILE.py:NAME", help="A function from text to what may be stored of it.")
    ] = None,
) -> None:
    """Bring logs or feedback into the store. The format is found from the content."""
    from mapl_flow.data.importers import importing
    from mapl_flow.data.importers.imported import Imported, IncompleteImportError

    settings: dict[str, Any] = {
        "team": team and options.typed(team),
        "agent": agent and options.typed(agent),
        "tags": [options.typed(one) for one in tag or ()],
        "labelled_by": labelled_by,
        **options.functions(redact=redact),
    }
    total, faults = Imported(), []
    with usual.opened:
        for file in files:
            try:
                imported = importing.import_logs(file, store=usual.opened, **settings)
            except IncompleteImportError as error:
                imported = error.imported
                faults += str(error).split("\n")
            total += imported
            if not usual.json:
                _show(file, imported)
    if usual.json:
        say_json({"format": total.format, "skipped": total.skipped} | vars(total))
    elif total.summary:
        _show_next(total, team, usual)
    if faults:
        raise InputError("\n".join(sorted(dict.fromkeys(faults), key=lambda line: line == importing.KNOWN)))


def _show(file: Path, imported: "Imported") -> None:
    if not (imported.summary or imported.duplicates or imported.skipped):
        return
    say(f"{file}{f' ({imported.format})' if imported.format else ''}: added {imported.summary or 'nothing'}.")
    for team, agents in list(imported.teams.items())[:_TEAMS_SHOWN]:
        named = f"the agent{'s' * (len(agents) > 1)} {', '.join(agents)}" if agents else "no agent"
        say(f"  Team {clip(team, 60)}, with {clip(named, 200)}.")
    if len(imported.teams) > _TEAMS_SHOWN:
        say(f"  And {len(imported.teams) - _TEAMS_SHOWN:,} more teams.")
    if imported.labellers:
        say(f"  Feedback from {' and '.join(f'a {source}' for source in imported.labellers)}.")
    if imported.duplicates:
        say(f"  Already in the store: {imported.duplicates:,}.")
    for reason, rows in imported.reasons.items():
        places = [place.removeprefix(f"{file}, ") for place in rows.places]
        more = "; ..." * (rows.count > len(places))
        say(f"  Skipped {rows.count:,} ({'; '.join(places)}{more}): {reason}.")


def _show_next(total: "Imported", team: str | None, usual: options.Usual) -> None:
    name = next(iter(total.teams), None)
    only = ("--team", name) if len(total.teams) == 1 else ()
    note(f"See the runs: {usual.command('runs', 'list', *only)}")
    if name and team and Path(team).is_file():
        note(f"See what they can train: {usual.command('check', 'sft', team)}")
    elif name:
        check = usual.command("check", "sft", "TEAM")
        agents = dumps({agent: {} for agent in total.teams[name]}, ensure_ascii=False)
        structure = "\n  structure: parallel" * (len(total.teams[name]) > 1)
        note(f"To train on them, write a team file:\n  name: {dumps(name, ensure_ascii=False)}{structure}")
        note(f"  model: local/HuggingFaceTB/SmolLM2-135M-Instruct\n  agents: {agents}\nThen: {check}")
