"""A team's logged runs, for whatever reads them more than once: first without their calls, then whole."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import islice
from typing import Self, TypeVar

from sqlalchemy import select

from mapl_flow.core.failures import outages
from mapl_flow.core.holding import last_words
from mapl_flow.core.records import MIXED, PARTIAL_PROMPTS, Call, Origin, Preference, Run
from mapl_flow.store import Store, store_of, tables
from mapl_flow.store.database import rows_in
from mapl_flow.store.labels import rated_replays, scales_of
from mapl_flow.store.run_rows import read_runs, rows_with

T = TypeVar("T")

LOGGED: tuple[Origin, ...] = ("live", "rollout", "imported")


@dataclass(frozen=True)
class Logs:
    """`read(calls)` gives the runs anew each time. `whole` gives some, with their calls, by their ids.

    If the runs are only a part of a team's log, `unfiltered` gives all of it, without the calls.
    """

    read: Callable[[bool], Iterator[Run]]
    preferences: Sequence[Preference]
    whole: Callable[[Iterable[str]], Mapping[str, Run]]
    unfiltered: Callable[[], Iterator[Run]] | None = None

    def for_rules(self) -> Iterator[Run]:
        """The runs that decide which feedback counts, so that no filter changes what is good."""
        return self.unfiltered() if self.unfiltered else self.read(False)

    @classmethod
    def of(cls, runs: Sequence[Run], preferences: Sequence[Preference], store: Store) -> Self:
        """For runs of one team that were read without their calls. They keep the feedback that they have."""

        def read(calls: bool) -> Iterator[Run]:
            return with_calls(runs, store) if calls else iter(runs)

        return cls(read, preferences, store.by_id)


def with_calls(runs: Iterable[Run], store: Store) -> Iterator[Run]:
    """In the same order, a page at a time. A run that has been deleted since is left out."""
    for page in in_pages(runs):
        with store.database.transaction() as connection:
            rows = rows_with(connection, tables.runs, "id", [run.id for run in page])
            whole = {run.id: run for run in read_runs(connection, rows, store.database.name, whole=True)}
        for run in (run for run in page if run.id in whole):
            yield replace(run, calls=whole[run.id].calls, _start=whole[run.id].start)


def logged_runs(
    store: Store,
    team: str,
    preferences: Sequence[Preference],
    newest: int | None = None,
    until: datetime | None = None,
    among: Collection[str] | None = None,
) -> list[Run]:
    """What a training reads, without the calls: the logged runs, and then the replays that have a label.

    People's ratings have their scales, as the ratings given `until` then suggest.
    """
    if among is None:
        runs = list(store.runs(team=team, origin=LOGGED, calls=False, newest_first=True, limit=newest))[::-1]
    else:
        runs = list(store.by_id(among, calls=False).values())
    runs = [run for run in runs if run.version != MIXED]
    labelled = in_preferences(preferences) | rated_replays(store, team)
    replays = store.runs(team=team, origin="counterfactual", calls=False) if labelled else ()
    found = [*runs, *(as_labelled(run) for run in replays if run.id in labelled)]
    return list(map(scales_of(store, team, until).apply, found))


def as_labelled(replay: Run) -> Run:
    """With people's ratings alone. A reward's score would put it in more pairs than it was made for."""
    return replace(replay, feedback=tuple(one for one in replay.feedback if one.source == "person"))


def in_preferences(preferences: Sequence[Preference]) -> set[str]:
    return {run for preference in preferences for run in (preference.winner, preference.loser)}


def latest_preferences(preferences: Sequence[Preference]) -> list[Preference]:
    """A giver's last word on two runs takes the place of their earlier ones."""
    return last_words(preferences)


def has_prompt(run: Run, call: Call) -> bool:
    return bool(call.messages) and PARTIAL_PROMPTS not in run.tags


def with_outages(runs: Iterable[Run], whole: Callable[[Iterable[str]], Mapping[str, Run]]) -> list[Run]:
    """Stored runs with the calls that show a provider's fault, or it would seem the team's.

    That includes a fault that the app caught, in a run that ended well.
    """
    given, own = list(runs), tables.calls.c
    if not given:
        return []
    query = select(own.run).filter_by(kind="model", status="failed")
    with store_of(given[0], None).database.transaction() as connection:
        failed = {row.run for row in rows_in(connection, query, own.run, {run.id for run in given})}
    causes = {
        run.id: tuple(replace(call, messages=(), prompt_ids=None) for call in outages(run))
        for page in in_pages(failed)
        for run in whole(page).values()
    }
    return [replace(run, calls=causes[run.id]) if run.id in causes else run for run in given]


def in_pages(items: Iterable[T]) -> Iterator[list[T]]:
    """As many at a time as can be read whole."""
    waiting = iter(items)
    return iter(lambda: list(islice(waiting, 100)), [])
