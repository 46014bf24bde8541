"""Hands pairs to people, each to one person at a time, and stores what they decide.

All of its state is in the table `offers`, so any server can take a person's next key.
"""

from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from secrets import randbits
from typing import Literal

from sqlalchemy import ColumnElement, Connection, func, select

from mapl_flow.core.holding import withdrawal
from mapl_flow.core.records import Preference, new_id, now
from mapl_flow.core.redaction import clean_label
from mapl_flow.server.pages.label_pairs import ranked_pairs
from mapl_flow.store import Store, listeners, tables
from mapl_flow.store.database import lock
from mapl_flow.store.label_rows import label_insert
from mapl_flow.store.labels import is_labelled, pools, stems_from_evaluation
from mapl_flow.store.run_rows import UnknownRunError, from_row, read_run
from mapl_flow.store.ties import add_tie, remove_tie

Verdict = Literal["left", "right", "tie", "skip"]
# Why a key changed nothing: the page was out of date, or its pair has a label by now, or is another's.
Refusal = Literal["stale", "labelled", "taken"]

LEASE_SECONDS = 300.0
_offers, _own = tables.offers, tables.offers.c


@dataclass(frozen=True)
class Offer:
    """A page knows it only by its `id`, which says nothing of the runs. Each `tab` has a pair of its own."""

    giver: str
    name: str
    tab: str
    left_run: str
    right_run: str
    team: str
    task: str
    verdict: Verdict | None = None
    id: str = field(default_factory=new_id)
    updated_at: datetime = field(default_factory=now)

    @property
    def pair(self) -> frozenset[str]:
        return frozenset((self.left_run, self.right_run))

    def preference(self, comment: str | None = None) -> Preference:
        winner, loser = (
            (self.right_run, self.left_run) if self.verdict == "right" else (self.left_run, self.right_run)
        )
        return Preference(winner, loser, "person", self.name, self.updated_at, comment, self.giver)


@dataclass(frozen=True)
class Turn:
    """What one person's page shows. `last` is the decision that undo would take back."""

    offer: Offer | None
    last: Offer | None
    labelled: int
    skipped: int


@dataclass(frozen=True)
class Desk:
    """One person's. `giver` tells them from another of their name."""

    store: Store
    giver: str
    name: str

    def turn(self, team: str | None, tab: str | None = None) -> Turn:
        """A tab keeps its pair, and the order of that, until it is decided or has gone to somebody else."""
        offer = self._resumed(team, tab) or self._best(team, tab or new_id()) or self._resumed(team, None)
        shown = [_own.giver == self.giver, *([_own.team == team] if team else [])]
        with self.store.database.transaction() as connection:
            last = _read(connection, *shown, _own.verdict.is_not(None), limit=1)
            counts = select(_own.verdict, func.count()).where(*shown).group_by(_own.verdict)
            given = {row.verdict: row[1] for row in connection.execute(counts)}
        labelled = sum(count for verdict, count in given.items() if verdict not in (None, "skip"))
        return Turn(offer, last[0] if last else None, labelled, given.get("skip", 0))

    def decide(self, ticket: str, verdict: Verdict, comment: str | None = None) -> Refusal | None:
        """The first label of a pair is its only one, however long a page has been open."""
        mine = (_own.id == ticket, _own.giver == self.giver, _own.verdict.is_(None))
        with self.store.database.transaction() as connection:
            if not (found := _read(connection, *mine)):
                return "stale"
        offer = replace(found[0], verdict=verdict, name=self.name, updated_at=now())
        label = offer.preference(comment)
        try:
            winner = read_run(self.store.database, label.winner, whole=False)
        except UnknownRunError:
            return "stale"
        label = clean_label(label, winner)
        with self.store.database.transaction(write=True) as connection:
            lock(connection, "offers")
            if not _read(connection, *mine):
                return "stale"
            if verdict != "skip" and is_labelled(connection, offer.left_run, offer.right_run):
                return "labelled"
            connection.execute(_offers.update().filter_by(id=ticket), vars(offer))
            if verdict == "tie":
                add_tie(connection, offer.left_run, offer.right_run, self.name)
            elif verdict != "skip":
                connection.execute(label_insert(label.winner, label))
        if verdict in ("left", "right") and (listener := listeners.get((winner.store, winner.team))):
            listener("on_label", winner, label)
        return None

    def undo(self, ticket: str, tab: str) -> Refusal | None:
        """Take back one of the person's decisions, and show that pair again in this tab."""
        with self.store.database.transaction(write=True) as connection:
            lock(connection, "offers")
            found = _read(connection, _own.id == ticket, _own.giver == self.giver, _own.verdict.is_not(None))
            if not found:
                return "stale"
            (offer,) = found
            connection.execute(_offers.delete().filter_by(id=ticket))
            if offer.verdict == "tie":
                remove_tie(connection, offer.left_run, offer.right_run, offer.name)
            elif offer.verdict != "skip":
                label = offer.preference()
                connection.execute(label_insert(label.winner, withdrawal(label)))
            if not self._is_free(connection, offer):
                return "taken"
            again = replace(offer, id=new_id(), verdict=None, tab=tab, updated_at=now())
            connection.execute(_offers.insert(), vars(again))
        return None

    def forget_skips(self) -> None:
        self.store.database.write(_offers.delete().filter_by(giver=self.giver, verdict="skip"))

    def _resumed(self, team: str | None, tab: str | None) -> Offer | None:
        alike = [_own[key] == value for key, value in (("team", team), ("tab", tab)) if value]
        with self.store.database.transaction(write=True) as connection:
            lock(connection, "offers")
            for offer in _read(connection, _own.giver == self.giver, _own.verdict.is_(None), *alike):
                if self._is_free(connection, offer):
                    connection.execute(_offers.update().filter_by(id=offer.id).values(updated_at=now()))
                    return offer
        return None

    def _is_free(self, connection: Connection, offer: Offer) -> bool:
        is_held = any(held.pair == offer.pair and held.giver != self.giver for held in _held(connection))
        return not (is_held or is_labelled(connection, offer.left_run, offer.right_run))

    def _best(self, team: str | None, tab: str) -> Offer | None:
        with self.store.database.transaction() as connection:
            # After a skip, the next pair should not be more of the same task.
            aside = [*_held(connection), *_read(connection, _own.giver == self.giver, _own.verdict == "skip")]
        taken = {offer.pair for offer in aside}
        for pool in pools(self.store, team):
            for one, other in ranked_pairs(pool, in_hand={offer.task for offer in aside}):
                if frozenset((one.id, other.id)) in taken:
                    continue
                if not (one.source and stems_from_evaluation(self.store, one.source)):
                    left, right = (one, other) if randbits(1) else (other, one)
                    offer = Offer(self.giver, self.name, tab, left.id, right.id, one.team, one.task)
                    if self._hold(offer):
                        return offer
        return None

    def _hold(self, offer: Offer) -> bool:
        """Another server may have handed the pair out, or a run may have gone, since it was chosen."""
        runs = select(func.count()).where(tables.runs.c.id.in_(offer.pair))
        with self.store.database.transaction(write=True) as connection:
            lock(connection, "offers")
            if is_free := connection.scalar(runs) == 2 and self._is_free(connection, offer):
                sides = (_own.left_run.in_(offer.pair), _own.right_run.in_(offer.pair))
                connection.execute(_offers.delete().filter_by(giver=self.giver, verdict=None).where(*sides))
                connection.execute(_offers.insert(), vars(offer))
        return is_free


def _held(connection: Connection) -> list[Offer]:
    since = now() - timedelta(seconds=LEASE_SECONDS)
    return _read(connection, _own.verdict.is_(None), _own.updated_at > since)


def _read(connection: Connection, *conditions: ColumnElement[bool], limit: int | None = None) -> list[Offer]:
    """The newest first."""
    query = select(_offers).where(*conditions).order_by(_own.updated_at.desc()).limit(limit)
    return [from_row(Offer, row) for row in connection.execute(query).mappings()]
