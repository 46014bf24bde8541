"""Which of a store's runs an export reads."""

from collections.abc import Iterator, Mapping
from datetime import date, datetime
from itertools import islice
from typing import Any, Literal

from pydantic import Field, ValidationError
from sqlalchemy import select

from mapl_flow.core.errors import InputError, explain_invalid, suggest
from mapl_flow.core.records import MIXED, Origin, Run
from mapl_flow.data.exporters.export_rows import UNSELECTED, Format
from mapl_flow.data.feedback.logs import LOGGED, Logs, as_labelled, in_pages, in_preferences
from mapl_flow.data.feedback.selection import Selection
from mapl_flow.data.feedback.splits import HELD_OUT, is_held_out
from mapl_flow.store import Store, tables
from mapl_flow.store.labels import rated_replays, scales_of
from mapl_flow.store.run_rows import narrowed


class Filters(Selection):
    team: str | None = None
    version: str | None = None
    origin: Origin | None = None
    tag: str | None = None
    since: datetime | date | None = None
    split: Literal["train", "held-out"] | None = None
    limit: int | None = Field(default=None, ge=1)
    pairs_per_task: int | None = Field(default=None, ge=1)


def checked_filters(filters: Mapping[str, Any], kind: Format, store: Store) -> Filters:
    try:
        chosen = Filters(**filters)
    except ValidationError as error:
        key, problem = explain_invalid(error, Filters.model_fields)
        raise InputError(f'The filter "{key}" {problem}') from None
    by_answer = ("select", "threshold")
    unused: dict[str, tuple[str, ...]] = dict.fromkeys(UNSELECTED, ("reward_source", *by_answer))
    unused["runs"] += ("agent",)
    for key in by_answer if kind.takes == "pairs" else (*unused.get(kind.takes, ()), "pairs_per_task"):
        if getattr(chosen, key) not in (None, ()):
            raise InputError(f"--{key.replace('_', '-')} does not apply to a format that holds {kind.takes}.")
    teams = store.teams()
    if not teams:
        raise InputError(f"{store.database.name} has no runs to export.")
    if chosen.team is not None and chosen.team not in teams:
        raise InputError(
            f'{store.database.name} has no run of "{chosen.team}". {suggest(chosen.team, teams)}'
        )
    if chosen.team is None and len(teams) > 1 and kind.takes not in UNSELECTED:
        raise InputError(f"The store has runs of several teams. Choose one with --team: {', '.join(teams)}.")
    return chosen


def filtered_logs(store: Store, chosen: Filters, kind: Format) -> Logs:
    """Training data leaves out evaluations, and the replays that have no label, unless asked."""
    everything = bool(chosen.origin) or kind.takes in UNSELECTED
    preferences = [] if kind.takes in UNSELECTED else store.preferences(team=chosen.team)
    labelled = in_preferences(preferences)
    labelled |= set() if kind.takes in UNSELECTED else rated_replays(store, chosen.team)
    scales = None if kind.takes in UNSELECTED else scales_of(store, chosen.team or store.teams()[0])
    since = chosen.since and datetime.fromisoformat(chosen.since.isoformat()).astimezone()
    stored: dict[str, Any] = {"team": chosen.team, "version": chosen.version, "tag": chosen.tag}
    stored["origin"] = chosen.origin if everything else (*LOGGED, "counterfactual")

    def is_wanted(run: Run) -> bool:
        return (
            (everything or run.origin in LOGGED or run.id in labelled)
            and (run.version != MIXED or kind.takes in UNSELECTED or chosen.version == MIXED)
            and (not since or run.started_at >= since)
            and (not chosen.split or is_held_out(run, HELD_OUT) == (chosen.split == "held-out"))
        )

    trained_on: set[str] = set()
    if chosen.split == "held-out":
        logged = store.runs(team=chosen.team, origin=LOGGED, calls=False)
        trained_on = {run.input for run in logged if not is_held_out(run, HELD_OUT)}

    def read(calls: bool) -> Iterator[Run]:
        runs = _newest_first(store, calls, **stored) if chosen.limit else store.runs(**stored, calls=calls)
        for run in islice((r for r in runs if is_wanted(r) and r.input not in trained_on), chosen.limit):
            own = run if everything or run.origin in LOGGED else as_labelled(run)
            yield scales.apply(own) if scales else own

    def unfiltered() -> Iterator[Run]:
        origins = (*LOGGED, "counterfactual", *filter(None, [chosen.origin]))
        for run in store.runs(team=chosen.team, origin=origins, calls=False):
            is_whole = run.origin in (*LOGGED, chosen.origin)
            if (is_whole or run.id in labelled) and (run.version != MIXED or chosen.version == MIXED):
                own = run if is_whole else as_labelled(run)
                yield scales.apply(own) if scales else own

    if next(read(False), None) is None:
        raise InputError(f"No run in {store.database.name} matches these filters.")
    return Logs(read, preferences, store.by_id, unfiltered)


def _newest_first(
    store: Store, calls: bool, origin: str | tuple[str, ...] | None, **alike: str | None
) -> Iterator[Run]:
    """By when they began, as old logs may be imported last."""
    own = tables.runs.c
    query = narrowed(select(own.id), **alike).order_by(own.started_at.desc(), own.serial.desc())
    if origin:
        query = query.where(own.origin.in_([origin] if isinstance(origin, str) else origin))
    for ids in in_pages(store.database.scalars(query)):
        yield from store.by_id(ids, calls=calls).values()
