"""The spool's part in a deletion: runs that the database did not take, and those still in progress."""

import logging
from collections.abc import Collection

from mapl_flow.core.records import Run
from mapl_flow.store.deleting_choice import Selector
from mapl_flow.store.spool import Spool

logger = logging.getLogger(__name__)


class SpooledRuns:
    """The caller holds the spool's lock."""

    def __init__(self, spool: Spool) -> None:
        self._runs: dict[str, Run] = {}
        self._labelled: set[str] = set()
        self.in_progress: set[str] = set()
        for path, entry in spool.entries():
            if entry is None:
                logger.warning("%s cannot be read, and may hold a run's text. Remove it yourself.", path)
            elif isinstance(entry.record, Run):
                self._runs[entry.run] = entry.record
                if path.parent != spool.folder:
                    self.in_progress.add(entry.run)
            else:
                self._labelled.update(entry.runs)

    def named(self, start: object) -> str | None:
        found = [
            run for run in self._runs if isinstance(start, str) and start and run.startswith(start.lower())
        ]
        return found[0] if len(found) == 1 else None

    def matching(self, selector: Selector) -> list[str]:
        return [
            run.id
            for run in self._runs.values()
            if (not selector.ids or run.id in selector.ids)
            and selector.thread in (None, run.thread)
            and selector.team in (None, run.team)
            and selector.tag in (None, *run.tags)
            and (selector.before is None or run.started_at < selector.before)
        ]

    def has_feedback(self, run: str) -> bool:
        return run in self._labelled or any(one.value is not None for one in self._runs[run].feedback)

    def replays_of(self, runs: Collection[str]) -> list[str]:
        found: dict[str, None] = {}
        # Oldest first, so a replay comes after the one that it was made from.
        for run in self._runs.values():
            if run.id not in runs and (run.source in runs or run.source in found):
                found[run.id] = None
        return list(found)
