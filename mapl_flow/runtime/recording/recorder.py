"""The callback handler that turns LangChain's events into runs and calls."""

import logging
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from copy import deepcopy
from functools import cache, partial
from pkgutil import resolve_name
from time import sleep
from typing import Any
from uuid import UUID, uuid4

from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager
from langchain_core.messages import BaseMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, LLMResult
from langgraph.errors import GraphInterrupt, ParentCommand
from langgraph.types import Command

from mapl_flow.core.call_marks import LOOKUP
from mapl_flow.core.errors import BlockedError, describe
from mapl_flow.core.records import BASE, Call, Run, Status, changed, new_id, plain_id
from mapl_flow.core.redaction import without_keys_of
from mapl_flow.runtime.background import LONGEST_RUN_SECONDS
from mapl_flow.runtime.recording.histories import in_openai_form
from mapl_flow.runtime.recording.memory_uses import telling
from mapl_flow.runtime.recording.states import task_of, tool_text
from mapl_flow.runtime.recording.trace import Trace
from mapl_flow.runtime.replies import from_generation, logged_settings, tool_call
from mapl_flow.runtime.scopes import (
    AGENT_KEY,
    MODEL_KEY,
    REVISED_KEY,
    TEAM_KEY,
    VERSION_KEY,
    RunningTeam,
    Scope,
    TeamScope,
    enclosing,
    handlers_of,
    thread_origin,
)
from mapl_flow.runtime.state_codec import encode, encode_error
from mapl_flow.runtime.wrapping import Method, wrap_methods

logger = logging.getLogger(__name__)

_LOCK_SECONDS = 0.0005
_LANGCHAIN_TAGS = ("seq:step:", "graph:step:", "map:key:", "retry:attempt:", "langsmith:")
_MOST_CUT_SHORT = 20_000

# What to call before each item of a generator, and what at its end.
StreamHold = tuple[Callable[[], None], Callable[[], None]]

# Tells a retriever that a model or a tool is called within it.
before_call: ContextVar[Callable[[], None] | None] = ContextVar("mapl_flow_before_call", default=None)


class Recorder(BaseCallbackHandler):
    """Each runnable that starts with no known parent is a run. `on_end` gets it, whole, when it ends.

    `unfinished` is given a team and a thread whose graph is being resumed, and returns the run to carry on.

    A team or a thread's graph within a run may turn out to outlast it. With `keeps_background`, each gets a
    spare trace, which is a run of its own if the outer one ends first, and is otherwise dropped.
    """

    run_inline = True
    keeps_background = False
    # Whether it records what a thread does after its run, though no `record` block is open.
    is_always_open = False
    # Whether `on_end` is given a run once more, with the answer to a call that it did not wait for.
    # A run's forms may come in any order. A later one has the greater latency.
    stores_again = False

    def __init__(
        self,
        on_end: Callable[[Run], None],
        unfinished: Callable[[str, str], Run | None],
        team: str | None = None,
    ) -> None:
        observe_graphs()
        self._on_end, self._unfinished, self._team = on_end, unfinished, team
        # A runnable's trace and then any spare ones, which share its lock. Empty if it is not recorded.
        self._traces: dict[UUID, tuple[Trace, ...]] = {}
        # The latest runnables of runs that were cut short. What they still start is no new run.
        self._cut_short: OrderedDict[UUID, None] = OrderedDict()
        # For each model call that has outlasted its run, when that ended.
        self._late: dict[UUID, float] = {}
        # By runnable, what ends each stream that its code has opened through a provider's client.
        self._streams: dict[UUID, list[Callable[[], None]]] = {}

    def admit(self, run: Run) -> Run | None:
        """A run is starting. Return it, or None to leave it unrecorded."""
        return run

    def withdraw(self, run: Run) -> None:
        """What was admitted as a run turned out to be a wrapper around one."""

    def has_going(self, runnable: UUID | None) -> bool:
        return runnable in self._traces

    def teams_within(self, runnable: UUID | None) -> dict[str, RunningTeam] | None:
        """By name, the teams whose agents have answered in this run without them."""
        trace = self._trace(runnable)
        return trace.teams if trace else None

    def call(self, own: UUID) -> Call | None:
        trace = self._trace(own)
        return trace.call(own) if trace else None

    def address(self, runnable: UUID | None) -> str:
        trace = self._trace(runnable)
        return trace.places[runnable].address if trace and runnable else ""

    def note(self, own: UUID, fields: Mapping[str, Any]) -> None:
        """Give a call in progress fields that its end does not overwrite."""
        if trace := self._trace(own):
            trace.notes[own] = fields

    def calls_around(self, runnable: UUID | None) -> Sequence[Call]:
        """All of its run's calls so far."""
        trace = self._trace(runnable)
        return list(trace.calls.values()) if trace else ()

    def tag(self, runnable: UUID, tag: str) -> None:
        with self._locked(runnable) as traces:
            for trace in traces:
                trace.run = changed(trace.run, tags=tuple(dict.fromkeys([*trace.run.tags, tag])))

    def note_memory(self, runnable: UUID | None, use: Mapping[str, Any]) -> None:
        with self._locked(runnable) as traces:
            for trace in traces:
                trace.note_memory(runnable, use)

    def is_busy(self, runnable: UUID) -> bool:
        """The garbage collector may close a dropped stream in a thread that is changing its run."""
        trace = self._trace(runnable)
        return bool(trace and trace.lock._is_owned())  # type: ignore[attr-defined]  # noqa: SLF001

    def root_of(self, runnable: UUID | None) -> UUID | None:
        traces = self._traces.get(runnable) if runnable else None
        return traces[-1].root if traces else None

    def before_end(self, runnable: UUID | None, end_stream: Callable[[], None]) -> None:
        with self._locked(runnable) as traces:
            if traces and runnable:
                self._streams.setdefault(runnable, []).append(end_stream)

    def amender(self, own: UUID) -> Callable[[Mapping[str, Any]], None]:
        """What gives a stream's call other fields after its end. Only the stream then holds its run."""
        traces = self._traces.get(own, ())

        def amend(fields: Mapping[str, Any]) -> None:
            for trace in traces:
                with trace.lock:
                    run = trace.with_whole_stream(own, fields)
                if run:
                    self._on_end(run)

        return amend

    def hold_stream(self, maker: UUID | None) -> Callable[[UUID], StreamHold]:
        """For a generator that may outlast its run. What this gives is called as its reading begins."""
        return partial(self._begin_stream, maker, self._traces.get(maker, ()) if maker else ())

    def _begin_stream(self, maker: Any, made_in: tuple[Trace, ...], own: UUID) -> StreamHold:
        traces = self._traces[own] = self._traces.get(maker, made_in)
        with self._locked(own):
            for trace in traces:
                trace.enter(own, maker, {}, None)
            # A call that is still going counts as cancelled.
            earlier = {one.id for one in self.calls_around(own) if one.status != "cancelled"}

        def resume() -> None:
            self._traces.setdefault(own, traces)

        def end() -> None:
            if traces and not self.is_busy(own):
                self.end(own, "")
                with traces[0].lock:
                    run = traces[0].with_generator(own, earlier)
                if run:
                    self._on_end(run)
            self._traces.pop(own, None)

        return resume, end

    def end_in_progress(self) -> None:
        """Hand over the runs that have not ended, as they stand."""
        for trace in dict.fromkeys(traces[0] for traces in self._traces.copy().values() if traces):
            with trace.lock:
                if trace.root not in self._traces or trace.wraps_team:
                    continue
                run = trace.finished("", "cancelled", "It had not ended when recording stopped.")
            self._on_end(run)

    def leave_to_parent(self) -> None:
        """In a forked process. At its exit, it would store its parent's runs as cancelled."""
        self._traces = dict.fromkeys(self._traces, ())

    def start_choice(self, agent: str | None, settings: Mapping[str, Any]) -> UUID | None:
        return self.start_call(enclosing(), kind="choice", agent=agent, settings=settings)

    def start_call(self, around: BaseCallbackManager | None, **fields: Any) -> UUID | None:
        """A call that LangChain does not see, of the node that makes it. Outside any run, there is none."""
        if not around or not self._trace(around.parent_run_id):
            return None
        own = uuid4()
        event = {"run_id": own, "parent_run_id": around.parent_run_id, "metadata": around.metadata}
        if self._start(event, None):
            self._add_call(event, **fields)
        return own

    def on_chain_start(self, serialized: Any, inputs: Any, **event: Any) -> None:
        self._start(event, inputs)

    def on_graph_start(self, loop: Any, *, run_id: UUID) -> None:
        """LangGraph's loop has loaded its checkpoint, and has not applied its input."""
        with self._locked(run_id) as traces:
            if traces and self.keeps_background and (spare := self._spare(traces[0], run_id, loop)):
                traces = self._traces[run_id] = (*traces, spare)
            for trace in traces:
                trace.enter_graph(run_id, loop)

    def on_chat_model_start(self, serialized: Any, messages: list[list[BaseMessage]], **event: Any) -> None:
        if not self._start(event, messages[0]):
            return
        parameters, metadata = event.get("invocation_params") or {}, event.get("metadata") or {}
        self._add_call(
            event,
            messages=in_openai_form(messages[0]),
            tools=tuple(tool for tool in parameters.get("tools") or () if isinstance(tool, Mapping)),
            settings=logged_settings(parameters),
            model=metadata.get(MODEL_KEY) or parameters.get("model") or metadata.get("ls_model_name"),
            version=metadata.get(REVISED_KEY),
        )

    def on_tool_start(self, serialized: Any, input_str: str, **event: Any) -> None:
        arguments = input_str if event.get("inputs") is None else event["inputs"]
        if self._start(event, arguments):
            made = tool_call(event.get("tool_call_id"), serialized["name"], arguments)
            self._add_call(event, kind="tool", tool_calls=(made,))

    def on_llm_new_token(self, token: Any, *, run_id: UUID, chunk: Any = None, **_: Any) -> None:
        with self._locked(run_id) as traces:
            for trace in traces:
                trace.pieces[run_id].append(token if isinstance(token, str) else getattr(chunk, "text", ""))

    def on_chain_end(self, outputs: Any, *, run_id: UUID, **_: Any) -> None:
        self.end(run_id, outputs)

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **_: Any) -> None:
        fields = _answer(response) if (call := self.call(run_id)) else {}
        # A local model tells only of its weights.
        if call and call.version and fields.get("version") == BASE:
            del fields["version"]
        self.end(run_id, fields.get("output", ""), **fields)

    def on_tool_end(self, output: Any, *, run_id: UUID, **_: Any) -> None:
        if not (call := self.call(run_id)):
            self.end(run_id, "")
            return
        text = tool_text(output, call.tool_calls[0]["id"])
        fields: dict[str, Any] = {"output": text, "_raw": {"result": encode(output)}}
        if isinstance(output, ToolMessage) and output.status == "error":
            fields |= {"status": "failed", "error": text}
        self.end(run_id, text, **fields)

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        if isinstance(error, ParentCommand):
            self.end(run_id, "", _raw={"hand-off": None})
        elif isinstance(error, GraphInterrupt):
            asked = error.args[0] if error.args else ()
            raw = {"interrupt": encode(asked[0].value if asked else None)}
            self.end(run_id, "", ending="interrupted", interrupts=asked, status="abandoned", _raw=raw)
        else:
            self.fail(run_id, error)

    def on_llm_error(self, error: BaseException, *, run_id: UUID, response: Any = None, **_: Any) -> None:
        # A reader that stopped early was handed part of an answer, and no error.
        stopped = isinstance(error, GeneratorExit) and response and self.call(run_id)
        self.fail(run_id, error, **(_answer(response) if stopped else {}))

    # Its call is recorded by runtime/clients. What happens within it keeps its node's address.
    on_retriever_start = on_chain_start  # type: ignore[assignment]
    on_retriever_end = on_chain_end  # type: ignore[assignment]
    on_retriever_error = on_tool_error = on_chain_error

    def fail(self, own: UUID, error: BaseException, **fields: Any) -> None:
        if isinstance(error, GeneratorExit) and self.is_busy(own):
            return
        status: Status = "cancelled"
        text = type(error).__name__
        if isinstance(error, Exception):
            status, text = "blocked", without_keys_of(error, describe(error))
            if not isinstance(error, BlockedError):
                status, fields["_raw"] = "failed", {"error": encode_error(error), **fields.get("_raw", {})}
        self.end(own, "", ending=status, status=status, error=text, **fields)

    def _trace(self, runnable: UUID | None) -> Trace | None:
        traces = self._traces.get(runnable) if runnable else None
        return traces[0] if traces else None

    @contextmanager
    def _locked(self, runnable: UUID | None) -> Iterator[tuple[Trace, ...]]:
        """Its traces are looked up again under the lock, as the first may have ended meanwhile."""
        if not (runnable and (trace := self._trace(runnable))):
            yield ()
            return
        # A thread that blocks gets the lock before the GIL, so all of a fan-out would queue at each turn.
        while not trace.lock.acquire(blocking=False):
            sleep(_LOCK_SECONDS)
        try:
            yield self._traces.get(runnable, ())
        finally:
            trace.lock.release()

    def _start(self, event: Mapping[str, Any], inputs: Any) -> bool:
        """Returns whether the runnable is recorded."""
        own = event["run_id"]
        parent: Any = event.get("parent_run_id")
        if parent not in self._traces and parent not in self._cut_short:
            # A call in a thread, or one with callbacks of its own, still belongs to the node that makes it.
            parent = getattr(enclosing(), "parent_run_id", None)
        with self._locked(parent) as traces:
            if not (traces and traces[0].only_wraps(parent, event)):
                for trace in traces:
                    trace.enter(own, parent, event, inputs)
                if parent in self._traces or parent in self._cut_short:
                    self._traces[own] = traces
                    return bool(traces)
            elif not traces[0].wraps_team:
                traces[0].wraps_team = True
                self.withdraw(traces[0].run)
        run = self.admit(self._run_for(event, inputs, wrapper=traces[0].run if traces else None))
        self._traces[own] = (Trace(event, run),) if run else ()
        return bool(run)

    def _spare(self, outer: Trace, own: UUID, loop: Any) -> Trace | None:
        scopes = set(handlers_of(TeamScope, loop.manager)) - outer.scopes
        outer.scopes |= scopes
        if own == outer.root or outer.root not in self._traces or not (scopes or _is_in_own_thread()):
            return None
        event = {**loop.config, "run_id": own, "name": outer.names[own]}
        spare = Trace(event, self._run_for(event, loop.input, may_resume=False))
        spare.lock, spare.scopes = outer.lock, outer.scopes
        return spare

    def _run_for(
        self, event: Mapping[str, Any], inputs: Any, *, may_resume: bool = True, wrapper: Run | None = None
    ) -> Run:
        metadata = event.get("metadata") or {}
        team = (
            metadata.get(TEAM_KEY) or self._team or metadata.get(AGENT_KEY) or event.get("name") or "unnamed"
        )
        thread = None if metadata.get("thread_id") is None else str(metadata["thread_id"])
        tags = [str(tag) for tag in event.get("tags") or () if not str(tag).startswith(_LANGCHAIN_TAGS)]
        run = None
        if may_resume and thread is not None and (inputs is None or isinstance(inputs, Command)):
            run = self._unfinished(team, thread)
        if not (run and run.start and "pause" in run.start):
            run = Run(new_id(), team, task_of(inputs), metadata.get(VERSION_KEY, BASE), thread=thread)
        # No app holds the id of a job's run.
        ids = [*(wrapper.app_run_ids if wrapper else ()), plain_id(event["run_id"])] * self.keeps_background
        return changed(
            run,
            tags=tuple(dict.fromkeys([*run.tags, *tags])),
            app_run_ids=tuple(dict.fromkeys([*run.app_run_ids, *(str(one)[:32] for one in ids)])),
        )

    def _add_call(self, event: Mapping[str, Any], **fields: Any) -> None:
        if (tell := before_call.get()) and LOOKUP not in fields.get("settings", ()):
            tell()
        with self._locked(event["run_id"]) as traces:
            for trace in traces:
                trace.start_call(event["run_id"], event.get("metadata") or {}, **fields)

    def end(self, own: UUID, result: Any, ending: Status = "ok", **fields: Any) -> None:
        for end_stream in self._streams.pop(own, ()):
            end_stream()
        # With no lock held, as the app's `redact` may wait for a thread that has a call to report.
        if run := self._end(own, result, ending, fields):
            self._on_end(run)

    def _end(self, own: UUID, result: Any, ending: Status, fields: Mapping[str, Any]) -> Run | None:
        with self._locked(own) as traces:
            if not traces:
                self._traces.pop(own, None)
            for trace in traces:
                trace.end(own, finished=ending == "ok", **{"status": "ok", **fields})
            if traces and trace.root not in self._traces:
                del self._traces[own]
                self._late.pop(own, None)
                return trace.with_late_call(own)
            if not traces or own != trace.root:
                return None
            self._let_go(trace, ending)
            if trace is not traces[0] or (trace.wraps_team and not (trace.calls and self.admit(trace.run))):
                return None
            if trace.only_updates_state:
                self.withdraw(trace.run)
                return None
            run = trace.finished(result, ending, fields.get("error") if ending != "ok" else None)
            if run.status == "ok" and self.stores_again:
                trace.ended_as = run
            return run

    def _let_go(self, ended: Trace, ending: Status) -> None:
        """A spare trace that is still going within a run becomes a run, unless it is cancelled with that."""
        dropped: set[UUID] = set()
        for own in ended.places:
            traces = self._traces.get(own, ())
            left = tuple(trace for trace in traces if trace is not ended)
            if left and traces[0] is ended and own == left[0].root:
                if ending != "cancelled" and (run := self.admit(left[0].run)):
                    left[0].run = run
                    ended.disown(left[0].places)
                else:
                    dropped.update(left[0].places)
            if left and own not in dropped:
                self._traces[own] = left
                continue
            if ending == "ok" and self.stores_again and own in ended.asking and own not in dropped:
                self._late[own] = time.monotonic()
                continue
            if ending != "ok" or own in dropped:
                self._cut_short[own] = None
            self._traces.pop(own, None)
            self._streams.pop(own, None)
        while len(self._cut_short) > _MOST_CUT_SHORT:
            self._cut_short.popitem(last=False)
        for own, since in self._late.copy().items():
            if time.monotonic() - since < LONGEST_RUN_SECONDS:
                break
            self._late.pop(own, None)
            self._traces.pop(own, None)


def _is_in_own_thread() -> bool:
    """In one that a node or a tool has started, and not within a runnable there."""
    origin = thread_origin.get()
    return bool(origin and enclosing() is origin.callbacks)


@cache
def observe_graphs() -> None:
    """LangGraph has no event for a graph's start, so one private method is wrapped."""
    wrap_methods(telling(_memory_listeners))
    try:
        wrap_methods({(resolve_name("langgraph.pregel._loop:PregelLoop"), "_first"): _first})
    except (ImportError, AttributeError):
        logger.warning("With this version of LangGraph, runs are recorded without their starting state.")


def _memory_listeners() -> list[Callable[[dict[str, Any]], None]]:
    runnable = getattr(enclosing(), "parent_run_id", None)
    return [partial(one.note_memory, runnable) for one in handlers_of(Recorder) if one.has_going(runnable)]


def _first(original: Method, loop: Any, *arguments: Any, **options: Any) -> Any:
    """A fault here breaks no app."""
    for handler in getattr(getattr(loop, "manager", None), "handlers", ()):
        if isinstance(handler, Recorder | Scope) and hasattr(handler, "on_graph_start"):
            try:
                handler.on_graph_start(loop, run_id=loop.manager.run_id)
            except Exception:
                logger.warning("A run's starting state could not be recorded.", exc_info=True)
    return original(loop, *arguments, **options)


def _answer(response: LLMResult) -> dict[str, Any]:
    generations = [one for one in (response.generations or [[]])[0] if isinstance(one, ChatGeneration)]
    if not generations:
        return {}
    reply = from_generation(generations[0])
    messages = [encode(generation.message) for generation in generations]
    for message in messages:
        # A node may go on to edit these in place.
        message |= {key: deepcopy(message[key]) for key in ("content", "tool_calls") if message.get(key)}
    # The text is the call's output, and is stored once.
    if messages[0].get("content") == reply.output:
        del messages[0]["content"]
    return {key: value for key, value in vars(reply).items() if value not in ({}, None)} | {
        "_raw": {"result": messages}
    }
