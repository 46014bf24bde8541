"""LangGraph's cache of nodes and tasks, with each version's answers kept apart."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from pkgutil import resolve_name
from typing import Any

from langchain_core.runnables.config import var_child_runnable_config
from langgraph.cache.base import BaseCache, FullKey, Namespace

from mapl_flow.core.records import BASE, digest
from mapl_flow.core.variables import holding
from mapl_flow.runtime.scopes import RunningTeam, Scope, enclosing_nodes, handlers_of, teams_of
from mapl_flow.runtime.wrapping import Method, wrap_methods

logger = logging.getLogger(__name__)

# Gives a team at the version that a run would get, from that run's manager of callbacks.
Finder = Callable[[Any], RunningTeam]

# For each cached node: the teams that it was seen to call, by name. Its keys always name those, even at base.
# So a process that has not seen that yet finds nothing, runs the node, and sees it.
_called: dict[Namespace, dict[str, Finder]] = {}


def keep_versions_apart() -> None:
    try:
        wrap_methods({(resolve_name("langgraph.pregel._loop:PregelLoop"), "__init__"): _start})
    except (ImportError, AttributeError):
        logger.warning("With this version of LangGraph, a node's cache is shared by all versions of a team.")


def _start(original: Method, loop: Any, /, *arguments: Any, **options: Any) -> None:
    original(loop, *arguments, **options)
    if loop.cache is not None and loop.manager:
        loop.cache = _Versioned(loop)
        loop.manager.inheritable_handlers = [*loop.manager.inheritable_handlers, loop.cache]


def called_here(team: RunningTeam, find: Finder, callbacks: Any = None) -> None:
    """A team that follows its live version is about to answer, perhaps within a cached node."""
    for one in handlers_of(_Versioned, callbacks):
        one.note(team, find)


def _mark(team: RunningTeam) -> str:
    """Another store may have another version of the same name."""
    return digest([team.name, team.version_name, team.version and team.version.created_at])


class _Versioned(Scope, BaseCache[Any]):
    """The app's cache for one run of a graph. Namespaces stay as they are, as `clear_cache` goes by them."""

    def __init__(self, loop: Any) -> None:
        self._loop, self._real, self._teams = loop, loop.cache, teams_of(loop.manager)
        self._around = {_mark(team) for team in self._teams if team.version_name != BASE}
        self._within: dict[Namespace, set[str]] = {}

    def note(self, team: RunningTeam, find: Finder) -> None:
        if any(one.name == team.name for one in self._teams):
            return
        nodes = enclosing_nodes()
        for task in list(getattr(self._loop, "tasks", {}).values()):
            if task.cache_key and task.name in nodes:
                _called.setdefault(task.cache_key.ns, {})[team.name] = find
                self._within.setdefault(task.cache_key.ns, set()).add(_mark(team))

    def _key(self, key: FullKey) -> FullKey:
        marks = self._around | self._within.get(key[0], set())
        return (key[0], f"{key[1]}-{digest(sorted(marks))}") if marks else key

    def _to_find(self, keys: Sequence[FullKey]) -> dict[FullKey, FullKey]:
        manager = self._loop.manager
        config: Any = {**self._loop.config, "callbacks": manager.get_child()}
        with holding(var_child_runnable_config, config):
            for node in {node for node, _ in keys if node in _called and node not in self._within}:
                finders = _called[node].copy()
                for team in self._teams:
                    finders.pop(team.name, None)
                self._within[node] = {_mark(find(manager)) for find in finders.values()}
        return {self._key(key): key for key in keys}

    def get(self, keys: Sequence[FullKey]) -> dict[FullKey, Any]:
        asked = self._to_find(keys)
        return {asked[key]: value for key, value in self._real.get(tuple(asked)).items()}

    async def aget(self, keys: Sequence[FullKey]) -> dict[FullKey, Any]:
        asks_store = any(node in _called for node, _ in keys)
        asked = await asyncio.to_thread(self._to_find, keys) if asks_store else self._to_find(keys)
        return {asked[key]: value for key, value in (await self._real.aget(tuple(asked))).items()}

    def set(self, pairs: Mapping[FullKey, tuple[Any, int | None]]) -> None:
        self._real.set({self._key(key): value for key, value in pairs.items()})

    async def aset(self, pairs: Mapping[FullKey, tuple[Any, int | None]]) -> None:
        await self._real.aset({self._key(key): value for key, value in pairs.items()})

    def clear(self, namespaces: Sequence[Namespace] | None = None) -> None:
        self._real.clear(namespaces)

    async def aclear(self, namespaces: Sequence[Namespace] | None = None) -> None:
        await self._real.aclear(namespaces)
