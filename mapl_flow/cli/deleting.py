"""`runs delete`."""

import sys
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from mapl_flow.cli import options
from mapl_flow.cli.printing import agrees, clip, minute, note, say, say_json, table
from mapl_flow.core.errors import InputError
from mapl_flow.core.tally import counted

if TYPE_CHECKING:
    from mapl_flow import Deletion, Run, Store

_SHOWN = 5


def delete(
    usual: options.Usual,
    run_ids: Annotated[
        list[str] | None, Argument(metavar="RUN", help="Runs' ids, or their first characters.")
    ] = None,
    thread: Annotated[list[str] | None, Option(metavar="ID", help="This conversation's runs.")] = None,
    tag: Annotated[list[str] | None, Option(metavar="TEXT", help="The runs with this tag.")] = None,
    older_than: Annotated[
        str | None, Option(metavar="AGE", help="The runs that started longer ago: 12h, 30d or 8w.")
    ] = None,
    team: Annotated[
        list[str] | None, Option(metavar="NAME", help="Of those, only this team's. A name or a file.")
    ] = None,
    keep_feedback: Annotated[
        bool, Option("--keep-feedback", help="Keep the runs that have feedback.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Show what would go, and delete nothing.")] = False,
    yes: Annotated[bool, Option("--yes", "-y", help="Delete without asking first.")] = False,
) -> None:
    """Delete runs and their text for good. A run must match all that is given."""
    from mapl_flow.store.deleting import delete_runs

    with options.existing_store(usual.store) as opened:
        deleting = partial(
            delete_runs,
            run_ids or None,
            thread=_once("--thread", thread),
            tag=_once("--tag", tag),
            older_than=older_than,
            team=options.team_name(_once("--team", team)),
            keep_feedback=keep_feedback,
            store=opened,
        )
        asks = not (yes or dry_run)
        found = deleting(dry_run=not yes or dry_run)
        if not usual.json or asks:
            _show(found, opened, done=yes and not dry_run)
        if asks and not (found.runs or found.in_progress or run_ids or keep_feedback):
            note("To refuse such runs that are still on their way to the store, repeat this with --yes.")
        if asks and (found.runs or found.in_progress):
            unanswered = "Nobody answered, so nothing was deleted. To delete without asking, add --yes."
            if not agrees("Delete them for good?", unanswered):
                note("Nothing was deleted.")
                sys.exit(1)
            found = deleting()
            say(f"Deleted {_amount(found)}.")
        if usual.json:
            versions = [
                {
                    "team": one.team,
                    "version": one.name,
                    "live": opened.releases.live(one.team) == one.name,
                    "examples": found.examples.get((one.team, one.name), 0),
                }
                for one in found.versions
            ]
            ids = {key: value for key, value in vars(found).items() if key != "examples"}
            say_json({**ids, "versions": versions, "dry_run": dry_run})
        if found.examples and not dry_run:
            note(
                "Apps stop sending those examples with their next run. "
                "When the runs that had begun are stored, "
                f"clear their prompts with: {usual.command('store', 'compact')}"
            )
        if found.runs and not dry_run and not opened.database.file:
            rewrite = usual.command("store", "compact")
            note(f"PostgreSQL keeps deleted rows in its files until they are written anew, with: {rewrite}")


def _once(flag: str, given: list[str] | None) -> str | None:
    """A flag's last value would win, and the user would take the others' runs for deleted."""
    if given and len(given) > 1:
        raise InputError(f"Give {flag} once, and repeat the command for each of the others.")
    return options.typed(given[0]) if given else None


def _amount(found: "Deletion") -> str:
    derived = f", and {len(found.derived):,} made from {_them(found.runs)} (replays, rollouts or evaluations)"
    return counted(len(found.runs), "run") + derived * bool(found.derived)


def _them(runs: Sequence[str]) -> str:
    return "it" if len(runs) == 1 else "them"


def _show(found: "Deletion", store: "Store", *, done: bool) -> None:
    if not found.runs:
        say(f"No run in {store.database.name} is to be deleted.")
    elif done:
        say(f"Deleted {_amount(found)}.")
    else:
        say(f"This would delete {_amount(found)}:")
        newest = [run for run_id in found.runs[-_SHOWN:] if (run := _stored(store, run_id))]
        table([("", r.id[:8], minute(r.started_at), clip(r.team, 24), clip(r.input, 60)) for r in newest])
        if len(found.runs) > len(newest):
            say(f"  and {len(found.runs) - len(newest):,} more")
    if found.kept:
        say(f"Kept for their feedback: {counted(len(found.kept), 'run')}.")
    if found.in_progress:
        say(f"Still in progress, and then never stored: {_some(found.in_progress)}.")
    if found.later_turns:
        say(
            f"Later turns stay, and may quote the deleted text: {_some(found.later_turns)}. "
            "Delete them too, by id or with --thread."
        )
    if found.same_task:
        say(f"Runs of the same task stay, and keep its text: {_some(found.same_task)}.")
    if found.versions:
        names = [f"{one.team} {one.name}{_in_use(one.team, one.name, store)}" for one in found.versions]
        stays = "Weights and instructions stay, and may repeat the text."
        say(f"Trained on {_them(found.runs)}: {', '.join(names)}. {stays}")
    elif found.runs:
        say(f"No version was trained on {_them(found.runs)}.")
    for (team, version), count in found.examples.items():
        verb = "lost" if done else "would lose"
        say(f"{team} {version} {verb} {counted(count, 'example')} that quoted {_them(found.runs)}.")


def _in_use(team: str, version: str, store: "Store") -> str:
    traffic = store.releases.traffic(team)
    if traffic.release and traffic.release.version == version:
        return f" (on {traffic.release.percent} of the threads)"
    return " (live)" * (traffic.live == version)


def _stored(store: "Store", run_id: str) -> "Run | None":
    """None for a run that is only in the spool."""
    try:
        return store.run(run_id)
    except InputError:
        return None


def _some(runs: Sequence[str]) -> str:
    more = f" and {len(runs) - _SHOWN:,} more (--json lists all)" if len(runs) > _SHOWN else ""
    return ", ".join(run[:8] for run in runs[:_SHOWN]) + more
