"""Which run a request with the run header belongs to, and the version that this run began with."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from sqlalchemy import select

from mapl_flow.errors import MaplFlowError
from mapl_flow.records import digest
from mapl_flow.server.models import ModelName, Models
from mapl_flow.server.wire import ApiError
from mapl_flow.store import Store, tables
from mapl_flow.team import Team

_RUN_ID = re.compile(r"[0-9a-f]{32}")


@dataclass(eq=False)
class _Open:
    """A run with requests in progress. No other is kept in memory."""

    lock: asyncio.Lock
    users: int = 0
    id: str | None = None
    version: str | None = None


class JoinedRuns:
    def __init__(self, store: Store, models: Models) -> None:
        self._store, self._models = store, models
        self._open: dict[tuple[str, str], _Open] = {}

    @asynccontextmanager
    async def join(self, name: ModelName, header: str) -> AsyncIterator[tuple[str, Team]]:
        """The run's id and its team. Hand the request's part to the store's writer before leaving."""
        key = (name.team, header if _RUN_ID.fullmatch(header) else digest(["run", name.team, header]))
        run = self._open.setdefault(key, _Open(asyncio.Lock()))
        run.users += 1
        try:
            async with run.lock:
                run_id, team = await asyncio.to_thread(self._find, name, key[1], run)
                run.id, run.version = run_id, team._version_name
            yield run_id, team
        finally:
            run.users -= 1
            if not run.users:
                del self._open[key]

    def _find(self, name: ModelName, run_id: str, known: _Open) -> tuple[str, Team]:
        run_id, version = (known.id, known.version) if known.id else self._stored(name.team, run_id)
        team = self._models.team(name, None if name.version else version)
        if version not in (None, team._version_name):
            raise ApiError(
                400,
                f"This run began at version {version}, and keeps it. Name no version, or start another run.",
                "version_mismatch",
                param="model",
            )
        return run_id, team

    def _stored(self, team: str, run_id: str) -> tuple[str, str | None]:
        """The id of a run that cannot be joined, such as another team's, counts as any other text."""
        # The writer is asked first, as runs move from it to the database.
        found = [(r.team, r.origin, r.version) for r in self._store._writer.unwritten() if r.id == run_id]
        if not found:
            own = tables.runs.c
            # A store that is down must not stop the app. The writer reports what is lost.
            with suppress(MaplFlowError), self._store._database.transaction() as connection:
                rows = connection.execute(select(own.team, own.origin, own.version).filter_by(id=run_id))
                found = [(row.team, row.origin, row.version) for row in rows]
        if found and found[0][:2] != (team, "live"):
            return self._stored(team, digest(["run", team, run_id]))
        return run_id, found[0][2] if found else None
