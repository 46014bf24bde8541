"""Reading a task from a graph's input, and text from its values."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

from langchain_core.messages import BaseMessage, convert_to_messages
from langgraph.types import Command
from pydantic import BaseModel

from mapl_flow.core.credentials import HIDDEN, names_a_key
from mapl_flow.core.records import Message, Task, digest
from mapl_flow.runtime.recording.histories import are_messages, in_openai_form
from mapl_flow.runtime.replies import to_openai
from mapl_flow.runtime.state_codec import as_json, encode

NOT_STATE = ("__", "branch:", "join:")
_IN_A_TASK = ("input", "fields", "messages", "output", "outputs")


def task_of(state: Any, key: str = "input") -> Task:
    """The state's `key`, or else the last of `messages`, or its only text, or the whole state as JSON."""
    state = as_mapping(state)
    if not isinstance(state, Mapping):
        state = {"messages": state} if isinstance(state, list) else {key: state}
    messages = _messages(state.get("messages"))
    if key in state and key != "messages":
        fields = state.get("fields")
        if not isinstance(fields, Mapping):
            fields = _others(state, key, "messages", "fields")
        return Task(as_text(state[key]), _plain(fields), messages)
    if messages:
        return Task(as_text(messages[-1].get("content")), _plain(_others(state, "messages")), messages[:-1])
    plain = _plain(state)
    texts = [name for name, value in plain.items() if isinstance(value, str) and value not in ("", HIDDEN)]
    return Task(plain[texts[0]], _others(plain, texts[0])) if len(texts) == 1 else Task(as_text(plain), plain)


def with_history(task: Task, state: Any) -> Task:
    """The task of a turn, given the state that its graph restored from a checkpoint."""
    keys = ("input", "fields", "messages")
    if isinstance(state, Mapping):
        restored = task_of({key: state[key] for key in keys if key in state})
    else:
        restored = task_of({key: getattr(state, key) for key in keys if hasattr(state, key)})
    if restored.input != task.input:
        return task
    return Task(task.input, {**restored.fields, **task.fields}, restored.messages or task.messages)


def with_state(task: Task, values: Mapping[str, Any]) -> Task:
    """The same words are another task on a thread that holds other things, such as a summary."""
    own = {k: v for k, v in values.items() if v and k not in _IN_A_TASK and not k.startswith(NOT_STATE)}
    if not own:
        return task
    # Short, as it is made before redaction, and must not confirm a guess.
    return Task(task.input, {**task.fields, "__state__": digest(as_json(own))[:4]}, task.messages)


def listed(messages: Any) -> Sequence[Any]:
    """A state's `messages` may be a single one."""
    return messages if isinstance(messages, list | tuple) else [messages] if messages else []


def last_message(messages: Any) -> Message | None:
    return next(iter(_messages(listed(messages)[-1:])), None)


def tool_text(result: Any, call_id: str | None) -> str:
    """A hand-off may carry the whole conversation. Its text is the message that answers the call."""
    if not isinstance(result, Command):
        return as_text(result)
    update = result.update.get("messages") if isinstance(result.update, Mapping) else None
    for message in reversed(_messages(update[-2:] if isinstance(update, list) else update)):
        if message.get("tool_call_id") == call_id:
            return as_text(message["content"])
    targets = result.goto if isinstance(result.goto, list | tuple) else [result.goto]
    return ", ".join(f"Go to {getattr(target, 'node', target)}" for target in targets)


def as_text(value: Any) -> str:
    if isinstance(value, BaseMessage):
        return str(value.text)
    return value if isinstance(value, str) else json.dumps(_plain(value), ensure_ascii=False, default=str)


def as_mapping(state: Any) -> Any:
    if isinstance(state, BaseModel) and not isinstance(state, BaseMessage):
        return dict(state)
    if is_dataclass(state) and not isinstance(state, type):
        return {field.name: getattr(state, field.name) for field in fields(state)}
    return state


def _others(state: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in state.items() if key not in keys}


def _messages(value: Any) -> tuple[Message, ...]:
    if not value:
        return ()
    try:
        each = listed(value)
        # The usual input. LangChain would make a message of it first.
        if len(each) == 1 and (text := _users_text(each[0])) is not None:
            return ({"role": "user", "content": text},)
        return in_openai_form(each) if are_messages(each) else tuple(to_openai(convert_to_messages(each)))
    except (ValueError, NotImplementedError):
        return ()


def _users_text(given: Any) -> str | None:
    match given:
        case str(text) | ("user", str(text)) if type(text) is str:
            return text
        case {"role": "user", "content": str(text)} if len(given) == 2 and type(text) is str:
            return text
    return None


def _plain(value: Any) -> Any:
    """A copy in JSON's types. The graph may change the original after the run has started."""
    return without_keys(as_json(encode(value)))


def without_keys(value: Any) -> Any:
    """Here, as a whole state may next become one text."""
    if isinstance(value, dict):
        return {
            k: HIDDEN if isinstance(v, str) and names_a_key(k) else without_keys(v) for k, v in value.items()
        }
    return [without_keys(item) for item in value] if isinstance(value, list) else value
