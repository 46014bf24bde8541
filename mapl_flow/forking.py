"""Objects that must be put in order when the process forks, as a server's does for each worker."""

import os
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

T = TypeVar("T")

_before: WeakKeyDictionary[Any, Callable[[Any], None]] = WeakKeyDictionary()
_in_child: WeakKeyDictionary[Any, Callable[[Any], None]] = WeakKeyDictionary()


def around_forks(
    owner: T, *, in_child: Callable[[T], None], before: Callable[[T], None] | None = None
) -> None:
    """For as long as `owner` lives. Python's own hooks would keep it alive for ever."""
    _in_child[owner] = in_child
    if before:
        _before[owner] = before


def _call(functions: WeakKeyDictionary[Any, Callable[[Any], None]]) -> None:
    for owner, function in list(functions.items()):
        function(owner)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lambda: _call(_before), after_in_child=lambda: _call(_in_child))
