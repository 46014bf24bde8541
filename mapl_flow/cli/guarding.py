"""What others write to stderr during a command, without secrets or escape codes."""

import logging
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from typer.core import TyperGroup

from mapl_flow.cli.printing import note
from mapl_flow.core.errors import harmless
from mapl_flow.core.log_filter import clean_records


class GuardedGroup(TyperGroup):
    """A usage error quotes the argument at fault, which may be a store's URL."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with _guarded_usage():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with _guarded_usage():
            return super().invoke(ctx)


@contextmanager
def _guarded_usage() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # Typer does not export their class in every release.
        if hasattr(error, "format_message") and hasattr(error, "message"):
            error.message = harmless(error.message)
        raise


@contextmanager
def guarded_output() -> Iterator[None]:
    """Covers every library's log records, warnings, and the traceback of an error that nothing catches."""
    factory, form, hook = clean_records(lambda _: True), warnings.formatwarning, threading.excepthook
    warnings.formatwarning = lambda *given, **named: harmless(form(*given, **named))
    threading.excepthook = lambda ended: _show(ended.exc_value)
    try:
        yield
    except Exception:
        # Only now, as Typer installs a hook of its own when it starts.
        sys.excepthook = lambda _, error, __: _show(error)
        raise
    finally:
        logging.setLogRecordFactory(factory)
        warnings.formatwarning, threading.excepthook = form, hook


def _show(error: BaseException | None) -> None:
    if error and not isinstance(error, SystemExit):
        note("".join(traceback.format_exception(error)).rstrip())
