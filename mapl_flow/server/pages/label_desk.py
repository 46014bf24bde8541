"""Hands pairs to people, each to one person at a time, and stores what they decide."""

import secrets
import threading
import time
from collections import deque
from dataclasses import dataclass, field, replace
from typing import Literal

from mapl_flow.server.pages.label_pairs import ranked_pairs
from mapl_flow.store import Store
from mapl_flow.store.labels import add_tie, pools, remove_preference, remove_tie, stems_from_evaluation

Verdict = Literal["left", "right", "tie", "skip"]

LEASE_SECONDS = 300.0
_MOST_UNDONE = 100
_MOST_PEOPLE = 1_000


@dataclass(frozen=True)
class Offer:
    """A page knows it only by its `ticket`, which says nothing of the runs."""

    left: str
    right: str
    team: str
    task: str
    ticket: str = field(default_factory=lambda: secrets.token_urlsafe(12))

    @property
    def pair(self) -> frozenset[str]:
        return frozenset((self.left, self.right))

    def ordered(self, verdict: Verdict) -> tuple[str, str]:
        return (self.right, self.left) if verdict == "right" else (self.left, self.right)


@dataclass(frozen=True)
class Turn:
    """What one person's page shows. `last` is the decision that undo would take back."""

    offer: Offer | None
    last: tuple[Offer, Verdict] | None
    labelled: int
    skipped: int


@dataclass
class _Seat:
    offer: Offer | None = None
    until: float = 0.0
    labelled: int = 0
    skipped: set[frozenset[str]] = field(default_factory=set)
    decided: deque[tuple[Offer, Verdict]] = field(default_factory=lambda: deque(maxlen=_MOST_UNDONE))


class Desk:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._seats: dict[str, _Seat] = {}
        self._lock = threading.Lock()

    def turn(self, person: str, team: str | None) -> Turn:
        """A person keeps their pair, and its order, until they decide or their lease runs out."""
        with self._lock:
            seat = self._seat(person)
            if not seat.offer or team not in (None, seat.offer.team) or seat.until < time.monotonic():
                seat.offer = self._best(seat, team)
            seat.until = time.monotonic() + LEASE_SECONDS
            return Turn(
                seat.offer, seat.decided[-1] if seat.decided else None, seat.labelled, len(seat.skipped)
            )

    def decide(self, person: str, ticket: str, verdict: Verdict, comment: str | None = None) -> bool:
        """False if the ticket is not the person's present one, as when a form is sent twice."""
        with self._lock:
            seat = self._seat(person)
            if not (offer := seat.offer) or offer.ticket != ticket:
                return False
            if verdict == "skip":
                seat.skipped.add(offer.pair)
            elif verdict == "tie":
                add_tie(self._store, offer.left, offer.right, person)
            else:
                self._store.add_preference(*offer.ordered(verdict), name=person, comment=comment)
            seat.offer = None
            seat.labelled += verdict != "skip"
            seat.decided.append((offer, verdict))
            return True

    def undo(self, person: str, ticket: str) -> bool:
        """Take back the person's last decision, if it has this ticket, and show them that pair again."""
        with self._lock:
            seat = self._seat(person)
            if not seat.decided or seat.decided[-1][0].ticket != ticket:
                return False
            offer, verdict = seat.decided[-1]
            if verdict == "skip":
                seat.skipped.discard(offer.pair)
            elif verdict == "tie":
                remove_tie(self._store, offer.left, offer.right, person)
            else:
                remove_preference(self._store, *offer.ordered(verdict), person)
            seat.decided.pop()
            seat.labelled -= verdict != "skip"
            # Somebody else may have been given a pair that this person skipped.
            is_taken = any(held.pair == offer.pair for held in self._held_by_others(seat))
            seat.offer = None if is_taken else replace(offer, ticket=secrets.token_urlsafe(12))
            seat.until = time.monotonic() + LEASE_SECONDS
            return True

    def withdraw(self, person: str) -> None:
        with self._lock:
            self._seat(person).offer = None

    def forget_skips(self, person: str) -> None:
        with self._lock:
            self._seat(person).skipped.clear()

    def _seat(self, person: str) -> _Seat:
        self._seats[person] = seat = self._seats.pop(person, None) or _Seat()
        if len(self._seats) > _MOST_PEOPLE:
            del self._seats[next(iter(self._seats))]
        return seat

    def _held_by_others(self, seat: _Seat) -> list[Offer]:
        now = time.monotonic()
        return [
            one.offer for one in self._seats.values() if one is not seat and one.offer and one.until > now
        ]

    def _best(self, seat: _Seat, team: str | None) -> Offer | None:
        held = self._held_by_others(seat)
        taken = seat.skipped | {offer.pair for offer in held}
        # After a skip, the next pair should not be more of the same task.
        passed = {offer.task for offer, verdict in seat.decided if verdict == "skip"}
        for pool in pools(self._store, team):
            for one, other in ranked_pairs(pool, in_hand=passed | {offer.task for offer in held}):
                if frozenset((one.id, other.id)) in taken:
                    continue
                if not (one.source and stems_from_evaluation(self._store, one.source)):
                    left, right = (one, other) if secrets.randbits(1) else (other, one)
                    return Offer(left.id, right.id, one.team, one.task)
        return None
