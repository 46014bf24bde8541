"""Libraries' clients that keep what they are given and send it later, with no sign of whose it was."""

import io
import logging
import re
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any
from weakref import WeakSet

from mapl_flow.runtime.effects.callers import IMPORTS, always, guarding, judge, libraries_frames, module_of
from mapl_flow.runtime.effects.clients import is_unknown_library
from mapl_flow.runtime.wrapping import Method, wrap_methods

_FLUSHES = ("flush", "force_flush")
_READS = re.compile(
    r"a?(get|list|search|hybrid_search|query|read|describe|count|check|fetch|find|lookup|has|exists|is|load"
    r"|evaluate|all_flags|variation|\w+_variation|(try_)?acquire|keys|values|items|seek|tell)(_|$)"
)

_watched = WeakSet[type]()


def watch_outboxes(reached: Iterable[Any]) -> None:
    """Such a client has a `flush`. Only its methods' names tell its reads from its writes."""
    for kind in {id(one): one for one in _classes_in(reached)}.values():
        if any(name in vars(base) for base in kind.__mro__ for name in _FLUSHES) and _is_unknown(kind):
            for base in filter(_is_unknown, kind.__mro__):
                if base not in _watched:
                    _watched.add(base)
                    own = (name for name, one in vars(base).items() if type(one) is FunctionType)
                    wrap_methods({(base, name): _keep for name in own if not name.startswith("_")})


def _classes_in(reached: Iterable[Any]) -> Iterator[type]:
    """A library's module or function may keep its client in a variable, and make it at the first call."""
    for one in reached:
        space = vars(one) if type(one) is ModuleType else one.__globals__ if type(one) is FunctionType else {}
        is_open = space and is_unknown_library(str(space.get("__name__")))
        for value in [one, *space.values()] if is_open else [one]:
            yield value if issubclass(type(value), type) else type(value)


def _is_unknown(kind: type) -> bool:
    return is_unknown_library(str(kind.__module__)) and not issubclass(kind, io.IOBase | logging.Handler)


def _keep(original: Method, /, *arguments: Any, **options: Any) -> Any:
    if guarding():
        package = original.__module__.partition(".")[0]
        frames = libraries_frames()
        own = (one.f_code.co_name for one in frames if module_of(one).partition(".")[0] == package)
        called = [original.__name__, *own][-1]
        # With no frame of the app's below these, it is the library's own thread.
        if frames[-1].f_back and not _READS.match(called):
            judge(f'leave work with {package} by "{called}"', IMPORTS)
    return original(*arguments, **options)


_SCHEDULE = always("schedule a job, or change one", IMPORTS)
WRAPPERS: dict[str, Method] = {
    "apscheduler.schedulers.base: BaseScheduler: add_job modify_job remove_job remove_all_jobs": _SCHEDULE,
    "schedule: Job: do": _SCHEDULE,
    "schedule: Scheduler: cancel_job clear": _SCHEDULE,
}
