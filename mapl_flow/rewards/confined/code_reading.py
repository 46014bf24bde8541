"""The code in the agents' answers, and how its two functions fit together. Nothing here runs it."""

import ast
import re
import textwrap
from collections.abc import Iterator
from typing import NamedTuple

HELPER = "aux"

# These bound the time that a model stuck in a loop can cost.
_MOST_CHARACTERS, _MOST_LINES = 50_000, 1000
_FENCE = re.compile(r"```(?:\w+ +)?(?=def |import |from )|^[ \t]*```.*$|```\w*[ \t]*$", re.MULTILINE)
_MARGIN = re.compile(r"^(?=[^\s#)\]}])", re.MULTILINE)
# A statement may go on at the margin, as in a long string or after a decorator.
_MOST_PIECES = 30


class Solution(NamedTuple):
    """`helper` and `main` are source code, and are empty where there is none that parses."""

    helper: str
    main: str
    parts: dict[str, bool]


def read_solution(answers: list[str], prompt: str, entry_point: str) -> Solution:
    """The main function is the last agent's that wrote one, and the helper is the last other agent's."""
    texts = ["\n".join(re.split(r"\r?\n", answer[:_MOST_CHARACTERS])[:_MOST_LINES]) for answer in answers]
    author = _last_to_write(entry_point, texts)
    body: list[ast.stmt] = []
    if author is None:
        bodies = {index: _completed(prompt, text, entry_point) for index, text in enumerate(texts)}
        author = max((index for index, body in bodies.items() if body), default=None)
        body = [] if author is None else bodies[author]
    if author is None:
        author = _last_to_declare(entry_point, texts)
    statements = [] if author is None else body or _statements(texts[author], entry_point)
    others = [text for index, text in enumerate(texts) if index != author or len(texts) == 1]
    assistant = _last_to_write(HELPER, others)
    if assistant is None:
        assistant = _last_to_declare(HELPER, others)
    assisting = [] if assistant is None else _statements(others[assistant], entry_point)

    main, helper = _function(entry_point, statements), _function(HELPER, assisting)
    calls = bool(main and helper and _uses_helper(main))
    parts = {
        "helper": assistant is not None,
        "main": author is not None,
        "parses": bool(main and helper),
        "calls_aux": calls,
        "substantial": bool(main and calls and not _is_wrapper(main)),
        "discards": bool(main and calls and _discards(main)),
    }
    return Solution(_source(assisting) if helper else "", _source(statements) if main else "", parts)


def read_prelude(prompt: str) -> str:
    """The imports and functions that a task's prompt gives. A prompt in prose gives none."""
    statements = _parse(prompt.strip()) or _parse(f"{prompt.strip()}\n    pass") or []
    return _source(statements) if any(isinstance(node, ast.FunctionDef) for node in statements) else ""


def _last_to_write(name: str, texts: list[str]) -> int | None:
    """A quoted signature or stub does not count. A body that does not parse does."""
    with_body = re.compile(rf"^def +{re.escape(name)} *\(.*\n++[ \t]", re.MULTILINE)

    def writes(text: str) -> bool:
        function = _function(name, _statements(text, name))
        return not _is_stub(function) if function else any(map(with_body.search, _blocks(text)))

    return next((index for index in reversed(range(len(texts))) if writes(texts[index])), None)


def _is_stub(function: ast.FunctionDef) -> bool:
    last = function.body[-1]
    is_constant = isinstance(last, ast.Expr) and isinstance(last.value, ast.Constant)
    return (is_constant or isinstance(last, ast.Pass | ast.Raise)) and not any(map(_returns, function.body))


def _last_to_declare(name: str, texts: list[str]) -> int | None:
    pattern = re.compile(rf"^def +{re.escape(name)} *\(", re.MULTILINE)
    found = [index for index, text in enumerate(texts) if any(map(pattern.search, _blocks(text)))]
    return max(found, default=None)


def _blocks(text: str) -> list[str]:
    # Prose is dropped later, as it does not parse. That copes with a fence that was never opened or closed.
    return [re.sub(r"\A (?=def )", "", textwrap.dedent(block)) for block in _FENCE.split(text)]


def _statements(text: str, entry_point: str) -> list[ast.stmt]:
    """The statements in the text, without its prose, its examples of use and stubs of what it writes."""
    statements = [
        statement
        for block in _blocks(text)
        for statement in _parse(block) or _salvage(block)
        if isinstance(statement, ast.FunctionDef | ast.ClassDef)
        or not _names(statement) & {entry_point, HELPER}
    ]
    functions = [node for node in statements if isinstance(node, ast.FunctionDef)]
    written = {node.name for node in functions if not _is_stub(node)}
    stubs = {node for node in functions if node.name in written and _is_stub(node)}
    return [statement for statement in statements if statement not in stubs]


def _salvage(block: str) -> Iterator[ast.stmt]:
    pieces = _MARGIN.split(block)
    start = 0
    while start < len(pieces):
        goes_on = pieces[start].startswith(("def ", "class ", "@"))
        for end in range(start + 1, start + 1 + (_MOST_PIECES if goes_on else 1)):
            if end <= len(pieces) and (statements := _parse("".join(pieces[start:end]))):
                yield from statements
                start = end
                break
        else:
            start += 1


def _completed(prompt: str, text: str, entry_point: str) -> list[ast.stmt]:
    """The prompt's function with `text` as its body, which is the form of HumanEval's own solutions."""
    for block in _FENCE.split(text):
        block = block.strip("\n")
        # A provider may strip the first line's indentation, and a model may leave out all of it.
        for body in (block, f"    {block.lstrip()}", textwrap.indent(block, "    ")):
            statements = _parse(f"{prompt.strip()}\n{body}") or []
            main = _function(entry_point, statements)
            if main and not any(map(_returns, statements)) and any(map(_returns, main.body)):
                return statements
    return []


def _returns(node: ast.AST) -> bool:
    if isinstance(node, ast.FunctionDef | ast.expr):
        return False
    return isinstance(node, ast.Return) or any(map(_returns, ast.iter_child_nodes(node)))


def _parse(source: str) -> list[ast.stmt] | None:
    try:
        tree = ast.parse(source)
        # What is too deep to be written out again is of no use.
        ast.unparse(tree)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    return tree.body


def _source(statements: list[ast.stmt]) -> str:
    return "\n".join(map(ast.unparse, statements))


def _function(name: str, statements: list[ast.stmt]) -> ast.FunctionDef | None:
    functions = [node for node in statements if isinstance(node, ast.FunctionDef) and node.name == name]
    return functions[-1] if functions else None


def _names(node: ast.AST, use: type[ast.expr_context] = ast.Load) -> set[str]:
    return {name.id for name in ast.walk(node) if isinstance(name, ast.Name) and isinstance(name.ctx, use)}


def _uses_helper(main: ast.FunctionDef) -> bool:
    """`map(aux, items)` counts. An `aux` that the main function makes for itself does not."""
    inner = {node.name for node in ast.walk(main) if isinstance(node, ast.FunctionDef)}
    return HELPER in _names(main) - _names(main, ast.Store) - inner


def _is_helper_call(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == HELPER


def _is_wrapper(main: ast.FunctionDef) -> bool:
    """Whether it does nothing but call the helper and hand on the result."""

    def adds_nothing(statement: ast.stmt) -> bool:
        if isinstance(statement, ast.Return | ast.Assign | ast.AnnAssign | ast.Expr):
            value = statement.value
            return _is_helper_call(value) or isinstance(value, ast.Name | ast.Constant | None)
        return isinstance(statement, ast.Pass | ast.Import | ast.ImportFrom)

    return all(map(adds_nothing, main.body))


def _discards(main: ast.FunctionDef) -> bool:
    """Whether some call of the helper stands alone, or is given a name that is never read."""
    read = _names(main)
    return any(
        _is_helper_call(node.value)
        and all(isinstance(name, ast.Name) and name.id not in read for name in getattr(node, "targets", []))
        for node in ast.walk(main)
        if isinstance(node, ast.Expr | ast.Assign)
    )
