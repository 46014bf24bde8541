"""Objects that must be put in order when the process forks or exits, as a server's workers do.

Each is called for as long as its owner lives. Python's own hooks would keep the owner alive for ever.
"""

import atexit
import multiprocessing.util
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

T = TypeVar("T")
_Functions = WeakKeyDictionary[Any, Callable[[Any], None]]

_FORK_PATIENCE = 10.0
_before: _Functions = WeakKeyDictionary()
_in_child: _Functions = WeakKeyDictionary()
_at_exit: _Functions = WeakKeyDictionary()


class _Gate:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        # How many blocks each thread is in.
        self.inside: Counter[int] = Counter()
        self.forks = 0


_gate = _Gate()


def around_forks(
    owner: T, *, in_child: Callable[[T], None], before: Callable[[T], None] | None = None
) -> None:
    _in_child[owner] = in_child
    if before:
        _before[owner] = before


@contextmanager
def between_forks() -> Iterator[None]:
    """A fork by another thread waits for this block. Its locks would stay held for ever in the child."""
    gate, thread = _gate, threading.get_ident()
    with gate.changed:
        gate.changed.wait_for(lambda: not gate.forks or thread in gate.inside)
        gate.inside[thread] += 1
    try:
        yield
    finally:
        with gate.changed:
            gate.inside -= Counter([thread])
            gate.changed.notify_all()


def at_exit(owner: T, function: Callable[[T], None]) -> None:
    """Cheap to repeat. `atexit` keeps a slot for all that it was ever given, and `unregister` scans them."""
    _at_exit[owner] = function
    _watch_exit(os.getpid())


@cache
def _watch_exit(_process: int) -> None:
    atexit.register(_call, _at_exit)
    # A worker that `multiprocessing` has forked ends without `atexit`.
    if multiprocessing.parent_process():
        multiprocessing.util.Finalize(None, _call, (_at_exit,), exitpriority=0)


def _call(functions: _Functions) -> None:
    # `items` fails if another thread adds one meanwhile.
    for reference in functions.keyrefs():
        if (owner := reference()) is not None:
            functions[owner](owner)


def _prepare() -> None:
    with _gate.changed:
        _gate.forks += 1
        _gate.changed.wait_for(lambda: _gate.inside.keys() <= {threading.get_ident()}, _FORK_PATIENCE)
    _call(_before)


def _go_on() -> None:
    with _gate.changed:
        _gate.forks -= 1
        _gate.changed.notify_all()


def _start_child() -> None:
    global _gate
    _gate = _Gate()
    _at_exit.clear()
    _call(_in_child)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_prepare, after_in_parent=_go_on, after_in_child=_start_child)
