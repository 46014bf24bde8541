"""`delete_runs`: runs out of the store for good, with all that was made from them."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from sqlalchemy import Connection, select

from mapl_flow.core.errors import InputError, MaplFlowError
from mapl_flow.core.records import Run, now
from mapl_flow.core.versions import Version
from mapl_flow.store import Store, StoreLike, as_store, store_of, tables
from mapl_flow.store.deleted import mark_deleted, selector_key
from mapl_flow.store.deleting_bytes import compact
from mapl_flow.store.deleting_choice import (
    Selector,
    SpooledRuns,
    choose_runs,
    example_sources,
    later_turns,
    same_task,
)
from mapl_flow.store.deleting_examples import clear_copies, quoting, remove_examples
from mapl_flow.store.deleting_text import remove_runs, sweep
from mapl_flow.store.patience import AT_LENGTH, patience
from mapl_flow.store.run_rows import UnknownRunError, find_run

_AGE = re.compile(r"(\d{1,6}) ?(h|hours?|d|days?|w|weeks?)")
_HOURS = {"h": 1, "d": 24, "w": 7 * 24}


@dataclass(frozen=True)
class Deletion:
    """What was deleted, or in a dry run what would be. All but the last two are runs' ids."""

    runs: tuple[str, ...] = ()
    # Replays, branches, rollouts and evaluations that were made from `runs`, and went with them.
    derived: tuple[str, ...] = ()
    # These matched, and stay for their feedback.
    kept: tuple[str, ...] = ()
    # These matched, and will not be stored when they end.
    in_progress: tuple[str, ...] = ()
    # These stay, and may quote a deleted turn or have a deleted run's task.
    later_turns: tuple[str, ...] = ()
    same_task: tuple[str, ...] = ()
    # Those that learned from a deleted run, or descend from one that did. Weights and instructions stay.
    versions: tuple[Version, ...] = ()
    # By team and version, how many examples were taken out.
    examples: Mapping[tuple[str, str], int] = field(default_factory=dict)


def delete_runs(
    runs: Run | str | Iterable[Run | str] | None = None,
    *,
    thread: str | None = None,
    tag: str | None = None,
    older_than: timedelta | str | None = None,
    team: str | None = None,
    keep_feedback: bool = False,
    dry_run: bool = False,
    store: StoreLike = None,
) -> Deletion:
    """Delete the runs that match all that is given, and their text. It cannot be undone.

    `older_than` is a `timedelta`, or text such as "30d". `team` only narrows the others.
    """
    if not isinstance(runs, Iterable | Run | None):
        raise InputError(f"Give runs or their ids, and not a {type(runs).__name__}.")
    listed = [runs] if isinstance(runs, Run | str) else list(runs or ())
    for name, value in {"thread": thread, "tag": tag, "team": team}.items():
        # As from a shell variable that is not set.
        if not isinstance(value, str | None) or value == "":
            raise InputError(f"The {name} to delete by must be text, and not {value!r:.60}.")
    before = None if older_than is None else _moment_before(older_than)
    if runs is None and thread is None and tag is None and before is None:
        raise InputError("Say which runs to delete: give their ids, --thread, --tag or --older-than.")
    if runs is not None and not listed:
        return Deletion()
    opened = store_of(listed[0], store) if listed else as_store(store)
    database, spool = opened.database, opened.writer.spool
    opened.writer.flush()
    spooled, moment = SpooledRuns(spool), now()
    if not (listed or keep_feedback or dry_run):
        # First, so that a run either is found below or is refused when it arrives.
        with database.transaction(write=True, alone=True) as connection:
            mark_deleted(connection, [selector_key(team, thread, tag)], before or moment)
    with patience(AT_LENGTH), database.transaction() as connection:
        starts = (one.id if isinstance(one, Run) else one for one in listed)
        ids = tuple(_whole_id(connection, opened, spooled, start) for start in starts)
        selector = Selector(ids, thread, tag, before, team, keep_feedback)
        deletion, tasks, sources = _planned(connection, opened, spooled, selector)
    if dry_run:
        return deletion
    gone = [*deletion.runs, *deletion.derived, *deletion.in_progress]
    # First, as only the runs lead to them. And again, for a version that was made meanwhile.
    remove_examples(opened, sources)
    remove_runs(database, gone, tasks, spooled.app_ids(gone))
    remove_examples(opened, sources)
    clear_copies(opened)
    if gone:
        spool.remove(set(gone))
    # On PostgreSQL this would lock readers out, so it is left to the operator.
    if sweep(database) and database.file:
        try:
            compact(database)
        except MaplFlowError as error:
            # The runs are gone, so this is the last chance to tell.
            names = ", ".join(f"{one.team} {one.name}" for one in deletion.versions) or "no version"
            raise MaplFlowError(f"The runs are deleted. Trained on them: {names}. {error}") from None
    return deletion


def _whole_id(connection: Connection, store: Store, spooled: SpooledRuns, start: str) -> str:
    try:
        return str(find_run(connection, start, store.database.name)["id"])
    except UnknownRunError:
        if found := spooled.named(start):
            return found
        raise


def _planned(
    connection: Connection, store: Store, spooled: SpooledRuns, selector: Selector
) -> tuple[Deletion, set[str], set[str]]:
    """With the logged tasks of which no logged run will be left, and the sources of the examples that go."""
    matched, derived, spared, tasks = choose_runs(connection, selector)
    stored, waiting = matched | derived, spooled.matching(selector)
    counted = {*stored, *spared, *spooled.in_progress}
    extra = [run for run in waiting if run not in counted]
    kept = [run for run in extra if selector.keep_feedback and spooled.has_feedback(run)]
    runs = (*matched, *(run for run in extra if run not in kept))
    table, sources = tables.versions, example_sources(matched, selector)
    manifests = connection.scalars(select(table.c.manifest).order_by(table.c.team, table.c.number))
    versions = list(map(store.trainings.from_manifest, manifests))
    examples = {name: len(own) for name, own in quoting(versions, sources).items()}
    deletion = Deletion(
        runs=runs,
        derived=(*derived, *spooled.replays_of({*runs, *stored})),
        kept=(*spared, *kept),
        in_progress=tuple(
            run for run in waiting if run in spooled.in_progress and run not in {*stored, *spared}
        ),
        later_turns=tuple(later_turns(connection, stored)),
        same_task=tuple(same_task(connection, stored)),
        versions=tuple(_trained_on(versions, stored, examples)),
        examples=examples,
    )
    return deletion, tasks, sources


def _moment_before(age: timedelta | str) -> datetime:
    span = age
    if isinstance(age, str) and (match := _AGE.fullmatch(age.strip().lower())):
        span = timedelta(hours=int(match[1]) * _HOURS[match[2][0]])
    if not isinstance(span, timedelta) or span < timedelta(0):
        raise InputError(f'"{age}" is no age. Give hours, days or weeks, such as 12h, 30d or 8w.')
    # No run is older than the clock's start, and a date before year 1 cannot be written.
    return now() - min(span, timedelta(seconds=now().timestamp()))


def _trained_on(
    versions: Iterable[Version], runs: Collection[str], quoting: Collection[tuple[str, str]]
) -> list[Version]:
    found: dict[tuple[str, str], Version] = {}
    for version in versions:
        has_learned = (version.team, version.name) in quoting or any(run in runs for run in version.runs)
        if has_learned or (version.team, version.parent) in found:
            found[version.team, version.name] = version
    return list(found.values())
