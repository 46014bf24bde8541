"""Which run a request with the run header belongs to, and the version that this run began with."""

import asyncio
import json
import os
import re
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from sqlalchemy import select

from mapl_flow.core.errors import MaplFlowError
from mapl_flow.core.records import MIXED, RESPONSE_ID, digest, new_id, plain_id
from mapl_flow.server.answering import Answering
from mapl_flow.server.served import ModelName, Served
from mapl_flow.server.wire import ApiError
from mapl_flow.store import tables
from mapl_flow.store.claims import claim, claimed, drop_old_claims
from mapl_flow.store.patience import PATIENCE, patience
from mapl_flow.teams.team import Team

_RUN_ID = re.compile(r"[0-9a-f]{32}")
# After this long with no request, only the store knows how a run began.
_CLAIM_SECONDS = 900
# How long a run's first request waits for a store that can be read, but is slow to take a write.
_CLAIM_PATIENCE = 1.0
# The hex digits of an id that are random. The others are a hash of these, the team and the version.
_RANDOM = 24
# A run's team and version. The team is empty for a run that cannot be joined.
_Beginning = tuple[str, str]


class JoinedRuns:
    """The first request of a run claims it in the store, which all servers share.

    It also does with a file in `folder`, so that one server's workers agree without the database.
    A request with no header claims nothing, as its id tells how its run began.
    """

    def __init__(self, served: Served, folder: Path) -> None:
        self._served, self._folder = served, folder

    async def join(
        self, name: ModelName, header: str, thread: str, begin: Callable[[str, Team], Answering]
    ) -> Answering:
        """`begin` is given the run's id and its team. A request that it refuses claims nothing."""
        # A thread that is named after its first run is on that run's side of a release.
        if _RUN_ID.fullmatch(thread):
            first = await asyncio.to_thread(self._told, thread)
            thread = thread[:_RANDOM] if first else thread
        if not header:
            start = secrets.token_hex(_RANDOM // 2)
            team = await asyncio.to_thread(self._served.team, name, None, thread or start)
            return begin(_telling_id(start, (name.team, team.version_name)), team)
        header = plain_id(header) if RESPONSE_ID.fullmatch(header) else header
        run_id = header if _RUN_ID.fullmatch(header) else digest(["run", name.team, header])
        while True:
            run_id, team, is_new = await asyncio.to_thread(self._find, name, run_id, thread, run_id == header)
            answering, own = begin(run_id, team), (name.team, team.version_name)
            first = await asyncio.to_thread(self._claim_in_store, run_id, own) if is_new else own
            if self._claim_in_folder(run_id, first) == own:
                return answering

    def sweep(self) -> None:
        for file in self._folder.glob("*"):
            with suppress(OSError):
                if file.stat().st_mtime < time.time() - _CLAIM_SECONDS:
                    file.unlink()
        with suppress(MaplFlowError), patience(PATIENCE):
            drop_old_claims(self._served.store.database)

    def _find(self, name: ModelName, run_id: str, thread: str, is_given: bool) -> tuple[str, Team, bool]:
        """With whether the run is new.

        The id of a run that cannot be joined, such as another team's, counts as any other text.
        """
        began = self._known(run_id) or (self._told(run_id) if is_given else None)
        while began and began[0] != name.team:
            run_id = digest(["run", name.team, run_id])
            began = self._known(run_id)
        version = began[1] if began and began[1] != MIXED else None
        team = self._served.team(name, None if name.version else version, thread or run_id)
        if version not in (None, team.version_name):
            problem = f"This run began at version {version}, and keeps it."
            fix = "Name no version, or start another run."
            raise ApiError(400, f"{problem} {fix}", "version_mismatch", param="model")
        return run_id, team, not began

    def _known(self, run_id: str) -> _Beginning | None:
        return self._in_folder(run_id) or self._stored(run_id)

    def _told(self, run_id: str) -> _Beginning | None:
        """Another machine's reply can be here before its run is in the store."""
        served = self._served
        beginnings = ((team, version) for team in served.teams for version in served.versions(team))
        return next((one for one in beginnings if _telling_id(run_id[:_RANDOM], one) == run_id), None)

    def _in_folder(self, run_id: str) -> _Beginning | None:
        try:
            team, version = json.loads((self._folder / run_id).read_text())
            os.utime(self._folder / run_id)
        except OSError:
            return None
        return team, version

    def _claim_in_folder(self, run_id: str, beginning: _Beginning) -> _Beginning:
        """The beginning that holds. On a full disk, the store alone decides."""
        if not (self._folder / run_id).exists():
            draft = self._folder / f".{new_id()}"
            with suppress(OSError):
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                try:
                    draft.write_text(json.dumps(beginning))
                    os.link(draft, self._folder / run_id)
                finally:
                    draft.unlink()
        return self._in_folder(run_id) or beginning

    def _claim_in_store(self, run_id: str, beginning: _Beginning) -> _Beginning:
        """The beginning that holds. In an outage, the folder alone decides."""
        store = self._served.store
        if not (self._served.fault or store.writer.outage or store.database.is_being_rewritten):
            with suppress(MaplFlowError), patience(_CLAIM_PATIENCE):
                return claim(store.database, run_id, *beginning)
        return beginning

    def _stored(self, run_id: str) -> _Beginning | None:
        # In the order that runs move in: from the spool to the database.
        store, own = self._served.store, tables.runs.c
        found = [(run.team, run.origin, run.version) for run in store.writer.waiting_runs(run_id)]
        if not found:
            query = select(own.team, own.origin, own.version).filter_by(id=run_id)
            # A store that is down must not stop the app.
            with suppress(MaplFlowError), self._served.asking(), store.database.transaction() as connection:
                if not (found := [(row.team, row.origin, row.version) for row in connection.execute(query)]):
                    return claimed(connection, run_id)
        return next(((team if origin == "live" else "", version) for team, origin, version in found), None)


def _telling_id(start: str, beginning: _Beginning) -> str:
    return start + digest([start, *beginning])[_RANDOM:]
