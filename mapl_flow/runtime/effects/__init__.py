"""Holding back what a node's own code does outside its run. Each kind of effect has a file here."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from langchain_core.callbacks import manager

from mapl_flow.core.process.doings import Doings, active_doings
from mapl_flow.core.variables import holding
from mapl_flow.runtime.effects import (
    clients,
    databases,
    files,
    hand_overs,
    hosted_tools,
    native,
    pollers,
    scoring,
    web,
)
from mapl_flow.runtime.effects.callers import call_back
from mapl_flow.runtime.effects.callers import permitted as permitted
from mapl_flow.runtime.late_imports import wrap_once_imported
from mapl_flow.runtime.wrapping import Wrappers, sync_and_async

_AUDITED: dict[str, Callable[[str, tuple[Any, ...]], None]] = {
    **files.EVENTS,
    **databases.EVENTS,
    **clients.EVENTS,
    **hand_overs.EVENTS,
}
# Several rewards begin at once, and `cache` would let each of them wrap.
_wrapping = threading.RLock()


def effect_wrappers() -> Wrappers:
    with _wrapping:
        _watch()
        wrap_once_imported(hosted_tools.WRAPPERS)
        wrap_once_imported(hand_overs.WRAPPERS | pollers.WRAPPERS)
    return sync_and_async(manager, "handle_event", "ahandle_event", call_back)


@contextmanager
def noting_doings(doings: Doings, reward: Any) -> Iterator[None]:
    with _wrapping:
        _watch_rewards()
    began = time.monotonic()
    files.watch_open_files()
    try:
        with holding(active_doings, doings):
            yield
    finally:
        is_in_doubt = doings.looked_up and not doings.had_effect
        if is_in_doubt and (files.is_kept_open_since(began) or pollers.may_feed_a_poller(reward)):
            doings.had_effect = True
        doings.end()


@cache
def _watch_rewards() -> None:
    _watch()
    wrap_once_imported(scoring.WRAPPERS)


@cache
def _watch() -> None:
    """A library is wrapped only when the app imports it, which it may do later."""
    web.watch_requests()
    wrap_once_imported(databases.WRAPPERS | native.WRAPPERS | files.WRAPPERS | clients.WRAPPERS)
    sys.addaudithook(_audit)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _AUDITED and not sys.is_finalizing():
        _AUDITED[event](event, arguments)
