"""Models' answers that a graph keeps in the process's memory, where its later runs find them."""

import ast
from collections.abc import Iterator
from types import CodeType

from langchain_core.retrievers import BaseRetriever

from mapl_flow.runtime.effects.changes import ADDING, Name, bindings, names_of
from mapl_flow.runtime.effects.code_values import last_name
from mapl_flow.runtime.effects.usage import Usage
from mapl_flow.runtime.effects.worker_code import drained

_ASKING = ("invoke", "ainvoke", "batch", "abatch", "completion", "acompletion")
_OF_AN_SDK = ("completions", "messages", "responses")
_STORING = (*ADDING, "setdefault", "update")
_TAKING = ("pop", "popleft")
# What goes through these reaches no later answer.
_NO_ANSWER = ("len", "print", "debug", "info", "usage", "usage_metadata", "response_metadata")


def kept_answers(graph: Usage) -> Iterator[tuple[CodeType, str]]:
    """Each function that keeps one, with the name of the place."""
    given, answers = list(bindings(graph.nodes)), set[Name]()

    def holds_one(value: ast.AST, code: CodeType) -> bool:
        return any(
            _asks(one, code, graph) or answers.intersection(names_of(one, code))
            for one in _parts(value)
            if isinstance(one, ast.Name | ast.Call)
        )

    while new := {name for name, value, code in given if name not in answers and holds_one(value, code)}:
        answers |= new
    # An outbox is emptied as it is read.
    sent = graph.named(drained(graph.nodes))
    for code, nodes in graph.nodes.items():
        decorators = (getattr(one, "func", one) for one in getattr(nodes and nodes[0], "decorator_list", ()))
        if (None, code.co_name) in answers and any("cache" in last_name(one) for one in decorators):
            yield code, "@cache"
        for place, value in (one for node in nodes for one in _stored_by(node)):
            if holds_one(value, code):
                for name in _shared_names(place, code, nodes):
                    if (things := graph.named([(code, name)]) - sent) and things & _read_by(graph, name):
                        yield code, name


def _asks(node: ast.AST, code: CodeType, graph: Usage) -> bool:
    match node:
        case ast.Call(ast.Attribute(asked, "create" | "parse")):
            return last_name(asked) in _OF_AN_SDK
        case ast.Call(function) if last_name(function) in _ASKING:
            values = graph.values_of(names_of(getattr(function, "value", function), code))
            return not any(issubclass(type(one), BaseRetriever) for one in values)
    return False


def _parts(node: ast.AST) -> Iterator[ast.AST]:
    if last_name(getattr(node, "func", node)) not in _NO_ANSWER:
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _parts(child)


def _stored_by(node: ast.AST) -> list[tuple[ast.AST, ast.AST]]:
    """Each place, with what is put there."""
    match node:
        case ast.Assign(targets, value):
            return [(one.value, value) for one in targets if isinstance(one, ast.Subscript)]
        case ast.AugAssign(place, ast.Add(), ast.List() as value):
            return [(place, value)]
        case ast.Call(ast.Attribute(place, method), [*_, value]) if method in _STORING:
            return [(place, value)]
    return []


def _shared_names(place: ast.AST, code: CodeType, nodes: list[ast.AST]) -> Iterator[str]:
    """Not an attribute of a variable of the function's own, which is most often the run's state."""
    own = {*code.co_varnames, *code.co_cellvars} - {"self"}
    aliases = (one for one in nodes if isinstance(one, ast.Assign) and isinstance(place, ast.Name))
    for one in (place, *(one.value for one in aliases if last_name(one.targets[0]) == last_name(place))):
        while isinstance(one, ast.Subscript | ast.Call):
            one = one.value if isinstance(one, ast.Subscript) else getattr(one.func, "value", ast.Pass())
        if last_name(getattr(one, "value", one)) not in own:
            yield last_name(one)


def _read_by(graph: Usage, name: str) -> set[int]:
    """What that name stands for where the graph uses it, other than to store, to count or to take out."""
    readers = []
    for code, nodes in graph.nodes.items():
        writes = (one for one in nodes if last_name(getattr(one, "func", one)) != "setdefault")
        aside = {part for node in writes for place, _ in _stored_by(node) for part in ast.walk(place)}
        aside |= {one.value for one in nodes if isinstance(one, ast.Attribute) and one.attr in _TAKING}
        used = set(_parts(nodes[0]) if nodes else ()).intersection(nodes) - aside
        readers += [(code, name)] * (name in map(last_name, used))
    return graph.named(readers)
