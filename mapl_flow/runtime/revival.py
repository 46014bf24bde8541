"""A side effect that is held back raises an error, which must not end a worker that live runs need next."""

import ast
import sys
import threading
import time
from collections.abc import Callable
from contextvars import Context
from traceback import walk_tb
from typing import Any, cast

from mapl_flow.core.errors import BlockedError
from mapl_flow.core.process.code_text import text_of
from mapl_flow.core.process.own_code import is_apps_code
from mapl_flow.core.process.threads import all_stacks
from mapl_flow.runtime.background import POLL_SECONDS
from mapl_flow.runtime.scopes import thread_origin

# What a thread calls, from within itself, when an error has ended it. Others replace `threading.excepthook`.
_ON_ERROR = "_invoke_excepthook"
# A run that goes on for so long after the error may be waiting for the thread to end.
_PATIENCE_SECONDS = 30
_LOOPS = (ast.While, ast.For, ast.comprehension)


def revive_if_blocked(is_needed: Callable[[], bool] | None) -> None:
    """If that error ends this thread's loop, the thread starts again from the top once it is needed."""
    own = vars(threading.current_thread())
    if is_needed and _ON_ERROR in own and not isinstance(own[_ON_ERROR], _Reviver):
        own[_ON_ERROR] = _Reviver(own)
    if isinstance(own.get(_ON_ERROR), _Reviver):
        own[_ON_ERROR].is_needed = is_needed


class _Reviver:
    def __init__(self, own: dict[str, Any]) -> None:
        self.is_needed: Callable[[], bool] | None = None
        self._report: Callable[[threading.Thread], None] = own[_ON_ERROR]
        # `Thread.run` drops these as it ends.
        self._work: dict[str, Any] = {key: own[key] for key in ("_target", "_args", "_kwargs") if key in own}

    def __call__(self, thread: threading.Thread) -> None:
        # From Python 3.14, a thread has left its context by now, and with it the guard.
        context = vars(thread).get("_context")
        return self._revive(thread) if context is None else cast(Context, context).run(self._revive, thread)

    def _revive(self, thread: threading.Thread) -> None:
        while self._goes_on(thread):
            vars(thread).update(self._work)
            try:
                return type(thread).run(thread)
            except BaseException as error:
                if not (isinstance(error, BlockedError) and self.is_needed):
                    return self._report(thread)
        return self._report(thread)

    def _goes_on(self, thread: threading.Thread) -> bool:
        # It is revived again only if it has taken work again.
        is_needed, self.is_needed = self.is_needed, None
        is_blocked = isinstance(sys.exception(), BlockedError)
        return bool(is_needed and is_blocked and _repeats(thread) and _wait(thread, is_needed))


def _repeats(thread: threading.Thread) -> bool:
    found = ((str(one.f_globals.get("__name__")), one.f_code) for one, _ in walk_tb(sys.exc_info()[2]))
    own = (code for module, code in found if is_apps_code(module, code))
    nodes = (node for code in own for node in text_of(code).nodes())
    return isinstance(thread, threading.Timer) or any(isinstance(node, _LOOPS) for node in nodes)


def _wait(thread: threading.Thread, is_needed: Callable[[], bool]) -> bool:
    since = time.monotonic()
    while not is_needed():
        origin, waited = thread_origin.get(), time.monotonic() - since
        is_late = waited > _PATIENCE_SECONDS and origin and origin.goes_on
        if is_late or _is_joined(thread) or not threading.main_thread().is_alive():
            return False
        # It may never be needed, and each look goes through every thread's stack.
        time.sleep(min(POLL_SECONDS + waited / 20, 1))
    return True


def _is_joined(thread: threading.Thread) -> bool:
    frames = (frame for stack in all_stacks().values() for frame in stack)
    return any(one.f_code.co_qualname == "Thread.join" and one.f_locals["self"] is thread for one in frames)
