"""A generator that a node returns does its work only when it is read. It still belongs to that node's run."""

import logging
from collections.abc import AsyncIterator, Generator
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from functools import partial
from itertools import chain
from pkgutil import resolve_name
from types import AsyncGeneratorType, GeneratorType
from typing import Any
from uuid import UUID

from langchain_core.callbacks import CallbackManager
from langchain_core.runnables import RunnableConfig

from mapl_flow.core.variables import holding
from mapl_flow.runtime.job_scope import sandbox_of
from mapl_flow.runtime.recording.recorder import Recorder
from mapl_flow.runtime.scopes import Scope, ThreadOrigin, handlers_of, scopes_of, teams_of, thread_origin
from mapl_flow.runtime.wrapping import Method

logger = logging.getLogger(__name__)

_SEND = "__pregel_send"
_LAZY = frozenset((GeneratorType, AsyncGeneratorType, map, filter, chain))


def follow_streams() -> None:
    try:
        writer = resolve_name("langgraph.pregel._write:ChannelWrite")
        writer.do_write = staticmethod(partial(_write, writer.do_write))
    except (ImportError, AttributeError):
        logger.warning("With this version of LangGraph, a stream that a node returns is no part of its run.")


def _write(original: Method, config: RunnableConfig, *arguments: Any, **options: Any) -> None:
    """The writes are seen as they are sent, whether the node has returned a state, a `Command` or a value."""
    given = config["configurable"]

    def send(writes: Any) -> None:
        given[_SEND]([(channel, _with_streams(value, config.get("callbacks"))) for channel, value in writes])

    original({**config, "configurable": {**given, _SEND: send}}, *arguments, **options)


def _with_streams(value: Any, callbacks: Any) -> Any:
    """A stream may come with something else, such as its sources."""
    if type(value) is tuple and any(type(one) in _LAZY for one in value):
        return tuple(_kept(one, callbacks) for one in value)
    parts: Any = value
    # `vars` would wake a lazy proxy, and a proxy may raise anything.
    with suppress(Exception):
        parts = object.__getattribute__(value, "__dict__")
    if type(parts) in (dict, list):
        for key, one in enumerate(parts) if type(parts) is list else parts.copy().items():
            if type(one) in _LAZY:
                parts[key] = _kept(one, callbacks)
    return _kept(value, callbacks)


def _kept(stream: Any, callbacks: Any) -> Any:
    if type(stream) not in _LAZY or sandbox_of(callbacks):
        return stream
    code = getattr(stream, "gi_code", None) or getattr(stream, "ag_code", None)
    # One that has begun may serve other runs too.
    if code in (_read.__code__, _aread.__code__) or getattr(stream, "gi_suspended", False):
        return stream
    handlers: list[Any] = [*handlers_of(Scope, callbacks), *handlers_of(Recorder, callbacks)]
    if not handlers:
        return stream
    node = CallbackManager(handlers, parent_run_id=getattr(callbacks, "parent_run_id", None))
    reading = _Reading(node, node.on_chain_start(None, {}).run_id)
    return _aread(stream, reading) if type(stream) is AsyncGeneratorType else _read(stream, reading)


class _Reading(Scope):
    """While it makes an item, a generator is like a thread of its node. The reader's own code is not."""

    def __init__(self, node: CallbackManager, own: UUID) -> None:
        ours = CallbackManager([*node.handlers, self], parent_run_id=own)
        self._origin = ThreadOrigin(ours, (), teams_of(node), is_guarded=False)
        self._held = [one.hold_stream(own) for one in node.handlers if isinstance(one, Recorder)]
        self._is_open = True

    def has_going(self, _runnable: UUID | None) -> bool:
        return self._is_open

    def step(self) -> AbstractContextManager[None]:
        others = set(scopes_of()) - set(self._origin.callbacks.handlers)
        # A later run that reads it has a version of its own.
        if any(one.team.name == team.name for one in others for team in self._origin.teams):
            return nullcontext()
        for resume, _ in self._held:
            resume()
        return holding(thread_origin, self._origin)

    def close(self) -> None:
        self._is_open = False
        for _, end in self._held:
            end()


def _read(stream: Any, reading: _Reading) -> Generator[Any, Any, Any]:
    sent = None
    try:
        while True:
            with reading.step():
                item = next(stream) if sent is None else stream.send(sent)
            sent = yield item
    except StopIteration as end:
        return end.value
    finally:
        with closing(reading), reading.step():
            getattr(stream, "close", tuple)()


async def _aread(stream: Any, reading: _Reading) -> AsyncIterator[Any]:
    sent = None
    try:
        while True:
            with reading.step():
                item = await stream.asend(sent)
            sent = yield item
    except StopAsyncIteration:
        return
    finally:
        with closing(reading), reading.step():
            await stream.aclose()
