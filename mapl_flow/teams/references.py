"""The keys of a graph's state that a task's column would fill with the right answer."""

import ast
from collections.abc import Iterator, Sequence
from typing import Any

from mapl_flow.core.process.code_text import text_of
from mapl_flow.core.process.own_code import is_users_module
from mapl_flow.core.records import Task
from mapl_flow.core.text.templates import placeholders
from mapl_flow.runtime.effects.reach import is_apps_function, within_reach
from mapl_flow.runtime.recording.ends import ANSWER_KEYS
from mapl_flow.teams.team import Team

_CONDITIONAL = (ast.If, ast.IfExp, ast.BoolOp, ast.Try, ast.Match, ast.For, ast.While, ast.Lambda)


def reference_keys(team: Team, tasks: Sequence[Task]) -> tuple[str, ...]:
    """Of the keys that columns fill, those that the graph is to work out, and that it is scored on."""
    builder = getattr(team.plain, "builder", None)
    if not builder or team.built_in or callable(team.input):
        return ()
    schema = builder.input_schema
    keys = builder.schemas[schema].keys() - {team.input or "input", "messages", "fields"}
    columns = {key for key in keys if any(key in task.fields for task in tasks)}
    if not columns or (schema is not builder.state_schema and is_users_module(schema.__module__)):
        return ()
    code = [*_code_in(team.reward, team.output)]
    named = {one.value for node in code for one in ast.walk(node) if isinstance(one, ast.Constant)}
    named |= {*placeholders(str(getattr(team.reward, "rubric", "")))}
    texts = {name.lower() for name in named if isinstance(name, str)}
    found = {key for key in columns if key.lower() in texts or key.lower() in ANSWER_KEYS}
    # An editor's draft is an input, if the reward takes the right answer from another column.
    is_elsewhere = any(str(key).lower() in texts for task in tasks for key in task.fields)
    output = {key for key in columns if key == team.output and (key in found or not is_elsewhere)}
    if found:
        nodes = _code_in(*(node.bound for node in team.plain.nodes.values()))
        found &= {key for node in nodes for key in _written(node)}
    return tuple(sorted(key for key in found | output if not _is_needed(key, team.plain)))


def _is_needed(key: str, graph: Any) -> bool:
    """Whether no run could start without it."""
    field = getattr(graph.builder.input_schema, "model_fields", {}).get(key)
    field = field and field.is_required()
    # An app may start its answer as an empty text.
    if field or key in ANSWER_KEYS or graph.channels[key].is_available():
        return bool(field)
    first = (graph.nodes[end].bound for start, end in graph.builder.edges if start == "__start__")
    return any(key in _surely_read(node, node) for bound in first for node in [*_code_in(bound)][:1])


def _code_in(*values: Any) -> Iterator[Any]:
    found = (text_of(one.__code__).node for one in within_reach([*values]) if is_apps_function(one))
    return filter(None, found)


def _written(function: Any) -> Iterator[Any]:
    """The keys of what it returns. A dictionary that it gives to a call, as for a prompt, is not that."""
    nodes = list(ast.walk(function))
    results: list[Any] = [function.body] if isinstance(function, ast.Lambda) else []
    results += [one.value for one in nodes if isinstance(one, ast.Return)]
    # The list grows meanwhile.
    for result in results:
        match result:
            case ast.Dict(keys, values):
                yield from (key.value for key in keys if isinstance(key, ast.Constant))
                results += [value for key, value in zip(keys, values, strict=True) if not key]
            case ast.Call(keywords=keywords):
                results += [one.value for one in keywords if one.arg == "update"]
            case ast.IfExp(_, left, right) | ast.BinOp(left, ast.BitOr(), right):
                results += [left, right]
            case ast.Name(name):
                for one in nodes:
                    match one:
                        case ast.Assign([ast.Name(own)], value) if own == name and value not in results:
                            results.append(value)
                        case ast.Subscript(ast.Name(own), ast.Constant(key), ast.Store()) if own == name:
                            yield key
                        case ast.Attribute(ast.Name(own), key, ast.Store()) if own == name:
                            yield key


def _surely_read(node: ast.AST, function: Any) -> Iterator[Any]:
    match node:
        case ast.Subscript(ast.Name(), ast.Constant(key), ast.Load()):
            yield key
        # A model's structured answer often has the same attributes as the state.
        case ast.Attribute(ast.Name(name), key, ast.Load()):
            if any(name == one.arg for one in function.args.args):
                yield key
    for inner in ast.iter_child_nodes(node):
        if not isinstance(inner, _CONDITIONAL):
            yield from _surely_read(inner, function)
        elif any(isinstance(one, ast.Return) for one in ast.walk(inner)):
            return
