"""The keys of a graph's state that a task's column would fill with the right answer."""

import ast
import inspect
import re
from collections import ChainMap
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from mapl_flow.core.process.code_text import closure_of, defaults_of, text_of
from mapl_flow.core.process.outside_reads import callee
from mapl_flow.core.process.own_code import is_users_module
from mapl_flow.core.records import Task
from mapl_flow.core.text.templates import placeholders
from mapl_flow.runtime.effects.reach import is_apps_function, within_reach
from mapl_flow.runtime.recording.ends import ANSWER_KEYS
from mapl_flow.teams.team import Team

_BY_KEYWORD = re.compile(r"[A-Z]|(dict|copy|deepcopy|model_copy|replace)$")
_BY_SCHEMA = {"model_dump", "dict", "invoke", "ainvoke"}
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_CONDITIONAL = (ast.If, ast.IfExp, ast.BoolOp, ast.Try, ast.Match, ast.For, ast.While, ast.Lambda)


class References(NamedTuple):
    """Of the keys that columns fill, those that the graph is to work out, and that it is scored on."""

    sure: tuple[str, ...] = ()
    # A node may write these, and its source does not show whether it does.
    doubtful: tuple[str, ...] = ()


def reference_keys(team: Team, tasks: Sequence[Task]) -> References:
    builder = getattr(team.plain, "builder", None)
    if not builder or team.built_in or callable(team.input):
        return References()
    schema = builder.input_schema
    keys = builder.schemas[schema].keys() - {team.input or "input", "messages", "fields"}
    columns = {key for key in keys if any(key in task.fields for task in tasks)}
    if not columns or (schema is not builder.state_schema and is_users_module(schema.__module__)):
        return References()
    code = [*_code_in(team.reward, team.output)]
    named = {one.value for node in code for one in ast.walk(node) if isinstance(one, ast.Constant)}
    named |= {*placeholders(str(getattr(team.reward, "rubric", "")))}
    texts = {name.lower() for name in named if isinstance(name, str)}
    found = {key for key in columns if key.lower() in texts or key.lower() in ANSWER_KEYS}
    # An editor's draft is an input, if the reward takes the right answer from another column.
    is_elsewhere = any(str(key).lower() in texts for task in tasks for key in task.fields)
    output = {key for key in columns if key == team.output and (key in found or not is_elsewhere)}
    written, may_write_any = _writes(team.plain) if found else (set(), False)
    free = sorted(key for key in found | output if not _is_needed(key, team.plain, output | written))
    sure = tuple(key for key in free if key in output | written or (may_write_any and key in ANSWER_KEYS))
    return References(sure, tuple(key for key in free if may_write_any and key not in sure))


def _writes(graph: Any) -> tuple[set[str], bool]:
    """The keys that the nodes return, and whether one returns others that its source does not name."""
    graphs = [graph, *(inner for _, inner in graph.get_subgraphs(recurse=True))]
    nodes = [node for one in graphs for node in one.nodes.values()]
    functions = filter(is_apps_function, within_reach([node.bound for node in nodes]))
    written, may_write_any = {key for one in functions for key in _keys_of(one)}, False
    for node in (node.bound for node in nodes if not node.subgraphs):
        reached = [*within_reach([node])]
        helpers = {one.__name__: one for one in reached if is_apps_function(one)}
        if is_apps_function(own := _last_function(node)) and (makers := {*_unread_calls(own, helpers)}):
            # The schema of a model's structured answer.
            schemas = {one for one in reached if isinstance(one, type) and is_users_module(one.__module__)}
            schemas -= {schema for one in graphs for schema in getattr(one, "builder", graph.builder).schemas}
            named = {key for one in schemas for key in getattr(one, "__annotations__", ())}
            written |= named
            may_write_any |= not (named and makers <= _BY_SCHEMA)
    return written, may_write_any


def _last_function(node: Any) -> Any:
    """The one whose result is the node's. A tool's is not, nor is that of a chain's earlier step."""
    for name in ("bound", "last"):
        node = getattr(node, name, node)
    found: Any = getattr(node, "func", None) or getattr(node, "afunc", None)
    while isinstance(found := inspect.unwrap(found), partial):
        found = found.func
    found = found.__call__ if callable(found) and not inspect.isroutine(found) else found
    return getattr(found, "__func__", found)


def _unread_calls(function: Any, helpers: dict[str, Any]) -> Iterator[str]:
    """What makes each result whose keys do not show. A helper that a node ends with is read in turn, once."""
    for name in {callee(one) for one in _keys_of(function) if isinstance(one, ast.AST)}:
        if name not in helpers:
            yield name
        elif helper := helpers[name]:
            helpers[name] = None
            yield from _unread_calls(helper, helpers)


def _keys_of(function: Any) -> Iterator[Any]:
    """As `_written`, with the text that a key's name stands for, and without inner functions' unread keys."""
    if not (code := text_of(function.__code__).node):
        return
    inner = (one for one in ast.walk(code) if one is not code and isinstance(one, _FUNCTIONS))
    within = {one for node in inner for one in ast.walk(node)}
    own = dict.fromkeys(function.__code__.co_varnames) | closure_of(function) | defaults_of(function)
    scope = ChainMap(own, function.__globals__)
    for key in _written(code):
        if isinstance(key, ast.Name) and isinstance(text := scope.get(key.id), str):
            yield text
        elif key not in within:
            yield key


def _is_needed(key: str, graph: Any, written: set[str]) -> bool:
    """Whether no run could start without it."""
    field = getattr(graph.builder.input_schema, "model_fields", {}).get(key)
    field = field and field.is_required()
    # An app may start its answer as an empty text.
    if field or key in ANSWER_KEYS & written or graph.channels[key].is_available():
        return bool(field)
    first = (graph.nodes[end].bound for start, end in graph.builder.edges if start == "__start__")
    return any(key in _surely_read(node, node) for bound in first for node in [*_code_in(bound)][:1])


def _code_in(*values: Any) -> Iterator[Any]:
    found = (text_of(one.__code__).node for one in within_reach([*values]) if is_apps_function(one))
    return filter(None, found)


def _written(function: Any) -> Iterator[Any]:
    """The keys of what it returns. A dictionary that it gives to a call, as for a prompt, is not that.

    Where no key can be read, it gives the expression.
    """
    nodes = list(ast.walk(function))
    results: list[Any] = [function.body] if isinstance(function, ast.Lambda) else []
    results += [one.value for one in nodes if isinstance(one, ast.Return)]
    # The list grows meanwhile.
    for result in results:
        match result:
            case ast.Dict(keys, values):
                yield from (key.value if isinstance(key, ast.Constant) else key for key in keys if key)
                results += [value for key, value in zip(keys, values, strict=True) if not key]
            case ast.Call(keywords=keywords) if callee(result) == "Command":
                results += [one.value for one in keywords if one.arg == "update"]
            # A class, such as the state's own, names its keys too.
            case ast.Call(_, given, keywords) if (given or keywords) and _BY_KEYWORD.match(callee(result)):
                yield from (one.arg for one in keywords if one.arg not in (None, "update"))
                results += [*given, *(one.value for one in keywords if one.arg in (None, "update"))]
            case ast.Await(value) | ast.Call(ast.Attribute(value, "copy" | "model_copy")):
                results.append(value)
            case ast.Call() | ast.DictComp() | ast.Subscript() | ast.Attribute():
                yield result
            case ast.IfExp(_, left, right) | ast.BinOp(left, ast.BitOr(), right):
                results += [left, right]
            case ast.Name(name):
                for one in nodes:
                    match one:
                        case (
                            ast.Assign([ast.Name(own)], value)
                            | ast.AnnAssign(ast.Name(own), _, ast.expr() as value)
                            | ast.Call(ast.Attribute(ast.Name(own), "update"), [value])
                        ) if own == name and value not in results:
                            results.append(value)
                        case ast.Subscript(ast.Name(own), key, ast.Store()) if own == name:
                            yield key.value if isinstance(key, ast.Constant) else key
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
