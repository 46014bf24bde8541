"""Reading a task from a graph's input, and an answer from its output."""

import json
from collections.abc import Mapping
from typing import Any

from langchain_core.messages import BaseMessage, convert_to_messages

from mapl_flow.records import Message, Task
from mapl_flow.replies import to_openai


def task_of(state: Any) -> Task:
    """A structure's `input`, or else the last of `messages`, or else the whole state as JSON."""
    if not isinstance(state, Mapping):
        state = {"messages": state} if isinstance(state, list) else {"input": state}
    messages = _messages(state.get("messages"))
    if "input" in state:
        fields = state.get("fields")
        if not isinstance(fields, Mapping):
            fields = _others(state, "input", "messages", "fields")
        return Task(as_text(state["input"]), _plain(fields), messages)
    if messages:
        return Task(as_text(messages[-1].get("content")), _plain(_others(state, "messages")), messages[:-1])
    return Task(as_text(state))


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


def output_of(state: Any) -> str:
    if isinstance(state, Mapping):
        if "output" in state:
            return as_text(state["output"])
        if messages := _messages(state.get("messages")):
            return as_text(messages[-1].get("content"))
    return as_text(state)


def as_text(value: Any) -> str:
    if isinstance(value, BaseMessage):
        return str(value.text)
    return value if isinstance(value, str) else json.dumps(_plain(value), ensure_ascii=False)


def _others(state: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in state.items() if key not in keys}


def _messages(value: Any) -> tuple[Message, ...]:
    try:
        return tuple(to_openai(convert_to_messages(value if isinstance(value, list | tuple) else [value])))
    except (ValueError, NotImplementedError):
        return ()


def _plain(value: Any) -> Any:
    """A copy in JSON's types. The graph may change the original after the run has started."""
    if hasattr(value, "model_dump") and not isinstance(value, type):
        value = value.model_dump()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if isinstance(value, str | int | float | None) else str(value)
