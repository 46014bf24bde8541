"""Which version each run gets: the live one, or what deletions have left of one that is named."""

import copy
import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from typing import Any, Protocol, Self, TypeVar

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import ensure_config
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.types import Command

from mapl_flow.core.errors import InputError, MaplFlowError
from mapl_flow.core.records import BASE, now
from mapl_flow.core.versions import AgentSettings, Example, Version
from mapl_flow.models.agent import Agent
from mapl_flow.models.agent_weights import Source, Weights
from mapl_flow.runtime.job_scope import job_of
from mapl_flow.runtime.node_cache import called_here
from mapl_flow.runtime.recording.recorder import Recorder
from mapl_flow.runtime.scopes import TEAM_KEY, VERSION_KEY, RunningTeam, handlers_of, scopes_of, teams_of
from mapl_flow.store import Store
from mapl_flow.store.patience import PATIENCE, patience
from mapl_flow.store.releases import Release, Traffic
from mapl_flow.teams.graph_io import Graph
from mapl_flow.teams.hooks import Hooks, call_hooks
from mapl_flow.teams.shares import Draw, thread_of

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0
# A store that is down may take seconds to say so. A run waits this long for a retry, which then goes on.
_GLANCE_SECONDS = 0.25


@dataclass(frozen=True)
class Moment:
    """Within a job's team, each other team has the version in `versions`, or the one that was live `at`.

    `store` is for a team that was given none. A process without it has the teams' promotions in `sent`.
    """

    store: Store | None
    at: datetime = field(default_factory=now)
    versions: dict[str, str] = field(default_factory=dict)
    sent: Mapping[str, Sequence[tuple[datetime, Version | str]]] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds no store."""
        return Moment, (None, self.at, self.versions, self.sent)

    def to_send(self, outer: str) -> "Moment":
        if not (store := self.store):
            return self
        sent = {
            team: [
                (one.created_at, store.version(team, one.version) or BASE)
                for one in store.releases.history(team)
            ]
            for team in store.releases.promoted_teams()
            if team != outer
        }
        return replace(self, sent=sent)


class VersionedTeam(RunningTeam, Protocol):
    """A `Team`, as the code that picks a run's version sees it."""

    plain: Graph
    hooks: tuple[Hooks, ...]
    share_tag: str | None
    edition: int | None

    def at_version(self, version: Version | str, store: Store = ...) -> Self: ...
    def with_weights(self, name: str, weights: Callable[[Agent], Weights]) -> Self: ...
    def with_settings(self, name: str, settings: Mapping[str, AgentSettings]) -> Self: ...
    def for_run(self, input: Any = ..., config: RunnableConfig | None = ..., graph: Graph = ...) -> Self: ...
    async def afor_run(self, input: Any, config: RunnableConfig | None, graph: Graph = ...) -> Self: ...
    def scope(self, config: RunnableConfig | None) -> AbstractContextManager[RunnableConfig]: ...
    def opened(self, graph: Graph, config: Any, run: Any = ...) -> AbstractContextManager[Graph]: ...
    def aopened(self, graph: Graph, config: Any, run: Any = ...) -> AbstractAsyncContextManager[Graph]: ...


# A run's own config, and the one that is bound to its graph.
Configs = tuple[RunnableConfig, RunnableConfig | None]
_AnyTeam = TypeVar("_AnyTeam", bound=VersionedTeam)


class Following:
    """The store is asked at the start of every run, so a promotion holds from the next one."""

    def __init__(self, store: Store, *, was_given: bool = True) -> None:
        self.store, self._was_given = store, was_given
        self._lock, self._changing = threading.Lock(), threading.Lock()
        # Why the last attempt to catch up failed, if it did.
        self._fault: str | None = None
        self._ask_after = 0.0
        self._is_known = True
        self._first: VersionedTeam | None = None
        # The release that is going, and its version.
        self._shared: tuple[Release | None, Version | str] = (None, BASE)
        # The team at that version, with all that it was made from, or else why it could not be made.
        self._made: tuple[dict[str, Any], Any] = ({}, None)
        self._unusable: str | None = None

    def __deepcopy__(self, _: Any) -> "Following":
        return self

    def start(self, team: VersionedTeam) -> None:
        """Put the team at the live version, or at the last that is known to have been."""
        self._first = team
        try:
            self._take_up(team)
        except InputError:
            raise
        except MaplFlowError as outage:
            self._fault = str(outage)
            try:
                last, named = self.store.releases.remembered(team.name)
            except MaplFlowError:
                last, named, self._is_known = Traffic(BASE), {}, False
            self._become(team, team.at_version(named.get(last.live, BASE)))
            if last.release:
                self._shared = last.release, named.get(last.release.version, BASE)
            logger.error("%s %s", self._standing(team, "starts"), outage)

    def pinned(
        self, team: _AnyTeam, paused: CheckpointTuple | None = None, configs: Configs | None = None
    ) -> _AnyTeam:
        """A copy of the team for one run. A run that is resumed keeps the version that it began with.

        A job has no `configs`, and takes no part in a release.
        """
        chosen = self._chosen(team, paused, configs)
        called_here(chosen, self._source(team).team_for, configs and configs[0].get("callbacks"))
        return chosen

    def _source(self, team: VersionedTeam) -> Source:
        return Source(team.name, self.store, partial(_for_agent, team))

    def _within(self, team: _AnyTeam, outer: RunningTeam) -> _AnyTeam:
        """The team at the version of a run of its own name, which may be one that is not saved."""
        version, own = outer.version or BASE, self._copy(team)
        try:
            own = self.at_hand(team, str(version)) or own.at_version(version)
        except InputError:
            # What the version has trained is for the outer team's agents.
            own = own.at_version(BASE)
        return own.with_settings(outer.version_name, outer.settings)

    def _chosen(self, team: _AnyTeam, paused: CheckpointTuple | None, configs: Configs | None) -> _AnyTeam:
        callbacks = configs and configs[0].get("callbacks")
        going = (one.team for one in scopes_of(callbacks) if not one.ended)
        moment: Moment | None = next(filter(None, (one.moment for one in teams_of(callbacks))), None)
        outer = next((one for one in going if one.name == team.name), None)
        if outer and not (moment and team.name in moment.versions and _only_names_version(outer)):
            return self._within(team, outer)
        store = (moment.store if moment and not self._was_given else None) or self.store
        metadata: Any = paused.metadata if paused else {}
        if metadata.get(TEAM_KEY) == team.name and (began := metadata.get(VERSION_KEY)):
            return self._named(team, began, store)
        self._refresh(team)
        if moment and (name := self._version_at(moment, team.name, store)):
            sent = [one for _, one in moment.sent.get(team.name, ()) if str(one) == name]
            return self._copy(team).at_version(sent[0]) if sent else self._named(team, name, store)
        if not self._is_known:
            raise MaplFlowError(f"{self._standing(team, 'stays')} {self._fault}")
        live, (release, version) = self._copy(team), self._shared
        if not (configs and release and release.against == live.version_name) or job_of(
            configs[0].get("callbacks")
        ):
            return _fixed(live)
        # Made for either side, as a process that cannot give the new one must count for neither.
        if not (shared := self._at_shared(live, version)):
            return _fixed(live)
        draw = Draw(release, *configs)
        chosen = _fixed(shared if draw.version == release.version else live)
        chosen.share_tag = draw.tag
        draw.tell_outer_run(chosen)
        call_hooks(team.hooks, "on_share", release, self.store)
        return chosen

    def _version_at(self, moment: Moment, team: str, store: Store) -> str | None:
        """None while the store is down, as a live job goes on through that."""
        if sent := moment.sent.get(team):
            moment.versions.setdefault(team, str([BASE, *(one for at, one in sent if at <= moment.at)][-1]))
        if team not in moment.versions and not (self._fault and store is self.store):
            with suppress(MaplFlowError), patience(PATIENCE):
                moment.versions.setdefault(team, store.releases.live_at(team, moment.at))
        return moment.versions.get(team)

    def _named(self, team: _AnyTeam, name: str, store: Store) -> _AnyTeam:
        is_own = store.database.name == self.store.database.name
        return (self.at_hand(team, name) if is_own else None) or self._copy(team).at_version(name, store)

    def at_hand(self, team: _AnyTeam, name: str) -> _AnyTeam | None:
        """The team at its live version or a release's, for which the store is not needed."""
        live, (release, version) = self._copy(team), self._shared
        if name == live.version_name:
            return _fixed(live)
        shared = self._at_shared(live, version) if release and name == release.version else None
        return _fixed(shared) if shared else None

    def _copy(self, team: _AnyTeam) -> _AnyTeam:
        with self._lock:
            return copy.copy(team)

    def _at_shared(self, live: _AnyTeam, version: Version | str) -> _AnyTeam | None:
        """It is made anew if the app has changed its team, as by giving it another graph."""
        (before, made), parts = self._made, {**vars(live), "shared": version}
        if before.keys() == parts.keys() and all(before[key] is part for key, part in parts.items()):
            return made  # type: ignore[no-any-return]
        try:
            shared = live.at_version(version)
        except MaplFlowError as error:
            was, self._unusable = self._unusable, str(error)
            if was != self._unusable:
                logger.error('Team "%s" gives %s no share in this process. %s', live.name, version, error)
            return None
        self._made = parts, shared
        return shared

    def _refresh(self, team: VersionedTeam) -> None:
        if not self._fault:
            self._catch_up(team)
        elif time.monotonic() >= self._ask_after:
            self._ask_after = time.monotonic() + _RETRY_SECONDS
            retry = threading.Thread(target=self._catch_up, args=(team,), name="mapl-flow-live", daemon=True)
            retry.start()
            retry.join(_GLANCE_SECONDS if self._is_known else PATIENCE)

    def _catch_up(self, team: VersionedTeam) -> None:
        try:
            self._heed(team, self.store.releases.traffic(team.name, patience=PATIENCE))
            self._fault = None
        except MaplFlowError as error:
            was, self._fault = self._fault, str(error)
            if was != self._fault:
                logger.error("%s %s", self._standing(team, "stays"), error)

    def _heed(self, team: VersionedTeam, traffic: Traffic) -> None:
        is_current = self._is_known and traffic.edition == team.edition
        if traffic != Traffic(team.version_name, self._shared[0]) or not is_current:
            self._take_up(team)

    def _take_up(self, team: VersionedTeam) -> None:
        # Asked under the lock, or a thread that read an older answer could undo a newer one's work.
        with self._changing:
            traffic = self.store.releases.traffic(team.name)
            name, release = traffic.live, traffic.release
            # First, so that a release ends even if the new live version cannot be loaded.
            self._shared = release, (release and self.store.version(team.name, release.version)) or BASE
            # A server runs a new copy of the first team for each request, which must not start out of date.
            for one in dict.fromkeys([team, self._first or team]):
                with self._lock:
                    current = copy.copy(one)
                live = current.at_version(name, self.store)
                live.edition = traffic.edition
                self._become(one, live)
            self.store.releases.remember(team.name)
            self._is_known = True

    def _become(self, team: VersionedTeam, live: VersionedTeam) -> None:
        source = self._source(team)
        for agent in live.agents.values():
            agent.follow(source)
        with self._lock:
            vars(team).update(vars(live), follows=self)

    def _standing(self, team: VersionedTeam, verb: str) -> str:
        if self._is_known:
            return f'Team "{team.name}" {verb} at {team.version_name} for now.'
        return (
            f'Team "{team.name}" cannot answer until its store says which version is live. '
            'To answer meanwhile, name a version, as in load_team(path, version="base") or '
            'team.with_version("base").'
        )


class Staying(Following):
    """A team that names its version asks the store only whether that has lost examples."""

    def __init__(self, store: Store, version: Version) -> None:
        super().__init__(store)
        self._version = version
        self._edition: int | None = None
        self._lost: list[Example] = []

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds no store."""
        return type(None), ()

    def start(self, team: VersionedTeam) -> None:
        for agent in team.agents.values():
            agent.follow(_NamedSource(team.name, self.store, team.for_run))

    def current(self, team: _AnyTeam) -> _AnyTeam:
        self._refresh(team)
        own, lost = copy.copy(team), self._lost
        own.version = self._version.without(lost)
        own.settings = replace(self._version, settings=team.settings).without(lost).settings
        return _fixed(own)

    def _heed(self, team: VersionedTeam, traffic: Traffic) -> None:
        if traffic.edition == self._edition:
            return
        with self._changing, patience(PATIENCE):
            for stored in self.store.versions(self._version.team):
                # The version may be from another store, which has its own of that name.
                if stored.training == self._version.training:
                    self._lost = [one for one in self._version.examples if one not in stored.examples]
            self._edition = traffic.edition


class _NamedSource(Source):
    def team_for(self, run_manager: Any) -> RunningTeam:
        """One run may have agents of several named versions."""
        return self.pin()


def _fixed(team: _AnyTeam) -> _AnyTeam:
    return team.with_weights(team.version_name, lambda agent: agent.weights)


def _for_agent(team: VersionedTeam) -> VersionedTeam:
    """Only a thread or a recorder can keep the calls of a graph that is no team on one side of a release."""
    return team.for_run("") if handlers_of(Recorder) or thread_of() is not None else team.for_run()


def _only_names_version(team: RunningTeam) -> bool:
    """In a replay of a graph that is no team, the run's version is that of a team within it."""
    return team.version_name != BASE and not (team.agents or team.version or team.settings)


def paused_at(team: str, graph: Graph, input: Any, config: RunnableConfig | None) -> CheckpointTuple | None:
    """The team's latest checkpoint, if this input goes on with a run that has begun."""
    saver, thread, marks = _where_paused(team, graph, input, config)
    if saver and marks:
        return next(iter([*saver.list(thread, filter=marks, limit=1)]), None)
    found = saver.get_tuple(thread) if saver else None
    while saver and (before := _before_update(found)):
        found = saver.get_tuple(before)
    return found


async def apaused_at(
    team: str, graph: Graph, input: Any, config: RunnableConfig | None
) -> CheckpointTuple | None:
    saver, thread, marks = _where_paused(team, graph, input, config)
    if saver and marks:
        return next(iter([one async for one in saver.alist(thread, filter=marks, limit=1)]), None)
    found = await saver.aget_tuple(thread) if saver else None
    while saver and (before := _before_update(found)):
        found = await saver.aget_tuple(before)
    return found


def _before_update(found: CheckpointTuple | None) -> RunnableConfig | None:
    """A checkpoint that `update_state` made names no version."""
    return found.parent_config if found and found.metadata.get("source") in ("update", "fork") else None


def goes_on(input: Any) -> bool:
    return input is None or (isinstance(input, Command) and input.resume is not None)


def _where_paused(
    team: str, graph: Graph, input: Any, config: RunnableConfig | None
) -> tuple[BaseCheckpointSaver[Any] | None, RunnableConfig, dict[str, Any] | None]:
    given = (config or {}).get("configurable", {})
    # As LangGraph does, a graph that is given a thread takes nothing from the node that calls it.
    own = given if "thread_id" in given else ensure_config().get("configurable", {}) | given
    if saver := own.get("__pregel_checkpointer"):
        # A subgraph is given its input again. Its checkpoints name those at which the outer graphs stand.
        resumes, thread = own.get("__pregel_resuming"), {"thread_id": own.get("thread_id")}
        marks = {TEAM_KEY: team, "parents": own.get("checkpoint_map")}
    else:
        saver, thread, marks = graph.checkpointer, own, None
        resumes = goes_on(input)
    if not (resumes and "thread_id" in own and isinstance(saver, BaseCheckpointSaver)):
        return None, {}, None
    return saver, {"configurable": thread}, marks
