"""Which `redact` function each team has, so that whatever stores a team's text finds it by the team's name.

A team file names the function. A note beside the store passes it on to commands that are given no team file.
The store itself never names it, as whoever can write to a database must not choose the code that others run.
"""

import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from mapl_flow.core.errors import InputError, accepts
from mapl_flow.core.process.fsync import replace_durably
from mapl_flow.core.process.user_code import is_target, load_target
from mapl_flow.core.records import digest, new_id

logger = logging.getLogger(__name__)

Redact = Callable[[str], str]
# The tag of a run whose team file has a `redact`. It tells a process that has none to add no text to the run.
REDACTED = "redact:team-file"
_NOTES, _SEAL = "redact", "seal"


@dataclass
class Named:
    """What a team file says. `target` is None if it has ceased to name a function."""

    team: str
    file: Path
    target: str | None
    is_here: bool = True

    @cached_property
    def function(self) -> Redact | None:
        try:
            if self.target and not self.is_here:
                raise InputError("The store's folder has been copied, or is another user's.")
            return load_redact(self.target, self.file.parent) if self.target else None
        except InputError as error:
            raise InputError(f"{error} {unknown_redact(self.team)}") from None


@dataclass(frozen=True)
class _InTurn:
    functions: tuple[Redact, ...]

    def __call__(self, text: str) -> str:
        for function in self.functions:
            text = function(text) if isinstance(text, str) else text
        return text


named: dict[str, Named] = {}
# What `record` was given, by the store's name and the team's. Feedback on those runs gets it too.
recorded_with: dict[tuple[str | None, str], Redact] = {}
_for_all: list[Redact] = []


def load_redact(target: str, folder: Path) -> Redact:
    function = load_target(target, folder) if is_target(target) else None
    if not (callable(function) and accepts(function, 1)):
        raise InputError('"redact" must name a function from text to text, as file.py:function.')
    return function  # type: ignore[no-any-return]


def redact_of(team: str | None, *given: Redact | None) -> Redact | None:
    """The functions that are given, and then the team's own. For a team that is not known, every team's."""
    own = list(named.values()) if team is None else [named[team]] if team in named else []
    return _in_turn([*given, *(one.function for one in own), *_for_all]) if own or given or _for_all else None


def _in_turn(functions: Iterable[Redact | None]) -> Redact | None:
    each: list[Redact] = []
    for one in filter(None, functions):
        each += [part for part in (one.functions if isinstance(one, _InTurn) else [one]) if part not in each]
    return _InTurn(tuple(each)) if len(each) > 1 else next(iter(each), None)


def unknown_redact(team: str) -> str:
    return (
        f'Text for team "{team}" must pass the "redact" of its team file. '
        "Load that file once with this store, as by: MAPL_FLOW_STORE=STORE mapl-flow graph TEAM"
    )


@contextmanager
def redacting_all(redact: Redact | None) -> Iterator[None]:
    """For every team, in every thread."""
    before, _for_all[:] = list(_for_all), [*_for_all, *filter(None, [redact])]
    try:
        yield
    finally:
        _for_all[:] = before


def name_redact(said: Named, home: Path) -> None:
    """Only the file that named a function ends its use. A copy of the team that forgot it does not."""
    was = named.get(said.team)
    if not said.target and (not was or (was.file != said.file and was.file.exists())):
        return
    named[said.team] = said
    note = home / _NOTES / f"{digest(said.team)}.json"
    try:
        note.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            (note.parent / _SEAL).touch(exist_ok=False)
        text = json.dumps([said.team, str(said.file), said.target, _seal(note)])
        if not (note.exists() and _is_own(note) and note.read_text() == text):
            (partial := note.with_suffix(f".{new_id()}")).write_text(text)
            replace_durably(partial, note)
    except OSError as error:
        logger.warning('The "redact" of %s could not be noted in %s: %s.', said.file, home, error.strerror)


def recall_redactions(home: Path) -> None:
    """A note that came with someone else's store, or that another user put there, runs nothing."""
    for note in (home / _NOTES).glob("*.json"):
        with suppress(OSError, ValueError, TypeError):
            team, file, target, seal = json.loads(note.read_text())
            is_here = _is_own(note) and bool(seal) and seal == _seal(note)
            named.setdefault(team, Named(team, Path(file), target, is_here))


def _seal(note: Path) -> list[int]:
    """An archive cannot set the moment at which a file's inode was changed. An inode alone can be guessed."""
    with suppress(OSError):
        made = (note.parent / _SEAL).lstat()
        return [made.st_ino, made.st_ctime_ns]
    return []


def _is_own(note: Path) -> bool:
    """Anyone can write beside a store in a folder such as /tmp."""
    return os.name == "nt" or note.lstat().st_uid == os.geteuid()
