"""Holding back what a node's own code does outside its run. Each kind of effect has a file here."""

import sys
from collections.abc import Callable
from typing import Any

from langchain_core.callbacks import manager

from mapl_flow.runtime.effects import (
    clients,
    databases,
    files,
    hand_overs,
    held,
    hosted_tools,
    native,
    outboxes,
    pollers,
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


def effect_wrappers() -> Wrappers:
    """A library is wrapped only when the app imports it, which a node may do later."""
    web.watch_requests()
    wrap_once_imported(databases.WRAPPERS | native.WRAPPERS | files.WRAPPERS | clients.WRAPPERS)
    wrap_once_imported(hosted_tools.WRAPPERS | outboxes.WRAPPERS)
    wrap_once_imported(hand_overs.WRAPPERS | pollers.WRAPPERS)
    wrap_once_imported(held.WRAPPERS)
    sys.addaudithook(_audit)
    return sync_and_async(manager, "handle_event", "ahandle_event", call_back)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _AUDITED and not sys.is_finalizing():
        _AUDITED[event](event, arguments)
