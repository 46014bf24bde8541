"""Turning a logged call, or a replacement for it, back into what a graph is handed."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from langchain_core.documents import Document
from langchain_core.messages import AIMessage, BaseMessage
from langgraph.errors import GraphInterrupt
from langgraph.types import interrupt

from mapl_flow.core.call_marks import EMBEDDING, LOOKUP
from mapl_flow.core.errors import CallError, InputError
from mapl_flow.core.records import Call, digest
from mapl_flow.runtime.recording.memory_uses import write_again
from mapl_flow.runtime.replies import Reply, forced_tool, json_object, to_generation
from mapl_flow.runtime.sandbox.guard import Answer
from mapl_flow.runtime.state_codec import Decoder
from mapl_flow.runtime.vectors import unpacked

# A call that is answered from the log is the logged call in all but its place and time.
_OWN = ("id", "agent", "address", "kind", "parents", "messages", "tools", "started_at", "latency", "status")


def _notes(logged: Call) -> dict[str, Any]:
    notes = {key: value for key, value in vars(logged).items() if key not in _OWN}
    return (
        notes | {"answered_by": "log"} | ({} if logged.status == "abandoned" else {"status": logged.status})
    )


def logged_answer(logged: Call, decode: Decoder) -> Answer:
    """For a model, the messages. A call that failed fails again, in the same way."""

    def give() -> list[BaseMessage]:
        raw = logged.raw or {}
        if "error" in raw:
            raise decode(raw["error"])
        if logged.status == "cancelled" and not raw:
            raise TimeoutError
        if logged.status == "failed":
            raise CallError(logged.error)
        if "result" in raw:
            first, *others = raw["result"]
            return decode([{"content": logged.output, **first}, *others])  # type: ignore[no-any-return]
        reply = Reply(logged.output, logged.finish_reason, tool_calls=logged.tool_calls)
        return [to_generation(reply, logged.model or "").message]

    return Answer(give, _notes(logged))


def replaced_answer(text: str | AIMessage, call: Call) -> Answer:
    """Where structured output was asked for, a JSON object is given in the form that it is read in."""
    message = text.model_copy(deep=True) if isinstance(text, AIMessage) else AIMessage(text)
    if isinstance(text, str) and (value := json_object(text)) is not None:
        if name := forced_tool(call.tools, call.settings.get("tool_choice")):
            made = {"name": name, "args": value, "id": f"call_{digest([call.address, text])[:12]}"}
            message = AIMessage("", tool_calls=[made])
        else:
            message.additional_kwargs["parsed"] = value
    message.response_metadata.setdefault("finish_reason", "tool_calls" if message.tool_calls else "stop")
    return Answer(lambda: [message], {"answered_by": "replacement"})


def logged_result(logged: Call, call_id: str | None, waits: int, decode: Decoder) -> Answer | None:
    """A tool's result, if it can be restored. The tool had been interrupted `waits` times before it."""
    raw = logged.raw or {"result": logged.output}
    old_id, missing = logged.tool_calls[0]["id"], len(decode.missing)
    kind, value = next(part for part in raw.items() if part[0] not in ("vectors", "writes"))
    value = decode(_with_id(value, old_id, call_id))
    if kind == "hand-off" or (kind == "result" and len(decode.missing) > missing):
        return None

    def give(*_: Any, **__: Any) -> Any:
        while kind == "interrupt":
            interrupt(value)
        # The answers that the tool took must not be left for a later interrupt.
        with suppress(GraphInterrupt):
            for _wait in range(waits):
                interrupt(None)
        write_again(raw.get("writes", ()), decode)
        if kind == "error":
            raise value
        return value

    return Answer(
        give, {key: item for key, item in _notes(logged).items() if key not in ("tool_calls", "_raw")}
    )


def logged_lookup(logged: Call, decode: Decoder) -> Answer | None:
    """None if its result was not kept."""
    if not logged.raw or not (answer := logged_result(logged, None, 0, decode)):
        return None
    vectors = logged.raw.get("vectors", ())
    return Answer(lambda: unpacked(answer.give(), vectors), answer.notes)


def replaced_lookup(text: str, logged: Call) -> Answer:
    """The text is the one document that is found. With none, nothing is."""

    def give() -> list[Any]:
        if logged.settings[LOOKUP] == EMBEDDING:
            raise InputError(f"{logged.address} is an embedding, which no text can replace.")
        has_scores = "score" in str(logged.tool).rpartition(".")[2] and "." in str(logged.tool)
        return [(Document(text), 1.0) if has_scores else Document(text)] * bool(text)

    return Answer(give, {"answered_by": "replacement"})


def steers(logged: Call) -> bool:
    """Whether the tool handed off."""
    raw = logged.raw or {}
    return "hand-off" in raw or any(map(_has_target, _parts(raw.get("result"))))


def carries_conversation(logged: Call) -> bool:
    """Whether the result holds other messages than the tool's own, which belong to the logged run's state."""
    messages = (part for part in _parts((logged.raw or {}).get("result")) if part.get("$") == "message")
    return any(part.get("id") and part["type"] != "tool" for part in messages)


def _has_target(part: Mapping[str, Any]) -> bool:
    if part.get("class") != "langgraph.types:Command":
        return False
    goto = part["fields"]["goto"]
    return bool(goto.get("of", True) if isinstance(goto, Mapping) else goto)


def _parts(value: Any) -> Iterator[Mapping[str, Any]]:
    if isinstance(value, Mapping):
        yield value
        if value.get("$") != "message":
            yield from _parts(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from _parts(item)


def _with_id(value: Any, old: str | None, new: str | None) -> Any:
    if isinstance(value, list):
        return [_with_id(item, old, new) for item in value]
    if not isinstance(value, Mapping):
        return value
    return {k: new if (k, v) == ("tool_call_id", old) else _with_id(v, old, new) for k, v in value.items()}
