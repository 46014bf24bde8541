"""What one score rests on and its reward's name cannot cover: the files of its task, and which answer it saw.

A score's comment has a line for each. So they are redacted, exported and deleted with it.
"""

import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from mapl_flow.core.process.outside_reads import file_hash, is_state
from mapl_flow.core.process.own_code import is_users_file
from mapl_flow.core.records import Feedback, Preference, Run, digest
from mapl_flow.core.variables import carried, holding
from mapl_flow.rewards.names import is_built_in, reward_source

_READ = re.compile(r"^Read (.+) \[(\w{4}):(\w{6})\]$", re.MULTILINE)
_ANSWER = re.compile(r"^Of the answer \[\w{6}\], not the stored one$", re.MULTILINE)
_WRITING = os.O_WRONLY | os.O_RDWR
_LONGEST_NAME = 300

# By a reward's name and a task's text: the files that this led to, as they were when last opened.
# A reward that keeps what it has read opens a file for only the first of the runs that need it.
_opened: defaultdict[tuple[str, str], dict[str, str]] = defaultdict(dict)
_written: set[str] = set()


class OtherAnswer(str):
    """A logged run's answer by its team's `output`, where the run was stored with another."""

    __slots__ = ()


def answer_note(*runs: Run) -> str | None:
    """For the comment of a score or a verdict. One with no such line is of the stored answers."""
    is_other = any(isinstance(run.output, OtherAnswer) for run in runs)
    return (
        f"Of the answer [{digest([run.output for run in runs])[:6]}], not the stored one"
        if is_other
        else None
    )


def _is_of(given: Feedback | Preference, *runs: Run) -> bool:
    return next(iter(_ANSWER.findall(given.comment or "")), None) == answer_note(*runs)


class Basis:
    """False once its scoring has ended, as a thread or a task that lives on keeps it."""

    def __init__(self, reward: str, run: Run) -> None:
        self._reward, self._task, self._answer = reward, run.task, answer_note(run)
        self.has_ended = False

    def __bool__(self) -> bool:
        return not self.has_ended

    @cached_property
    def _texts(self) -> list[str]:
        return list(dict.fromkeys(_texts_in([self._task.input, self._task.fields])))

    def note(self, given: Any, *, writes: bool = False) -> None:
        path = Path(os.fsdecode(given)).absolute()
        if not is_users_file("app", str(path)) or is_state(str(path)):
            return
        # The text that names the file itself comes before one that names its folder.
        place, text = max(((_place(text, path), text) for text in self._texts), default=(0, ""))
        if place and writes:
            _written.add(str(path))
        elif place and not os.path.isdir(path):  # noqa: PTH112  It raises for no path.
            # As the reward names it, so that in another folder it is the file that the reward would read.
            _opened[self._reward, text][os.fsdecode(given)] = _mark(str(path))

    def comment(self) -> str | None:
        lines = [
            f"Read {path} [{digest(path)[:4]}:{mark}]"
            for text in self._texts
            for path, mark in _opened.get((self._reward, text), {}).copy().items()
            # What has changed already is the reward's own scratch work.
            if str(Path(path).absolute()) not in _written and _mark(path) == mark
        ]
        return "\n".join(dict.fromkeys(filter(None, [*lines, self._answer]))) or None


_active: ContextVar[Basis | None] = ContextVar("mapl_flow_basis", default=None)
carried.append(_active)


@contextmanager
def noting_basis(reward: Callable[..., Any], name: str, run: Run) -> Iterator[Basis]:
    basis = Basis(name, run)
    if reward_source(reward) == "judge" or is_built_in(reward):
        yield basis
        return
    _listen()
    try:
        with holding(_active, basis):
            yield basis
    finally:
        basis.has_ended = True


def is_current(given: Feedback, run: Run) -> bool:
    """Whether the run's answer and the score's files are as they were."""
    if not _is_of(given, run):
        return False
    if not given.comment or given.source != "function":
        return True
    # A path that was redacted names no file. Nor can a file that is not on this machine give a new score.
    found = [(path, mark) for path, whole, mark in _READ.findall(given.comment) if digest(path)[:4] == whole]
    return all(_mark(path) == mark for path, mark in found if os.path.isfile(path))  # noqa: PTH113


def still_holds(verdict: Preference, winner: Run, loser: Run, at: datetime) -> bool:
    """A judge's is of two answers. Any other reward's holds by the values that it had given by then."""
    name, runs = verdict.name, (winner, loser)
    own = [[f for f in run.feedback if f.name == name and f.created_at <= at] for run in runs]
    if verdict.source == "judge" or not (all(own) and any(one.comment for given in own for one in given)):
        return _is_of(verdict, *runs)
    ours, theirs = (given[-1] for given in own)
    is_ahead = ours.value is not None and theirs.value is not None and ours.value > theirs.value
    return is_ahead and is_current(ours, winner) and is_current(theirs, loser)


@cache
def _listen() -> None:
    # It imports LangChain, which those who only name a reward do without.
    from mapl_flow.runtime.run_threads import follow_threads

    follow_threads()
    sys.addaudithook(_hear)


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in ("open", "subprocess.Popen") or not (basis := _active.get()):
        return
    if event == "subprocess.Popen":
        command, folder = arguments[1], os.fsdecode(arguments[2] or "")
        parts = [command] if isinstance(command, str | bytes | os.PathLike) else command
        for word in (word for part in map(os.fsdecode, parts) for word in (part, *part.split())):
            if os.path.isfile(path := Path(folder, word)):  # noqa: PTH113  It raises for no path.
                basis.note(path)
    elif not isinstance(arguments[0], int):
        basis.note(arguments[0], writes=bool(arguments[2] & _WRITING))


def _mark(path: str) -> str:
    with holding(_active, None):
        return digest(file_hash(path))[:6]


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping | list | tuple):
        for one in value.values() if isinstance(value, Mapping) else value:
            yield from _texts_in(one)
    elif isinstance(value, str | int | os.PathLike) and value != "":
        yield str(value)


def _place(text: str, path: Path) -> int:
    """Where in the path the text ends, or 0. A long text, such as a question, may hold the file's name."""
    if path.suffix and path.name in text:
        return len(str(path))
    if len(text) > _LONGEST_NAME:
        return 0
    part = re.escape(os.path.normpath(text).lstrip("./~") or text)
    return max((one.end() for one in re.finditer(rf"(?<![^\W_]){part}(?![^\W_])", str(path))), default=0)
