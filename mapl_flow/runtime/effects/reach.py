"""The objects that some of the app's code can get at."""

import gc
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import FrameType, FunctionType, ModuleType
from typing import Any, TypeGuard

from mapl_flow.core.process.code_text import text_of
from mapl_flow.core.process.own_code import is_apps_code, is_users_module, workers_files
from mapl_flow.runtime.effects.chosen_code import modules_chosen_in

MOST_OBJECTS, MOST_OF_ONE = 20_000, 1000
_HOLD_NOTHING = (str, float, int, bytes)


def within_reach(starts: list[Any]) -> Iterator[Any]:
    """These, what they hold, and what the app's functions among those name, the nearest first."""
    found = [*starts]
    seen = set[int]()
    # The list grows meanwhile.
    for one in found:
        if id(one) in seen or len(seen) > MOST_OBJECTS or gives_annotations(one):
            continue
        seen.add(id(one))
        yield one
        if is_apps_function(one):
            text = text_of(one.__code__)
            found += [*map(one.__globals__.get, text.reads), *(one.__closure__ or ()), one.__defaults__]
            found += [sys.modules.get(name) for level, name in text.imports if not level]
            found += [*modules_chosen_in(one), *[one.__globals__] * ("globals" in text.reads)]
        elif type(one) is FunctionType:
            # A library's decorator may hold one of the app's.
            found += one.__closure__ or ()
        elif type(one) is not FrameType and not is_a_librarys(one):
            found += held_by(one)


def held_by(holder: Any) -> list[Any]:
    return [one for one in gc.get_referents(holder)[:MOST_OF_ONE] if type(one) not in _HOLD_NOTHING]


def dictionaries_of(owner: Any) -> list[dict[str, Any]]:
    """Those that hold its own attributes."""
    found = []
    for name in ("__dict__", "__pydantic_private__"):
        with suppress(AttributeError):
            found.append(object.__getattribute__(owner, name))
    return [one for one in found if one is not None]


def is_apps_function(value: Any) -> TypeGuard[FunctionType]:
    if type(value) is not FunctionType:
        return False
    return is_apps_code(str(value.__globals__.get("__name__")), value.__code__)


def gives_annotations(value: Any) -> bool:
    """From Python 3.14 on, a class holds such a function. What that names is not used by a run."""
    return type(value) is FunctionType and value.__code__.co_name == "__annotate__"


def is_a_librarys(value: Any) -> bool:
    """Through a library's module or class, everything is within reach."""
    if not issubclass(type(value), type | ModuleType):
        return False
    name = str(value.__module__ if isinstance(value, type) else value.__name__)
    return not (is_users_module(name) or getattr(sys.modules.get(name), "__file__", None) in workers_files)
