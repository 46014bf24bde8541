"""A team that follows its live version: which version each run gets."""

import copy
import logging
import threading
import time
from typing import TYPE_CHECKING, Any, TypeVar

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import ensure_config
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.types import Command

from mapl_flow.errors import MaplFlowError
from mapl_flow.scopes import TEAM_KEY, VERSION_KEY
from mapl_flow.store import Store, backlog

if TYPE_CHECKING:
    from mapl_flow.team import Team

logger = logging.getLogger(__name__)

_AnyTeam = TypeVar("_AnyTeam", bound="Team")
# A store that is down may take seconds to say so, which not every run should wait for.
_RETRY_SECONDS = 30


class Following:
    """The store is asked at the start of every run, so a promotion holds from the next one."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._lock = threading.Lock()
        self._ask_after = 0.0

    def __deepcopy__(self, _: Any) -> "Following":
        return self

    def pinned(self, team: _AnyTeam, paused: CheckpointTuple | None = None) -> _AnyTeam:
        """A copy of the team for one run. A run that is resumed keeps the version that it began with."""
        metadata: Any = paused.metadata if paused else {}
        if metadata.get(TEAM_KEY) == team.name and (began := metadata.get(VERSION_KEY)):
            return team.with_version(began, self.store)
        if time.monotonic() >= self._ask_after:
            try:
                self.catch_up(team, backlog.PATIENCE)
            except MaplFlowError as error:
                self._ask_after = time.monotonic() + _RETRY_SECONDS
                logger.error('Team "%s" stays at %s for now. %s', team.name, team._version_name, error)
        with self._lock:
            fixed = copy.copy(team)
        fixed._follows = None
        return fixed

    def catch_up(self, team: "Team", patience: float | None = None) -> None:
        if self.store._releases.live(team.name, patience=patience) != team._version_name:
            # Asked again, or a thread that read an older answer could undo a newer one's work.
            with self._lock:
                live = team.with_version(self.store._releases.live(team.name), self.store)
                vars(team).update(vars(live), _follows=self)


def saver_of_resumed(
    team: "Team", input: Any, config: RunnableConfig | None
) -> BaseCheckpointSaver[Any] | None:
    """The checkpointer, if this input goes on with a run that has begun."""
    resumes = input is None or (isinstance(input, Command) and input.resume is not None)
    saver = team.graph.checkpointer
    if resumes and isinstance(saver, BaseCheckpointSaver):
        return saver if "thread_id" in ensure_config(config).get("configurable", {}) else None
    return None
