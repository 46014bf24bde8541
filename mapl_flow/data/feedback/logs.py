"""A team's logged runs, for whatever reads them more than once: first without their calls, then whole."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from mapl_flow.core.records import TIE, Origin, Preference, Run
from mapl_flow.store import Store

LOGGED: tuple[Origin, ...] = ("live", "rollout", "imported")


@dataclass(frozen=True)
class Logs:
    """`read(calls)` gives the runs anew each time. `whole` gives one, with its calls, by its id."""

    read: Callable[[bool], Iterator[Run]]
    preferences: Sequence[Preference]
    whole: Callable[[str], Run]

    @classmethod
    def of(cls, runs: Sequence[Run], preferences: Sequence[Preference], store: Store) -> Self:
        """For runs of one team that were read without their calls. They keep the feedback that they have."""

        def read(calls: bool) -> Iterator[Run]:
            if not calls or not runs:
                yield from runs
                return
            wanted = {run.id: run for run in runs}
            stored = store.runs(team=runs[0].team, origin=sorted({run.origin for run in runs}))
            while wanted and (whole := next(stored, None)):
                if run := wanted.pop(whole.id, None):
                    yield replace(run, calls=whole.calls, _start=whole.start)

        return cls(read, preferences, store.run)


def in_preferences(preferences: Sequence[Preference]) -> set[str]:
    return {run for preference in preferences for run in (preference.winner, preference.loser)}


def latest_preferences(preferences: Sequence[Preference]) -> list[Preference]:
    """A giver's last word on two runs takes the place of their earlier ones."""
    return list({(frozenset((p.winner, p.loser)), p.source, p.name): p for p in preferences}.values())


def settled_pairs(preferences: Iterable[Preference], runs: Iterable[Run]) -> set[frozenset[str]]:
    """The two runs of each preference, and of each tie. Their rewards make no pair of them."""
    ties = ((run.id, tag.split(":")[1]) for run in runs for tag in run.tags if tag.startswith(TIE))
    return {*(frozenset((one.winner, one.loser)) for one in preferences), *map(frozenset, ties)}
