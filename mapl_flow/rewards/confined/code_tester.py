"""Runs a task's tests. Each call of the function under test goes to the generated code's process."""

import ast
import builtins
import json
import random
from typing import Any

from . import Channel
from .code_reading import read_prelude, read_solution
from .plain_values import decode, encode


class _AnswerError(Exception):
    """The generated code raised an error, or did not return plain data."""


class _TaskError(BaseException):
    """The tests cannot be run on any answer. A test's own `except Exception` must not hide that."""


def serve(channel: Channel) -> None:
    task = channel.receive()
    entry_point, prelude = task["entry_point"], read_prelude(task["prompt"])
    solution = read_solution(task["answers"], task["prompt"], entry_point)
    program = {"prelude": prelude, "helper": solution.helper, "main": solution.main}
    channel.send({"parts": solution.parts, "program": {**program, "entry_point": entry_point}})
    channel.receive()

    def candidate(*arguments: Any, **keywords: Any) -> Any:
        try:
            channel.send({"call": encode((arguments, keywords))})
        except TypeError as error:
            raise _TaskError(error) from None
        return _result(channel.receive(), (*arguments, *keywords.values()))

    try:
        channel.send({"results": _run_tests(prelude, task["test"], entry_point, candidate)})
    except (Exception, _TaskError) as error:
        channel.send({"fault": f"{type(error).__name__.removeprefix('_')}: {error}"})


def _result(line: str, arguments: tuple[Any, ...]) -> Any:
    """The value in a reply, or its error as the built-in type, which a test may be expecting."""
    try:
        reply = json.loads(line)
        if "arguments" in reply:
            positional, named = decode(reply["arguments"])
            _change_in_place(arguments, (*positional, *named.values()))
        if "value" in reply:
            return decode(reply["value"])
        error = type("Raised", (_AnswerError, getattr(builtins, reply["raised"])), {})()
    except Exception:
        error = _AnswerError()
    raise error


def _change_in_place(own: Any, changed: Any) -> None:
    """Make a test's argument what the generated code made of its copy."""
    if encode(own) == encode(changed):
        return
    if isinstance(own, tuple):
        for item, other in zip(own, changed, strict=True):
            _change_in_place(item, other)
    elif isinstance(own, list):
        own[:] = changed
    elif isinstance(own, dict | set):
        own.clear()
        own.update(changed)


def _run_tests(prelude: str, test: str, entry_point: str, candidate: Any) -> list[bool]:
    """Whether each statement in or around `check` that asserts something passed. A loop counts as one."""
    random.seed(0)
    module = ast.parse(test)
    (check,) = (node for node in module.body if getattr(node, "name", "") == "check")
    assert isinstance(check, ast.FunctionDef)
    around = [statement for statement in module.body if statement is not check]
    functions = {node.name: node for node in (*around, *check.body) if isinstance(node, ast.FunctionDef)}
    names: dict[str, Any] = {"__name__": "tests"}
    exec(prelude, names)
    # Tests may end by calling `check`, whose statements are run one by one instead.
    names |= {entry_point: candidate, check.args.args[0].arg: candidate, "check": lambda *_, **__: None}

    results: list[bool] = []
    for statement in (*around, *check.body):
        step = compile(ast.Module([statement], []), "<test>", "exec")
        asserts = not isinstance(statement, ast.FunctionDef | ast.ClassDef) and _asserts(statement, functions)
        try:
            exec(step, names)
        except Exception as error:
            is_set_up = statement in around and not asserts
            is_the_tests_own = (is_set_up or isinstance(error, NameError | ImportError)) and all(results)
            if is_the_tests_own and not isinstance(error, _AnswerError):
                raise
            results.append(False)
        else:
            if asserts:
                results.append(True)
    # Tests may fail in other ways than by `assert`.
    return results or [True]


def _asserts(code: ast.AST, functions: dict[str, ast.FunctionDef]) -> bool:
    """Whether it has an assertion, or uses one of `functions` that does."""
    used = {node.id for node in ast.walk(code) if isinstance(node, ast.Name)} & functions.keys()
    others = {name: function for name, function in functions.items() if name not in used}
    return any(map(_is_assertion, ast.walk(code))) or any(_asserts(functions[name], others) for name in used)


def _is_assertion(node: ast.AST) -> bool:
    # HumanEval has many an `assert True`.
    return isinstance(node, ast.Assert) and not isinstance(node.test, ast.Constant)
