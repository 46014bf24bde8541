"""The two ends of a user's graph: how a task becomes its state, and where its answer is."""

import json
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

from langgraph.channels import LastValue
from langgraph.pregel import Pregel

from mapl_flow.core.errors import InputError, SettingError, accepts, describe, suggest
from mapl_flow.core.records import Task
from mapl_flow.runtime.recording.entrypoints import ARGUMENT, argument_for, is_entrypoint, logged_value
from mapl_flow.runtime.recording.states import as_mapping

Graph = Pregel[Any, Any, Any, Any]


def _keys(graph: Graph, end: str) -> list[str] | None:
    """The keys of its input or its output. None if it takes any value."""
    builder = getattr(graph, "builder", None)
    keys = list(builder.schemas[getattr(builder, f"{end}_schema")]) if builder else None
    return None if keys == ["__root__"] else keys


def checked_end(end: str, given: Any, graph: Graph) -> str | Callable[[Any], Any] | None:
    keys = _keys(graph, end)
    if isinstance(given, str):
        if keys is not None and given not in keys:
            raise SettingError(end, f'The graph has no {end} "{given}". {suggest(given, keys)}')
    elif given is not None and not (callable(given) and accepts(given, 1)):
        argument = "task" if end == "input" else "state"
        raise SettingError(end, f'"{end}" must be a key of the state, or a function of ({argument}).')
    return given  # type: ignore[no-any-return]


def state_for(task: Task, graph: Graph, where: str | Callable[[Task], Any] | None, team: str) -> Any:
    """A task's columns go to any keys of the same name."""
    if is_entrypoint(graph) and ARGUMENT in task.fields:
        return logged_value(graph, task, ARGUMENT)
    if callable(where):
        try:
            return where(task)
        except Exception as error:
            raise InputError(f'The input function of team "{team}" failed: {describe(error)}') from error
    if is_entrypoint(graph) and (argument := argument_for(graph, task, where, team)) is not None:
        return argument
    if getattr(graph.channels.get("__root__"), "ValueType", None) is str:
        return task.input
    keys = _keys(graph, "input")
    key = where or next((key for key in ("input", "messages") if keys is None or key in keys), None)
    if key is None:
        raise InputError(
            f'The graph of team "{team}" cannot be given a task, as its state has no "input" or "messages". '
            f'Name the key that takes the text as the team\'s "input": one of {", ".join(keys or ())}.'
        )
    state = {name: task.fields[name] for name in keys or () if name in task.fields}
    if keys is None or "fields" in keys:
        state["fields"] = dict(task.fields)
    text = _as_given(task, key)
    if key == "messages":
        return state | {"messages": [*task.messages, {"role": "user", "content": text}]}
    return state | {key: text} | ({"messages": list(task.messages)} if task.messages else {})


def _as_given(task: Task, key: str) -> Any:
    """A logged task's text is JSON if it was a message with an image or such, or a state of several texts."""
    with suppress(ValueError, RecursionError):
        match json.loads(task.input):
            case [_, *_] as parts if key == "messages" and all(map(_is_part, parts)):
                return parts
            case dict(whole) if key != "messages" and key in whole and whole.items() <= task.fields.items():
                return whole[key]
    return task.input


def _is_part(part: Any) -> bool:
    kinds = ("text", "image", "image_url", "audio", "input_audio", "video", "file", "document")
    return isinstance(part, dict) and part.get("type") in kinds


def logged_state(
    task: Task, graph: Graph, where: Any, team: str, logged: Mapping[str, Any], held: Collection[str]
) -> dict[str, Any] | None:
    """The input that a task was logged with, on a thread that has `held` some keys. None if it does not fit.

    The graph may be another, or have been edited. An `input` function gives the keys that are new.
    """
    keys = _keys(graph, "input") or ()
    known = {key: value for key, value in logged.items() if key in keys}
    key = where if isinstance(where, str) else "input" if "input" in keys and not where else None
    dropped = (value for name, value in logged.items() if name not in keys and isinstance(value, str))
    if not known or (key not in known if key else task.input in dropped):
        return None
    # With no reducer, the new turn would take the place of the conversation.
    chat = known.get("messages") if isinstance(graph.channels.get("messages"), LastValue) else None
    if chat is not None and not (isinstance(chat, list) and len(chat) >= len(task.messages)):
        return None
    made = as_mapping(state_for(task, graph, where, team)) if callable(where) else {}
    if not isinstance(made, Mapping):
        return None
    return {name: value for name, value in made.items() if name not in held} | known
