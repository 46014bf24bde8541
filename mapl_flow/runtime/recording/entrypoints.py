"""The argument of an `@entrypoint`, which may be any value: as a task, and from one."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from typing import Any, get_args, get_origin, get_type_hints

from langchain_core.messages import BaseMessage, convert_to_messages
from pydantic import BaseModel, PydanticUserError, TypeAdapter, ValidationError

from mapl_flow.core.errors import InputError, explain_invalid
from mapl_flow.core.records import Task
from mapl_flow.runtime.recording.states import as_text, task_of, without_keys
from mapl_flow.runtime.state_codec import Decoder, encode

# The fields in which a logged task keeps what its text cannot. The second is also LangGraph's channel.
ARGUMENT, PREVIOUS = "__argument__", "__previous__"
_TEAM_KEYS = {"input", "fields", "messages"}


def is_entrypoint(graph: Any) -> bool:
    """Each function here takes a compiled graph, or its running loop."""
    return PREVIOUS in graph.channels and len(graph.nodes) == 1


def logged_task(loop: Any, task: Task) -> Task:
    """`task`, with whatever else it takes to call the entrypoint in the same way again."""
    given = loop.input
    if isinstance(given, list) and not all(map(_is_message, given)):
        task = task_of(as_text(given))
    fields = dict(task.fields)
    is_teams = isinstance(given, dict) and isinstance(given.get("input"), str) and given.keys() <= _TEAM_KEYS
    if not is_teams and not (isinstance(given, str) and _annotation(loop) is str):
        fields[ARGUMENT] = without_keys(encode(given))
    if loop.channels[PREVIOUS].is_available():
        fields[PREVIOUS] = without_keys(encode(loop.channels[PREVIOUS].get()))
    return Task(task.input, fields, task.messages)


def logged_value(graph: Any, task: Task, field: str) -> Any:
    return Decoder([_annotation(graph)], {})(task.fields[field])


def argument_for(graph: Any, task: Task, key: str | None, team: str) -> Any:
    """By the annotation of the entrypoint's parameter. None if that does not say what it takes."""
    kind = _annotation(graph)
    chat = [*task.messages, {"role": "user", "content": task.input}]
    try:
        if kind is str:
            return task.input
        if (
            _is_typed_dict(kind)
            or is_dataclass(kind)
            or (inspect.isclass(kind) and issubclass(kind, BaseModel))
        ):
            return _record(kind, task, key, chat)
        if (get_origin(kind) or kind) in (list, Sequence):
            with suppress(ValidationError, PydanticUserError):
                return TypeAdapter(kind).validate_json(task.input)
            if get_args(kind) == (str,):
                return [str(message["content"]) for message in chat]
            return (
                convert_to_messages(chat)
                if "Message" in str(kind)
                else TypeAdapter(kind).validate_python(chat)
            )
        return TypeAdapter(kind).validate_python(task.input) if kind in (int, float) else None
    except ValidationError as error:
        field, problem = explain_invalid(error, ())
        raise InputError(
            f'The entrypoint of team "{team}" cannot be given the task {task.input!r:.60}: '
            f"{field if error.errors()[0]['loc'] else 'its argument'} {problem} "
            'Or give the team an "input" function.'
        ) from None


def _record(kind: Any, task: Task, key: str | None, chat: list[Any]) -> Any:
    """Columns go to the fields of the same name, and the text to the first text field that is left."""
    hints = _hints(kind)
    values = {name: task.fields[name] for name in hints if name in task.fields}
    texts = (name for name, hint in hints.items() if hint is str and name not in values)
    key = key or next((name for name in ("input", "messages") if name in hints), None) or next(texts, None)
    given = {"fields": dict(task.fields), "messages": chat if key == "messages" else chat[:-1]}
    if key and key != "messages":
        given[key] = task.input
    values |= {name: value for name, value in given.items() if name in hints}
    return values if _is_typed_dict(kind) else TypeAdapter(kind).validate_python(values)


def _annotation(graph: Any) -> Any:
    (node,) = graph.nodes.values()
    function = getattr(node.bound, "func", None) or node.bound.afunc
    first = next(iter(inspect.signature(function).parameters.values()))
    return _hints(function).get(first.name, first.annotation)


def _hints(owner: Any) -> dict[str, Any]:
    if inspect.isclass(owner) and issubclass(owner, BaseModel):
        return {name: field.annotation for name, field in owner.model_fields.items()}
    try:
        return get_type_hints(owner)
    except (NameError, TypeError):
        # One name that is imported only for a type checker spoils them all.
        return {name: str if hint == "str" else hint for name, hint in owner.__annotations__.items()}


def _is_typed_dict(kind: Any) -> bool:
    """`typing.is_typeddict` does not know those of typing_extensions."""
    return hasattr(kind, "__required_keys__")


def _is_message(item: Any) -> bool:
    if isinstance(item, tuple):
        return len(item) == 2 and item[0] in ("system", "user", "human", "assistant", "ai")
    return isinstance(item, BaseMessage) or (isinstance(item, Mapping) and "content" in item)
