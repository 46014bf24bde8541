"""Finding the logged call that a replay's call stands for, in a time that does not grow with the run."""

import json
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from mapl_flow.core.call_marks import CLIENT, is_lookup
from mapl_flow.core.grouping import grouped
from mapl_flow.core.records import Call, Run
from mapl_flow.evaluation.counterfactual.changes import Changes
from mapl_flow.runtime.logged_dates import LoggedDates
from mapl_flow.runtime.prompt_comparer import Comparer
from mapl_flow.runtime.recording.places import site_of


@dataclass
class Matching:
    """How a replay's calls have been set against those of the `logged` run so far."""

    logged: Run
    changes: Changes
    comparer: Comparer
    dates: LoggedDates
    # The ids of the logged calls that have been taken.
    used: set[str] = field(default_factory=set)
    # Each new model call that the log answered, with the logged one.
    answered: list[tuple[Call, Call]] = field(default_factory=list)
    # By the id of each new call that was drawn afresh: whether that was asked for.
    fresh: dict[str, bool] = field(default_factory=dict)
    # By site, the calls through a provider's client that an earlier release left out of the log.
    _unseen: Counter[str] = field(default_factory=Counter)
    _asked: dict[str, dict[str, list[Call]]] = field(default_factory=dict)

    @cached_property
    def _by_address(self) -> dict[str, Call]:
        return {call.address: call for call in reversed(self.logged.calls)}

    @cached_property
    def _by_place(self) -> dict[str, list[Call]]:
        return grouped((_place(call), call) for call in self.logged.calls)

    def at(self, address: str) -> Call | None:
        return self._by_address.get(address)

    def lacks(self, tool: Call) -> bool:
        """Whether no logged call was asked the same. A lookup of which the log has none may be older than
        the recording of lookups, or build an index at its first use.
        """
        return not self.alike(tool) and (not is_lookup(tool) or bool(self._by_place[_place(tool)]))

    def is_unseen(self, call: Call) -> bool:
        """Whether it goes through a provider's client, and no logged call at its site does."""
        here = self._by_place[_place(call)]
        return CLIENT in call.settings and not any(CLIENT in one.settings for one in here)

    def can_answer(self, logged: Call) -> bool:
        """A call that was cut short will do only if its node gave up on it, and went on."""
        if logged.status == "cancelled":
            return self.logged.status == "ok" or (bool(logged.raw) and self.logged.status != "cancelled")
        return logged.status != "blocked"

    def alike(self, call: Call, *, learn: bool = False) -> list[Call]:
        """The logged calls that were asked the same: of this tool, or else at this site.

        `learn` says that no change has reached the call, so that a date that differs may be the clock's.
        """
        place = _place(call)
        if place not in self._asked:
            logged = self._by_place[place]
            self._asked[place] = grouped((_key(self.comparer.logged(one)), one) for one in logged)
        forms = self.comparer.forms(self.dates.restored(call)) if self._asked[place] else ()
        found = next(filter(None, (self._asked[place].get(_key(form)) for form in forms)), [])
        if not (learn and self.dates):
            return found
        # With an earlier call's time put back, it reads as that call if nothing else differs.
        unused = [one for one in found if one.id not in self.used]
        # The user's `normalize` may hide a date from the comparison, and fresh calls must still get it.
        if not unused or self.comparer.normalize:
            others = (one for one in self._by_place[place] if one.id not in self.used)
            self.dates.learn(unused or [*others], call, self.comparer.normalize)
            return found if unused else self.alike(call)
        return found

    def take(self, call: Call, *, learn: bool = False) -> tuple[Call | None, bool]:
        """The logged call that a new one stands for, and whether it was asked the same."""
        unused = [one for one in self.alike(call, learn=learn) if one.id not in self.used]
        if self.is_unseen(call):
            # An imported call does not say how it was made.
            unused = [one for one in unused if one.model == call.model]
        if not unused:
            return self._in_place_of(call), False
        # Calls that start together may be asked the same, of different models.
        logged = min(unused, key=lambda c: (_asked_of(c) != _asked_of(call), c.address != call.address))
        self.used.add(logged.id)
        return logged, True

    def _in_place_of(self, call: Call) -> Call | None:
        site, _, position = call.address.rpartition(":")
        if self.is_unseen(call):
            self._unseen[site] += 1
            return None
        shift = position.isdigit() and self._unseen[site]
        return self.at(f"{site}:{int(position) - shift}" if shift else call.address)


def _asked_of(call: Call) -> tuple[object, ...]:
    return call.agent, call.model, call.settings.get("temperature")


def _place(call: Call) -> str:
    return f"{'lookup' if is_lookup(call) else call.kind} {call.tool or site_of(call.address)}"


def _key(form: Any) -> str:
    return json.dumps(form, sort_keys=True, default=str)
