"""The callback handler that turns LangChain's events into runs and calls."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import BaseMessage
from langchain_core.outputs import ChatGeneration, LLMResult

from mapl_flow.errors import describe
from mapl_flow.recording.places import Place
from mapl_flow.recording.states import as_text, output_of, task_of, with_history
from mapl_flow.records import BASE, Call, Run, Status, new_id, now
from mapl_flow.replies import from_generation, sampling_settings, to_openai, tool_call
from mapl_flow.scopes import AGENT_KEY, TEAM_KEY, VERSION_KEY


@dataclass
class _Trace:
    """A run in progress. Runnables are known by the ids that LangChain gives them."""

    root: UUID
    run: Run
    is_team: bool
    # On a thread, the input is only the new turn. The first node is given the earlier ones too.
    needs_history: bool
    wraps_team: bool = False
    places: dict[UUID, Place] = field(default_factory=dict)
    calls: dict[UUID, Call] = field(default_factory=dict)


class Recorder(BaseCallbackHandler):
    """Each runnable that starts with no known parent is a run. `on_end` gets it, whole, when it ends."""

    run_inline = True

    def __init__(self, on_end: Callable[[Run], None]) -> None:
        self.run_ids: list[str] = []
        self._on_end = on_end
        self._lock = threading.Lock()
        self._traces: dict[UUID, _Trace] = {}

    def address_of(self, call: UUID) -> str:
        return self._traces[call].calls[call].address

    def on_chain_start(self, serialized: Any, inputs: Any, **event: Any) -> None:
        with self._lock:
            self._start(event, inputs)

    def on_retriever_start(self, serialized: Any, query: str, **event: Any) -> None:
        self.on_chain_start(serialized, query, **event)

    def on_chat_model_start(self, serialized: Any, messages: list[list[BaseMessage]], **event: Any) -> None:
        parameters = event.get("invocation_params") or {}
        self._start_call(
            event,
            messages[0],
            messages=tuple(to_openai(messages[0])),
            tools=tuple(parameters.get("tools") or ()),
            settings=sampling_settings(parameters),
            model=parameters.get("model") or (event.get("metadata") or {}).get("ls_model_name"),
        )

    def on_tool_start(self, serialized: Any, input_str: str, **event: Any) -> None:
        arguments = event.get("inputs") or input_str
        made = tool_call(event.get("tool_call_id"), serialized["name"], arguments)
        self._start_call(event, arguments, kind="tool", tool_calls=(made,))

    def on_chain_end(self, outputs: Any, *, run_id: UUID, **_: Any) -> None:
        self._end(run_id, outputs)

    def on_retriever_end(self, documents: Any, *, run_id: UUID, **_: Any) -> None:
        self._end(run_id, documents)

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **_: Any) -> None:
        generation = response.generations[0][0]
        if isinstance(generation, ChatGeneration):
            reply = from_generation(generation)
            self._end(
                run_id, reply.output, **{key: value for key, value in vars(reply).items() if value != {}}
            )

    def on_tool_end(self, output: Any, *, run_id: UUID, **_: Any) -> None:
        text = as_text(output)
        self._end(run_id, text, output=text)

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        self._end(run_id, "", "failed" if isinstance(error, Exception) else "cancelled", describe(error))

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        self.on_chain_error(error, run_id=run_id)

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        self.on_chain_error(error, run_id=run_id)

    def on_retriever_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        self.on_chain_error(error, run_id=run_id)

    def _start(self, event: Mapping[str, Any], inputs: Any) -> tuple[_Trace, Place]:
        own, parent, metadata = event["run_id"], event.get("parent_run_id"), event.get("metadata") or {}
        trace = self._traces.get(parent) if parent else None
        if trace and parent and TEAM_KEY in metadata and not (trace.is_team or trace.places[parent].node):
            # As in `team | parser` or `team.with_retry()`: the run is the team's, and not its wrapper's.
            if not trace.wraps_team:
                trace.wraps_team = True
                self.run_ids.remove(trace.run.id)
            trace = None
        if trace and parent:
            place = trace.places[parent].enter(metadata)
            if trace.needs_history and place.node not in (None, "__start__"):
                trace.needs_history = False
                trace.run = replace(trace.run, task=with_history(trace.run.task, inputs))
        else:
            thread = metadata.get("thread_id")
            run = Run(
                new_id(),
                metadata.get(TEAM_KEY) or metadata.get(AGENT_KEY) or event.get("name") or "unnamed",
                task_of(inputs),
                metadata.get(VERSION_KEY, BASE),
                thread=None if thread is None else str(thread),
            )
            trace = _Trace(own, run, is_team=TEAM_KEY in metadata, needs_history=thread is not None)
            place = Place(namespace=metadata.get("langgraph_checkpoint_ns"))
            self.run_ids.append(run.id)
        self._traces[own] = trace
        trace.places[own] = place
        return trace, place

    def _start_call(self, event: Mapping[str, Any], inputs: Any, **fields: Any) -> None:
        metadata = event.get("metadata") or {}
        with self._lock:
            trace, place = self._start(event, inputs)
            agent = metadata.get(AGENT_KEY) or metadata.get("lc_agent_name") or place.node or trace.run.team
            # A call that never reports its end was cancelled with its run.
            trace.calls[event["run_id"]] = Call(
                new_id(), agent, place.next_address(), parents=place.parents(), status="cancelled", **fields
            )

    def _end(
        self, own: UUID, result: Any, status: Status = "ok", error: str | None = None, **fields: Any
    ) -> None:
        with self._lock:
            if not (trace := self._traces.get(own)):
                return
            if call := trace.calls.get(own):
                latency = (now() - call.started_at).total_seconds()
                trace.calls[own] = replace(call, status=status, error=error, latency=latency, **fields)
                trace.places[own].ended(call.id)
            if own != trace.root:
                return
            for runnable in trace.places:
                del self._traces[runnable]
            if trace.wraps_team:
                if not trace.calls:
                    return
                self.run_ids.append(trace.run.id)
        self._on_end(_finished(trace, result, status, error))


def _finished(trace: _Trace, result: Any, status: Status, error: str | None) -> Run:
    calls = tuple(trace.calls.values())
    outputs = result.get("outputs") if isinstance(result, Mapping) else None
    if not isinstance(outputs, Mapping):
        outputs = {call.agent: call.output for call in calls if call.kind == "model" and call.status == "ok"}
    return replace(
        trace.run,
        status=status,
        error=error,
        output=output_of(result),
        outputs={str(agent): as_text(text) for agent, text in outputs.items()},
        calls=calls,
        latency=(now() - trace.run.started_at).total_seconds(),
    )
