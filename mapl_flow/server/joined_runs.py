"""Which run a request with the run header belongs to, and the version that this run began with."""

import asyncio
import json
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from sqlalchemy import select

from mapl_flow.core.errors import MaplFlowError
from mapl_flow.core.records import RESPONSE_ID, digest, new_id, plain_id
from mapl_flow.server.answering import Answering
from mapl_flow.server.served import ModelName, Served
from mapl_flow.server.wire import ApiError
from mapl_flow.store import tables
from mapl_flow.teams.team import Team

_RUN_ID = re.compile(r"[0-9a-f]{32}")
# After this long with no request, only the store knows how a run began.
_CLAIM_SECONDS = 900
# A run's team and version. The team is empty for a run that cannot be joined.
_Beginning = tuple[str, str]


class JoinedRuns:
    """The first request of a run claims it with a file in `folder`, which all workers share.

    So they agree on its version without a lock, and without the database.
    """

    def __init__(self, served: Served, folder: Path) -> None:
        self._served, self._folder = served, folder

    async def join(
        self, name: ModelName, header: str, thread: str, begin: Callable[[str, Team], Answering]
    ) -> Answering:
        """`begin` is given the run's id and its team. A request that it refuses claims nothing."""
        if not header:
            run_id = new_id()
            return begin(run_id, await asyncio.to_thread(self._served.team, name, None, thread or run_id))
        header = plain_id(header) if RESPONSE_ID.fullmatch(header) else header
        run_id = header if _RUN_ID.fullmatch(header) else digest(["run", name.team, header])
        while True:
            run_id, team = await asyncio.to_thread(self._find, name, run_id, thread)
            answering = begin(run_id, team)
            if self._claim(run_id, (name.team, team.version_name)):
                return answering

    def sweep(self) -> None:
        for file in self._folder.glob("*"):
            with suppress(OSError):
                if file.stat().st_mtime < time.time() - _CLAIM_SECONDS:
                    file.unlink()

    def _find(self, name: ModelName, run_id: str, thread: str) -> tuple[str, Team]:
        """The id of a run that cannot be joined, such as another team's, counts as any other text."""
        while (began := self._claimed(run_id) or self._stored(run_id)) and began[0] != name.team:
            run_id = digest(["run", name.team, run_id])
        version = began[1] if began else None
        team = self._served.team(name, None if name.version else version, thread or run_id)
        if version not in (None, team.version_name):
            problem = f"This run began at version {version}, and keeps it."
            fix = "Name no version, or start another run."
            raise ApiError(400, f"{problem} {fix}", "version_mismatch", param="model")
        return run_id, team

    def _claimed(self, run_id: str) -> _Beginning | None:
        try:
            team, version = json.loads((self._folder / run_id).read_text())
            os.utime(self._folder / run_id)
        except OSError:
            return None
        return team, version

    def _claim(self, run_id: str, beginning: _Beginning) -> bool:
        """False if another request has begun the run otherwise. On a full disk, the store alone decides."""
        if not (self._folder / run_id).exists():
            draft = self._folder / f".{new_id()}"
            with suppress(OSError):
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                try:
                    draft.write_text(json.dumps(beginning))
                    os.link(draft, self._folder / run_id)
                finally:
                    draft.unlink()
        return self._claimed(run_id) in (None, beginning)

    def _stored(self, run_id: str) -> _Beginning | None:
        # In the order that runs move in: from the spool to the database.
        store, own = self._served.store, tables.runs.c
        found = [(run.team, run.origin, run.version) for run in store.writer.waiting_runs(run_id)]
        if not found:
            query = select(own.team, own.origin, own.version).filter_by(id=run_id)
            # A store that is down must not stop the app.
            with suppress(MaplFlowError), self._served.asking():
                found = [(row["team"], row["origin"], row["version"]) for row in store.database.rows(query)]
        return next(((team if origin == "live" else "", version) for team, origin, version in found), None)
