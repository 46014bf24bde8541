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
        return _result(channel.receive())

    try:
        channel.send({"results": _run_tests(prelude, task["test"], entry_point, candidate)})
    except (Exception, _TaskError) as error:
        channel.send({"fault": f"{type(error).__name__.removeprefix('_')}: {error}"})


def _result(line: str) -> Any:
    """The value in a reply, or its error as the built-in type, which a test may be expecting."""
    try:
        reply = json.loads(line)
        if "value" in reply:
            return decode(reply["value"])
        error = type("Raised", (_AnswerError, getattr(builtins, reply["raised"])), {})()
    except Exception:
        error = _AnswerError()
    raise error


def _run_tests(prelude: str, test: str, entry_point: str, candidate: Any) -> list[bool]:
    """Whether each statement of `check` that asserts something passed. A loop counts as one."""
    random.seed(0)
    names: dict[str, Any] = {"__name__": "tests"}
    exec(prelude, names)
    names[entry_point] = candidate
    exec(test, names)
    (check,) = (node for node in ast.parse(test).body if getattr(node, "name", "") == "check")
    assert isinstance(check, ast.FunctionDef)
    names[check.args.args[0].arg] = candidate

    results: list[bool] = []
    for statement in check.body:
        step = compile(ast.Module([statement], []), "<test>", "exec")
        try:
            exec(step, names)
        except Exception as error:
            is_the_tests_own = isinstance(error, NameError | ImportError) and all(results)
            if is_the_tests_own and not isinstance(error, _AnswerError):
                raise
            results.append(False)
        else:
            if any(map(_is_assertion, ast.walk(statement))):
                results.append(True)
    # Tests may do their asserting in functions of their own.
    return results or [True]


def _is_assertion(node: ast.AST) -> bool:
    # HumanEval has many an `assert True`.
    return isinstance(node, ast.Assert) and not isinstance(node.test, ast.Constant)
