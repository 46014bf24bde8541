"""A generator does its work only when it is read. It still belongs to the run that made it.

A runnable's stream is seen as it is made. One of the app's own is seen as it enters the state or a queue.
"""

import asyncio
import inspect
import logging
import re
from collections.abc import AsyncIterator, Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from functools import partial
from itertools import chain, takewhile
from pkgutil import resolve_name
from types import AsyncGeneratorType, GeneratorType, ModuleType
from typing import Any
from uuid import UUID

from langchain_core.callbacks import CallbackManager
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config

from mapl_flow.core.variables import holding
from mapl_flow.runtime.job_scope import job_of
from mapl_flow.runtime.recording.recorder import Recorder, StreamHold
from mapl_flow.runtime.run_threads import Membership, before_queueing
from mapl_flow.runtime.scopes import (
    Scope,
    ThreadOrigin,
    enclosing,
    handlers_of,
    scopes_of,
    teams_of,
    thread_origin,
)
from mapl_flow.runtime.wrapping import Method, sync_and_async, wrap_methods

logger = logging.getLogger(__name__)

_SEND = "__pregel_send"
_READING = "_mapl_flow_reading"
_LAZY = frozenset((GeneratorType, AsyncGeneratorType, map, filter, chain))
_STREAMING = (
    *("stream", "astream", "transform", "atransform", "stream_events", "astream_events", "astream_log"),
    *("batch_as_completed", "abatch_as_completed"),
)
_OF_A_LIBRARY = re.compile(r"(lang(chain|graph)\w*|mapl_flow)\.")
# These read a stream themselves, or give it on as that of a method which the app has called.
_INNER_CALLERS = ("langchain_core.", "langgraph.", "mapl_flow.")


def follow_streams() -> None:
    kinds: list[Any] = [Runnable]
    # The list grows meanwhile.
    for kind in kinds:
        kinds += [one for one in kind.__subclasses__() if one not in kinds]
        bind_streams_of(kind)
    Runnable.__init_subclass__ = classmethod(_on_subclass)  # type: ignore[method-assign,assignment]
    before_queueing.append(_with_streams)
    try:
        writer = resolve_name("langgraph.pregel._write:ChannelWrite")
        writer.do_write = staticmethod(partial(_write, writer.do_write))
        # A graph's stream writer puts into one of these.
        queue = resolve_name("langgraph._internal._queue:SyncQueue")
        wrap_methods({(queue, "put"): _put, (asyncio.Queue, "_put"): _put})
    except (ImportError, AttributeError):
        logger.warning("With this version of LangGraph, a node's own generator is no part of its run.")


def bind_streams_of(kind: type) -> None:
    """Call it again after putting a generator around one of those methods, as that would start too late."""
    if _OF_A_LIBRARY.match(kind.__module__):
        wrap_methods({(kind, name): _made for name in _STREAMING if callable(vars(kind).get(name))})


def _on_subclass(kind: Any, /, **options: Any) -> None:
    super(Runnable, kind).__init_subclass__(**options)
    bind_streams_of(kind)


def _made(original: Method, /, *arguments: Any, **options: Any) -> Any:
    stream, frame = original(*arguments, **options), inspect.currentframe()
    while frame and frame.f_globals.get("__name__") in (__name__, wrap_methods.__module__):
        frame = frame.f_back
    is_inner = frame and str(frame.f_globals.get("__name__")).startswith(_INNER_CALLERS)
    if is_inner:
        return stream
    if options.get("version") == "v3" and (reading := _reading_in(enclosing())):
        return _aevents(stream, reading) if inspect.isawaitable(stream) else _events(stream, reading)
    return _kept(stream, enclosing())


def _events(stream: Any, reading: "_Reading") -> Any:
    """A model's stream of events is no generator. It is pumped by whoever reads one of its parts."""
    if not (hasattr(stream, "set_start") and (pump := getattr(stream, "_request_more", None))):
        return stream
    steps = _read(takewhile(lambda more: more and not stream.done, iter(pump, None)), reading)
    stream.set_start(None)
    stream.set_request_more(partial(next, steps, False))
    return stream


async def _aevents(pending: Any, reading: "_Reading") -> Any:
    """An async one is filled by a task, which its first reader starts."""
    stream = await pending
    if not (hasattr(stream, "_producer_task") and (start := getattr(stream, "_ensure_started", None))):
        return stream
    unbegun = [reading]

    async def begin() -> None:
        if not unbegun:
            await start()
            return
        unbegun.pop().begin()
        with reading.step():
            await start()
        stream._producer_task.add_done_callback(lambda _: reading.close())  # noqa: SLF001

    stream.set_start(begin)
    return stream


def _write(original: Method, config: RunnableConfig, *arguments: Any, **options: Any) -> None:
    """The writes are seen as they are sent, whether the node has returned a state, a `Command` or a value."""
    given = config["configurable"]

    def send(writes: Any) -> None:
        given[_SEND]([(channel, _with_streams(value, config.get("callbacks"))) for channel, value in writes])

    original({**config, "configurable": {**given, _SEND: send}}, *arguments, **options)


def _put(original: Method, queue: Any, item: Any, /, *arguments: Any, **options: Any) -> Any:
    return original(queue, _with_streams(item), *arguments, **options)


def _with_streams(value: Any, callbacks: Any = None) -> Any:
    """A stream may come with something else, such as its sources."""
    if not (callbacks := callbacks or enclosing()):
        return value
    if type(value) is tuple:
        own = tuple(
            one if type(one) in (tuple, str, int, float) else _with_streams(one, callbacks) for one in value
        )
        return own if any(type(one) in _LAZY for one in value) else value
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
    if type(stream) not in _LAZY:
        return stream
    code = getattr(stream, "gi_code", None) or getattr(stream, "ag_code", None)
    # One that has begun may serve other runs too.
    if code in (_read.__code__, _aread.__code__) or getattr(stream, "gi_suspended", False):
        return stream
    if not (reading := _reading_in(callbacks)):
        return stream
    return _aread(stream, reading) if type(stream) is AsyncGeneratorType else _read(stream, reading)


def _reading_in(callbacks: Any) -> "_Reading | None":
    handlers = [*handlers_of(Scope, callbacks), *handlers_of(Recorder, callbacks)] if callbacks else []
    return _Reading(callbacks, handlers) if handlers else None


def watch_stream_managers(module: ModuleType) -> None:
    """What an SDK's `stream` gives sends its request only when it is entered."""
    for kind in (one for name, one in vars(module).items() if name.endswith("StreamManager")):
        wrappers = sync_and_async(kind, "__enter__", "__aenter__", _enter)
        wrappers |= sync_and_async(kind, "__exit__", "__aexit__", _exit) | {(kind, "__init__"): _make_manager}
        wrap_methods({place: one for place, one in wrappers.items() if hasattr(*place)})


def _make_manager(original: Method, manager: Any, /, *arguments: Any, **options: Any) -> None:
    original(manager, *arguments, **options)
    vars(manager)[_READING] = _reading_in(enclosing())


def _enter(original: Method, manager: Any, /) -> Iterator[Method]:
    if reading := vars(manager).get(_READING):
        reading.begin()
    with ExitStack() as within:
        if reading:
            within.push(lambda kind, *_: kind and reading.close())
            within.enter_context(reading.step())
        yield partial(original, manager)


def _exit(original: Method, manager: Any, /, *arguments: Any, **options: Any) -> Iterator[Method]:
    reading = vars(manager).get(_READING)
    with closing(reading) if reading else nullcontext():
        yield partial(original, manager, *arguments, **options)


class _Reading(Scope):
    """While it makes an item, a generator is like a thread of its node. The reader's own code is not."""

    def __init__(self, made_in: Any, handlers: list[Any]) -> None:
        self._made_in, self._handlers, self._teams = made_in, handlers, teams_of(made_in)
        self._parent: UUID | None = getattr(made_in, "parent_run_id", None)
        self._job = job = job_of(made_in)
        self._guarded = Membership.here() if job and job.sandbox else None
        self._holds = [one.hold_stream(self._parent) for one in handlers if isinstance(one, Recorder)]
        self._held: list[StreamHold] = []
        self._origin: ThreadOrigin | None = None
        self._is_open = True

    def has_going(self, _runnable: UUID | None) -> bool:
        return self._is_open

    def begin(self) -> None:
        """Most are read within a run, which then gives them all that they need."""
        if self._guarded or (reader := enclosing()) is self._made_in:
            return
        is_in_runnable = (var_child_runnable_config.get() or {}).get("callbacks")
        if reader and is_in_runnable and set(self._handlers) <= set(reader.handlers):
            return
        # A later run that reads it has a version of its own.
        others = {one.team.name for one in scopes_of() if one not in self._handlers}
        if any(team.name in others for team in self._teams):
            return
        scopes: list[Any] = [one for one in self._handlers if isinstance(one, Scope)]
        own = CallbackManager(scopes, parent_run_id=self._parent).on_chain_start(None, {}).run_id
        self._held = [hold(own) for hold in self._holds]
        ours = CallbackManager([*self._handlers, self], parent_run_id=own)
        self._origin = ThreadOrigin(ours, (), self._teams, is_guarded=False)

    def step(self) -> AbstractContextManager[Any]:
        if self._guarded and job_of() is not self._job:
            within = ExitStack()
            within.callback(self._guarded.enter())
            return within
        for resume, _ in self._held:
            resume()
        return holding(thread_origin, self._origin) if self._origin else nullcontext()

    def close(self) -> None:
        self._is_open = False
        for _, end in self._held:
            end()


def _read(stream: Any, reading: _Reading) -> Generator[Any, Any, Any]:
    sent = None
    reading.begin()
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
    reading.begin()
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
