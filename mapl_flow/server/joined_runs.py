"""Which run a request with the run header belongs to, and the version that this run began with."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

from sqlalchemy import select

from mapl_flow.core.errors import MaplFlowError
from mapl_flow.core.records import Run, digest, new_id
from mapl_flow.server.served import ModelName, Served
from mapl_flow.server.wire import ApiError
from mapl_flow.store import backlog, tables
from mapl_flow.teams.team import Team

_RUN_ID = re.compile(r"[0-9a-f]{32}")


@dataclass(eq=False)
class OpenRun:
    """A run with requests in progress. No other is kept in memory."""

    id: str
    team: str
    version: str | None
    # Whether it has, or may get, a part from another request.
    is_joined: bool
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    users: int = 0


class JoinedRuns:
    def __init__(self, served: Served) -> None:
        self._store, self._served = served.store, served
        self._open: dict[str, OpenRun] = {}
        self._finding = asyncio.Lock()

    @asynccontextmanager
    async def join(self, name: ModelName, header: str, thread: str) -> AsyncIterator[tuple[OpenRun, Team]]:
        """The run and its team. Hand the request's part to the store's writer before leaving.

        A request with no header has a run of its own, which another can join by its id while it streams.
        """
        run = await self._find(name.team, header) if header else OpenRun(new_id(), name.team, None, False)
        self._open[run.id] = run
        run.users += 1
        try:
            async with run.lock:
                version = None if name.version else run.version
                team = await asyncio.to_thread(self._served.team, name, version, thread or run.id)
                if run.version not in (None, team.version_name):
                    problem = f"This run began at version {run.version}, and keeps it."
                    fix = "Name no version, or start another run."
                    raise ApiError(400, f"{problem} {fix}", "version_mismatch", param="model")
                run.version = team.version_name
            yield run, team
        finally:
            run.users -= 1
            if not run.users:
                del self._open[run.id]

    async def _find(self, team: str, header: str) -> OpenRun:
        """The id of a run that cannot be joined, such as another team's, counts as any other text."""
        run_id = header if _RUN_ID.fullmatch(header) else digest(["run", team, header])
        # One at a time, so that no joined run opens or ends between the look at the store and its use.
        async with self._finding:
            while True:
                run = self._open.get(run_id) or await asyncio.to_thread(self._stored, team, run_id)
                if run.team == team:
                    run.is_joined = True
                    return run
                run_id = digest(["run", team, run_id])

    def _stored(self, team: str, run_id: str) -> OpenRun:
        # In the order that runs move in: from memory to the spool, and from there to the database.
        writer, own = self._store.writer, tables.runs.c
        waiting = [*writer.unwritten(), *(entry.record for entry in writer.spool.find(run=run_id))]
        found = [(r.team, r.origin, r.version) for r in waiting if isinstance(r, Run) and r.id == run_id]
        if not found and not writer.backlog.outage:
            query = select(own.team, own.origin, own.version).filter_by(id=run_id)
            # A store that is down must not stop the app.
            with suppress(MaplFlowError):
                rows = self._store.database.within(
                    backlog.PATIENCE, lambda opened: opened.execute(query).all()
                )
                found = [(row.team, row.origin, row.version) for row in rows]
        owner, origin, version = found[0] if found else (team, "live", None)
        return OpenRun(run_id, owner if origin == "live" else "", version, True)
