"""Writing to the terminal. Results go to stdout, and all else to stderr."""

import json
import logging
import os
import shlex
import shutil
import sys
import textwrap
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from contextvars import ContextVar
from dataclasses import fields, is_dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from rich.cells import cell_len, set_cell_size
from typer import Context

from mapl_flow.core.costs import dollars
from mapl_flow.core.credentials import hide, hide_in_message, known_secrets
from mapl_flow.core.errors import InputError, harmless
from mapl_flow.core.escapes import inert

_json_stream: ContextVar[TextIO] = ContextVar("json_stream")


def say(text: str = "") -> None:
    print(inert(hide(text, known_secrets())))


def note(text: str = "") -> None:
    print(harmless(text), file=sys.stderr)


def agrees(question: str, unanswered: str) -> bool:
    """`unanswered` is the error for a script, which has nobody at its input."""
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    try:
        answer = sys.stdin.readline()
    except (OSError, ValueError, AttributeError):
        answer = ""
    if not answer:
        note()
        raise InputError(unanswered)
    return answer.strip().lower() in ("y", "yes")


class StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(("Warning: " if record.levelno >= logging.WARNING else "") + self.format(record))


def keep_stdout_for_json(context: Context, asked: bool) -> bool:
    """Until the command ends, what a user's reward or hook prints goes to stderr."""
    if asked:
        context.call_on_close(partial(_json_stream.reset, _json_stream.set(sys.stdout)))
        context.with_resource(redirect_stdout(sys.stderr))
    return asked


def say_json(value: Any) -> None:
    """In ASCII, so that every control is escaped."""
    secrets = known_secrets()

    def plain(item: Any) -> Any:
        if isinstance(item, int | float | None):
            return item
        if is_dataclass(item):
            item = {field.name: getattr(item, field.name) for field in fields(item) if field.name[0] != "_"}
        if isinstance(item, Mapping):
            return {key: plain(part) for key, part in item.items()}
        if isinstance(item, list | tuple):
            return list(map(plain, item))
        return item.isoformat() if isinstance(item, datetime) else hide(str(item), secrets)

    print(json.dumps(plain(value)), file=_json_stream.get())


def number(value: float | None, form: str = ".3f") -> str:
    return "-" if value is None else format(value, form)


def cost(value: float | None) -> str:
    return "-" if value is None else dollars(value)


def minute(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M}"


def interval(ends: tuple[float, float] | None, sign: str = "") -> str:
    return f"{ends[0]:{sign}.3f} to {ends[1]:{sign}.3f}" if ends else "-"


def labelled(label: str, text: str, indent: int = 2) -> None:
    margin = " " * indent
    say(
        f"{margin}{label}:\n{textwrap.indent(text, margin + '  ')}"
        if "\n" in text
        else f"{margin}{label}: {text}"
    )


def clip(text: str, width: int) -> str:
    line = inert(hide(" ".join(text.split()), known_secrets()))
    return line if cell_len(line) <= width else set_cell_size(line, max(width - 3, 1)) + "..."


def terminal_width() -> int:
    return shutil.get_terminal_size((120, 24)).columns


def table(rows: Sequence[Sequence[str]]) -> None:
    rows = [list(map(inert, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        say("  ".join(map(set_cell_size, row, widths)).rstrip())


def fitted_table(rows: Sequence[Sequence[str]]) -> None:
    """The last column is cut to the room that the others leave."""
    taken = sum(max(map(cell_len, column)) + 2 for column in list(zip(*rows, strict=True))[:-1])
    table([(*row[:-1], clip(row[-1], max(terminal_width() - taken, 16))) for row in rows])


def command(*words: object, store: str | None = None) -> str:
    """A command that works if pasted, whether or not the program is on the PATH."""
    program = "mapl-flow"
    if not shutil.which(program) and Path(sys.argv[0]).stem == program:
        program = min(os.path.relpath(sys.argv[0]), sys.argv[0], key=len)
        program = program if os.sep in program else f".{os.sep}{program}"
    # A URL can hold a password.
    where = ["--store", "URL" if "@" in store or hide_in_message(store) != store else store] if store else []
    return shlex.join([program, *map(str, words), *where])
