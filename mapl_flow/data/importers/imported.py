"""What an import added, and what it left out."""

from dataclasses import dataclass, field
from typing import Self

from mapl_flow.core.errors import InputError
from mapl_flow.core.records import Correction, Feedback, Preference, Source
from mapl_flow.core.tally import counted
from mapl_flow.data.readers.skipped import Skipped
from mapl_flow.store.bulk import Added

COUNTS = ("runs", "calls", "rewards", "preferences", "corrections")

_PLACES_SHOWN = 3
_MOST_NAMES = 50


@dataclass
class SkippedRows:
    """How many were skipped for one reason, and where the first few are."""

    count: int = 0
    places: list[str] = field(default_factory=list)


@dataclass
class Imported:
    """The counts are of what is new. `duplicates` counts the runs, or lone feedback, that the store had."""

    runs: int = 0
    calls: int = 0
    rewards: int = 0
    preferences: int = 0
    corrections: int = 0
    duplicates: int = 0
    formats: list[str] = field(default_factory=list)
    # The agents that answered in each team's new runs.
    teams: dict[str, list[str]] = field(default_factory=dict)
    labellers: list[Source] = field(default_factory=list)
    reasons: dict[str, SkippedRows] = field(default_factory=dict)

    @property
    def format(self) -> str | None:
        return ", ".join(self.formats) or None

    @property
    def skipped(self) -> int:
        return sum(rows.count for rows in self.reasons.values())

    @property
    def summary(self) -> str:
        """Such as "3 runs, 4 calls and 1 reward". Empty if nothing is new."""
        parts = [counted(getattr(self, name), name[:-1]) for name in COUNTS if getattr(self, name)]
        return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))

    def found(self, name: str) -> None:
        if name not in self.formats:
            self.formats.append(name)

    def skip(self, row: Skipped) -> None:
        self._count_skipped(row.reason, SkippedRows(1, [row.place]))

    def add(self, added: Added) -> None:
        kinds = [type(given.record) for given in added.given if not given.record.withdrawn]
        self.runs += len(added.runs)
        self.calls += sum(len(run.calls) for run in added.runs)
        self.rewards += kinds.count(Feedback)
        self.preferences += kinds.count(Preference)
        self.corrections += kinds.count(Correction)
        self.duplicates += added.duplicates
        sources = {given.record.source for given in added.given if not isinstance(given.record, Correction)}
        self.labellers = sorted({*self.labellers, *sources})
        for run in added.runs:
            self._meet(run.team, [call.agent for call in run.calls if call.kind == "model"])
        for place, reason in added.refused:
            self.skip(Skipped(place, reason))

    def __iadd__(self, other: "Imported") -> Self:
        for name in (*COUNTS, "duplicates"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.labellers = sorted({*self.labellers, *other.labellers})
        for name in other.formats:
            self.found(name)
        for team, agents in other.teams.items():
            self._meet(team, agents)
        for reason, rows in other.reasons.items():
            self._count_skipped(reason, rows)
        return self

    def _meet(self, team: str, agents: list[str]) -> None:
        self.teams[team] = list(dict.fromkeys([*self.teams.get(team, ()), *agents]))[:_MOST_NAMES]

    def _count_skipped(self, reason: str, rows: SkippedRows) -> None:
        if reason not in self.reasons and len(self.reasons) >= _MOST_NAMES:
            reason = "other reasons"
        own = self.reasons.setdefault(reason, SkippedRows())
        own.count += rows.count
        own.places = [*own.places, *rows.places][:_PLACES_SHOWN]


class IncompleteImportError(InputError):
    """A file could not be read to its end, or held nothing to import. `imported` is what was kept."""

    def __init__(self, message: str, imported: Imported) -> None:
        super().__init__(message)
        self.imported = imported
