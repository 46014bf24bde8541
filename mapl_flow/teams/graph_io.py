"""The two ends of a user's graph: how a task becomes its state, and where its answer is."""

from collections.abc import Callable
from typing import Any

from langgraph.pregel import Pregel

from mapl_flow.core.errors import InputError, SettingError, accepts, describe, suggest
from mapl_flow.core.records import Task
from mapl_flow.runtime.recording.entrypoints import ARGUMENT, argument_for, is_entrypoint, logged_value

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
    if key == "messages":
        return state | {"messages": [*task.messages, {"role": "user", "content": task.input}]}
    return state | {key: task.input} | ({"messages": list(task.messages)} if task.messages else {})
