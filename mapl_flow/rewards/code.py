"""The code reward: one agent writes a helper `aux`, and another the function that the task's tests call."""

import json
import re
from collections.abc import Sequence
from typing import Any

from mapl_flow.core.records import Run, Score, Task
from mapl_flow.rewards import checked_by, require_posix, unsuitable
from mapl_flow.rewards.child_process import Limits, Sandbox, SandboxError, StoppedError, is_isolated

__all__ = ["Limits", "code"]

WEIGHTS = {
    "helper": 0.4,
    "main": 0.6,
    "parses": 0.5,
    "assertions": 1.0,
    "calls_aux": 0.5,
    "substantial": 1.0,
    "discards": -0.5,
}
LIMITS = Limits()
_TESTER_LIMITS = Limits(cpu_seconds=30, wait_seconds=300)


def _needs_tests(agents: Sequence[str], tasks: Sequence[Task]) -> None:
    require_posix("code")
    for task in tasks:
        _tests(task)
    is_isolated()


@checked_by(_needs_tests)
def code(task: Task, run: Run, limits: Limits = LIMITS) -> Score:
    """A helper and a main function, scored from 0 to 1 by the task's tests and by how the two fit."""
    request = {**_tests(task), "prompt": task.input, "answers": list(run.outputs.values()) or [run.output]}
    with Sandbox("code_tester", _TESTER_LIMITS) as tester:
        solution = _ask_tester(tester, request)
        try:
            results = _test(tester, solution["program"], limits) if solution["program"]["main"] else [False]
        except StoppedError:
            return Score(0.0, {"passed": 0.0, **dict.fromkeys(WEIGHTS, 0.0), "stopped": 1.0})
    parts = {**solution["parts"], "assertions": sum(results) / len(results)}
    metrics = {"passed": all(results), **{name: parts[name] for name in WEIGHTS}, "stopped": False}
    total = sum(weight * parts[name] for name, weight in WEIGHTS.items())
    return Score(total / 4, {name: float(value) for name, value in metrics.items()})


def _test(tester: Sandbox, program: dict[str, str], limits: Limits) -> list[bool]:
    """Carry calls and their results between the tests and the generated code, which share no process."""
    with Sandbox("code_runner", limits) as runner:
        runner.ask(program)
        message = _ask_tester(tester, "start")
        if "results" in message:
            raise SandboxError("The task's tests never call the function that they are given.")
        while "call" in message:
            message = _ask_tester(tester, runner.ask(message["call"]))
    return list(message["results"])


def _ask_tester(tester: Sandbox, message: Any) -> Any:
    try:
        reply = json.loads(tester.ask(message))
    except StoppedError as error:
        raise SandboxError(f"The process that runs the task's tests failed. {error}") from None
    if "fault" in reply:
        raise SandboxError(f"The task's tests cannot be run. {reply['fault']}")
    return reply


def _tests(task: Task) -> dict[str, str]:
    entry_point, test = task.fields.get("entry_point"), task.fields.get("test")
    if not isinstance(entry_point, str) or not entry_point.strip().isidentifier():
        raise unsuitable(task, "entry_point", "code", "Give it the name of the function to be written.")
    if entry_point.strip() == "aux":
        raise unsuitable(task, "entry_point", "code", '"aux" is the name of the helper, so choose another.')
    if not isinstance(test, str) or not re.search(r"^def check\(\s*\w", test, re.MULTILINE):
        raise unsuitable(task, "test", "code", "Give it Python that defines check(candidate), with asserts.")
    return {"entry_point": entry_point.strip(), "test": test}
