"""The math reward: the team's final answer against the task's, compared by math-verify.

A module named `math` would replace the standard one in this package's `__init__`.
"""

import atexit
import json
import os
import re
import signal
import sys
import threading
from collections.abc import Sequence
from decimal import Decimal
from importlib.util import find_spec
from pathlib import Path

from mapl_flow.core.process.extras import missing_extra
from mapl_flow.core.records import Run, Score, Task
from mapl_flow.rewards import checked_by, require_posix, unsuitable
from mapl_flow.rewards.child_process import Limits, Sandbox, SandboxError, StoppedError
from mapl_flow.rewards.final_answers import final_answer

_LIMITS = Limits(cpu_seconds=None, wait_seconds=300, memory_bytes=2**30)
_WHOLE_NUMBER = re.compile(r"\\?\$?(-?(?:[1-9]\d{0,2}(?:,\d{3}){1,9}|\d{1,30}))")
# With no answer marked, only the end is searched, as math-verify's patterns are slow on long text.
_TAIL_CHARACTERS = 1000

# A judge takes a second or two to start, so it is kept for the next answer.
_idle: list[Sandbox] = []
_judging = threading.Semaphore(min(os.cpu_count() or 1, 4))


def _needs_answers(agents: Sequence[str], tasks: Sequence[Task]) -> None:
    _needs_math_verify()
    for task in tasks:
        _expected(task)


def _needs_math_verify() -> None:
    require_posix("math")
    if find_spec("math_verify") is None:
        raise missing_extra("math", 'The reward "math"')


@checked_by(_needs_answers)
def math(task: Task, run: Run, seconds: float = 5) -> Score:
    """1 if the team's final answer equals the task's answer, and otherwise 0."""
    expected, marked = _expected(task), final_answer(run.output)
    given = marked or run.output[-_TAIL_CHARACTERS:].strip()
    try:
        correct, stopped = _is_equal(expected, given, marked is not None, seconds), False
    except StoppedError:
        correct, stopped = False, True
    metrics = {"correct": correct, "marked": marked is not None, "stopped": stopped}
    return Score(float(correct), {name: float(value) for name, value in metrics.items()})


def _expected(task: Task) -> str:
    for field in ("answer", "ground_truth", "solution"):
        value = task.fields.get(field)
        # NaN, a data frame's missing value, differs from itself.
        if type(value) in (int, float) and value == value:
            value = str(value)
        if isinstance(value, str) and (text := value.strip()):
            # As LaTeX, the "e" in 1e-05 would be Euler's number.
            if re.fullmatch(r"-?\d+(\.\d+)?(E[-+]?\d{1,2}|e[-+]\d\d|e\d{1,2})", text):
                return f"{Decimal(text):f}"
            is_bare = field != "solution" and ("\n" not in text or "\\begin" in text)
            if answer := final_answer(text) or (text if is_bare else None):
                return answer
    fix = 'Give it the answer alone, such as "18" or "\\frac{1}{2}", or a solution that ends in "#### 18".'
    raise unsuitable(task, "answer", "math", fix)


def _is_equal(expected: str, given: str, marked: bool, seconds: float) -> bool:
    ours, theirs = _WHOLE_NUMBER.fullmatch(expected), _WHOLE_NUMBER.fullmatch(given)
    if ours and theirs:
        return int(ours[1].replace(",", "")) == int(theirs[1].replace(",", ""))
    if not given or given == expected:
        return bool(given)
    verdict = _ask_judge({"expected": expected, "given": given, "marked": marked, "seconds": seconds})
    if verdict is None:
        raise SandboxError(f'math-verify cannot read the task\'s answer "{expected[:60]}".')
    return verdict


def _ask_judge(request: dict[str, object]) -> bool | None:
    with _judging:
        try:
            judge = _idle.pop()
        except IndexError:
            _needs_math_verify()
            path = [str(Path(folder).absolute()) for folder in sys.path if folder]
            judge = Sandbox("math_judge", _LIMITS, isolate=False, path=path)
        judge.seconds_left = _LIMITS.wait_seconds
        try:
            verdict: bool | None = json.loads(judge.ask(request))
        except BaseException as error:
            judge.close()
            # An answer can use up the time, the stack, or the memory of a C library.
            by_the_answer = -(judge.exit_code or 0) in (signal.SIGPROF, signal.SIGSEGV, signal.SIGABRT)
            if isinstance(error, StoppedError) and not by_the_answer:
                raise SandboxError(f"The process that runs math-verify failed. {error}") from None
            raise
        _idle.append(judge)
        return verdict


@atexit.register
def _dismiss_judges() -> None:
    while _idle:
        _idle.pop().close()
