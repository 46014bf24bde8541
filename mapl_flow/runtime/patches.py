"""Putting a sandbox between any graph and its models, tools and memory.

Callbacks can only watch, and LangChain's cache sees neither streams nor tools. So a few methods of its base
classes are wrapped, once a process first makes a run that is not live. Outside such a run they do nothing.
A cap counts a replay's calls here, as only here is it known that the log does not answer them.
"""

import asyncio
import inspect
from collections.abc import AsyncIterator, Iterator
from functools import cache, partial
from typing import Any

from langchain_core.language_models import BaseChatModel, chat_models
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.retrievers import BaseRetriever
from langchain_core.tools import BaseTool
from langgraph.pregel import Pregel

from mapl_flow.core.caps import active_meter
from mapl_flow.core.errors import InputError
from mapl_flow.core.process.threads import run_on_loop
from mapl_flow.runtime.cap import CallCounter
from mapl_flow.runtime.detours import Detour
from mapl_flow.runtime.effects import effect_wrappers, permitted
from mapl_flow.runtime.job_scope import JobScope, job_of, sandbox_of
from mapl_flow.runtime.recording.memory_uses import operation, store_wrappers
from mapl_flow.runtime.run_streams import bind_streams_of
from mapl_flow.runtime.run_threads import follow_threads
from mapl_flow.runtime.sandbox.guard import Answer, ToolUse, deciding_team
from mapl_flow.runtime.sandbox.memory import reading_through
from mapl_flow.runtime.scopes import enclosing, handlers_of, teams_of
from mapl_flow.runtime.wrapping import Method, Wrappers, sync_and_async, wrap_methods


@cache
def intercept() -> None:
    # First, as what an effect's wrapper adds to a thread must run within that thread's run.
    follow_threads()
    wrappers: Wrappers = {
        **sync_and_async(BaseChatModel, "_generate_with_cache", "_agenerate_with_cache", _generate),
        **sync_and_async(BaseTool, "run", "arun", _run_tool),
        **sync_and_async(BaseRetriever, "invoke", "ainvoke", _retrieve),
        (BaseChatModel, "stream"): _stream,
        (BaseChatModel, "astream"): _astream,
        (BaseChatModel, "_iter_v2_events"): _events,
        (BaseChatModel, "_aiter_v2_events"): _aevents,
        (Pregel, "_defaults"): _graph_defaults,
        (Pregel, "_resolve_checkpointer"): _checkpointer,
        **store_wrappers(_use_store, _use_store),
        **effect_wrappers(),
    }
    wrap_methods(wrappers)
    bind_streams_of(BaseChatModel)


def _graph_defaults(original: Method, graph: Any, config: Any, **options: Any) -> Any:
    parts, sandbox = original(graph, config, **options), sandbox_of(config.get("callbacks"))
    return tuple(map(sandbox.memory.swap, parts)) if sandbox else parts


def _checkpointer(original: Method, graph: Any, config: Any) -> Any:
    """For a node or a tool that calls `get_state` or `update_state`."""
    saver, sandbox = original(graph, config), sandbox_of(config.get("callbacks"))
    return sandbox.memory.swap(saver) if sandbox else saver


def _use_store(method: str, original: Method, store: Any, /, *arguments: Any, **options: Any) -> Any:
    """A node may use the app's own variable, and not the store that the graph gives it."""
    sandbox = None if reading_through.get() else sandbox_of()
    if sandbox and sandbox.memory.past and (overlay := sandbox.memory.swap(store)) is not store:
        if not method.endswith(("put", "delete")):
            return getattr(overlay, method)(*arguments, **options)
        overlay.note_write(operation(method, *arguments, **options))
    return original(store, *arguments, **options)


def _retrieve(original: Method, /, *arguments: Any, **options: Any) -> Iterator[Method]:
    with permitted(sandbox_of()):
        yield partial(original, *arguments, **options)


def _scripted(model: BaseChatModel, run_manager: Any) -> ChatResult | Detour | None:
    job = job_of(run_manager)
    if not job or not job.sandbox:
        return None
    job.sandbox.check()
    call = job.recorder.call(run_manager.run_id) if run_manager else None
    if call:
        job.sandbox.models.setdefault(call.agent, model)
    if not call or not (answer := job.sandbox.script.model(call)):
        for counter in handlers_of(CallCounter, run_manager) if run_manager else ():
            counter.count(run_manager.run_id)
        if detour := job.sandbox.script.detour(call) if call else None:
            job.recorder.note(run_manager.run_id, {"messages": detour.call.messages})
        return detour
    job.recorder.note(run_manager.run_id, answer.notes)
    if answer.notes.get("status") == "blocked":
        job.sandbox.block(answer.notes["error"])
    return ChatResult(generations=[ChatGeneration(message=message) for message in answer.give()])


def _generate(original: Method, model: BaseChatModel, /, messages: Any, **options: Any) -> Iterator[Method]:
    manager = options.get("run_manager")
    if isinstance(scripted := _scripted(model, manager), ChatResult):
        yield lambda: scripted
        return
    # An app's cache would give every sample the same answer, and keep it for live runs.
    if (sandbox := sandbox_of(manager)) and model.cache is not False:
        model = model.model_copy(update={"cache": False})
    with permitted(sandbox):
        if scripted and scripted.model:
            yield partial(
                scripted.aask if inspect.iscoroutinefunction(original) else scripted.ask, messages, options
            )
        else:
            yield partial(original, model, scripted.told(messages) if scripted else messages, **options)


def _comes_whole(config: Any) -> bool:
    """In a replay, and in any run that is not live under a cap, as a stream need not report its tokens."""
    if not (sandbox := sandbox_of((config or {}).get("callbacks"))):
        return False
    sandbox.check()
    return sandbox.script.answers_models or bool(active_meter.get())


def _stream(original: Method, model: BaseChatModel, input: Any, config: Any = None, **options: Any) -> Any:
    def whole() -> Iterator[AIMessageChunk]:
        yield _as_chunk(model.invoke(input, config, **_unstreamed(options)))

    return whole() if _comes_whole(config) else original(model, input, config, **options)


def _astream(original: Method, model: BaseChatModel, input: Any, config: Any = None, **options: Any) -> Any:
    async def whole() -> AsyncIterator[AIMessageChunk]:
        yield _as_chunk(await model.ainvoke(input, config, **_unstreamed(options)))

    return whole() if _comes_whole(config) else original(model, input, config, **options)


def _unstreamed(options: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if not key.startswith("stream")}


def _as_chunk(message: AIMessage) -> AIMessageChunk:
    own = {key: value for key, value in vars(message).items() if key != "type"}
    return AIMessageChunk(**own, chunk_position="last")


def _as_events(result: ChatResult, stream: Any) -> Iterator[Any]:
    message = result.generations[0].message
    for event in chat_models.message_to_events(message, message_id=message.id):  # type: ignore[attr-defined]
        stream.dispatch(event)
        yield event


def _events(original: Method, model: BaseChatModel, messages: Any, **options: Any) -> Iterator[Any]:
    scripted = _scripted(model, options["run_manager"])
    if isinstance(scripted, Detour) and scripted.model:
        scripted = scripted.ask(messages, options)
    if isinstance(scripted, ChatResult):
        yield from _as_events(scripted, options["stream"])
    else:
        yield from original(model, scripted.told(messages) if scripted else messages, **options)


async def _aevents(
    original: Method, model: BaseChatModel, messages: Any, **options: Any
) -> AsyncIterator[Any]:
    scripted = _scripted(model, options["run_manager"])
    if isinstance(scripted, Detour) and scripted.model:
        scripted = await scripted.aask(messages, options)
    if isinstance(scripted, ChatResult):
        for event in _as_events(scripted, options["stream"]):
            yield event
    else:
        async for event in original(model, scripted.told(messages) if scripted else messages, **options):
            yield event


def _run_tool(
    original: Method, tool: BaseTool, tool_input: Any, *arguments: Any, **options: Any
) -> Iterator[Method]:
    """Its own effects are permitted only if the user has vouched for it."""
    callbacks, permitting = options.get("callbacks"), None
    if (job := job_of(callbacks)) and job.sandbox:
        given = tool._filter_injected_args(tool_input) if isinstance(tool_input, dict) else tool_input
        parent = getattr(callbacks, "parent_run_id", None) or getattr(enclosing(), "parent_run_id", None)
        use = ToolUse(tool, given, options.get("tool_call_id"), job.recorder.address(parent))
        teams = teams_of(callbacks)
        permitting = job.sandbox if deciding_team(tool.name, teams) else None
        if answer := job.sandbox.for_tool(use, teams):
            tool = _answered(use, answer, job)
    with permitted(permitting):
        yield partial(original, tool, tool_input, *arguments, **options)


def _answered(use: ToolUse, answer: Answer, job: JobScope) -> BaseTool:
    """A copy of the tool with another body. It checks its arguments and handles errors as the tool does."""

    def give(positional: Any, named: dict[str, Any], run_manager: Any) -> Any:
        job.recorder.note(run_manager.run_id, answer.notes)
        hidden = named.keys() - use.tool._filter_injected_args(named).keys()
        named = {key: value for key, value in named.items() if key not in hidden}
        try:
            inspect.signature(answer.give).bind(*positional, **named)
        except TypeError as error:
            raise InputError(
                f'The stand-in for "{use.tool.name}" must take its arguments: {error}.'
            ) from None
        return answer.give(*positional, **named)

    def run(*positional: Any, run_manager: Any, **named: Any) -> Any:
        result = give(positional, named, run_manager)
        return run_on_loop("stand-ins", result).result() if inspect.iscoroutine(result) else result

    async def arun(*positional: Any, run_manager: Any, **named: Any) -> Any:
        result = await asyncio.to_thread(give, positional, named, run_manager)
        return await result if inspect.iscoroutine(result) else result

    copy = use.tool.model_copy(update={"response_format": "content"})
    vars(copy).update(_run=run, _arun=arun)
    if answer.notes.get("answered_by") == "log" and answer.notes.get("status") == "ok":
        # They passed once, and may since have been redacted.
        vars(copy)["_to_args_and_kwargs"] = lambda *_: ((), {})
    return copy
