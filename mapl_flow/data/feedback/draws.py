"""A random order of a team's logged runs, for a training that needs only some. No run is read for it."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Self

from sqlalchemy import Table, select

from mapl_flow.core.records import Preference, derive_seed
from mapl_flow.data.feedback.logs import LOGGED, in_preferences
from mapl_flow.store import Store, tables


@dataclass(frozen=True)
class Draw:
    """The first `labelled` of the ids have a label, and the first `by_people` have a person's."""

    ids: list[str]
    labelled: int
    by_people: int

    @classmethod
    def of(
        cls,
        store: Store,
        team: str,
        preferences: Sequence[Preference],
        serial: int,
        until: datetime,
        seed: int,
    ) -> Self:
        """Of the runs up to that `serial` number, by the labels given `until` then."""
        own = tables.runs.c
        logged = select(own.id).where(own.team == team, own.origin.in_(LOGGED), own.serial <= serial)

        def having(table: Table, **values: str) -> set[str]:
            query = select(table.c.run).filter_by(**values).where(table.c.created_at <= until)
            return set(store.database.scalars(query.where(table.c.run.in_(logged))))

        by_people = in_preferences([one for one in preferences if one.source == "person"])
        by_people |= having(tables.rewards, source="person") | having(tables.corrections, source="person")
        labelled = in_preferences([one for one in preferences if one.created_at <= until])
        labelled |= having(tables.rewards) | having(tables.corrections) | having(tables.credits)
        ids = list(store.database.scalars(logged.order_by(own.serial)))
        random.Random(derive_seed(seed, "runs")).shuffle(ids)
        ids.sort(key=lambda run: (run not in by_people, run not in labelled))
        return cls(ids, len(labelled.intersection(ids)), len(by_people.intersection(ids)))
