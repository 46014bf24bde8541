"""The name and source that a reward's values are stored under, and telling those values from people's."""

import dis
import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields
from functools import lru_cache
from types import CodeType
from typing import Any

from mapl_flow.records import Feedback, Preference, Source, digest


def reward_name(reward: Callable[..., Any]) -> str:
    """The name that a reward's values are stored under, such as `tldr@3fa9c2`.

    It ends in a hash of the function's own code, and its arguments and constants that cannot change. Two
    lambdas, or a function before and after an edit, are different rewards, whose values must not be
    compared. A judge names itself.
    """
    if name := getattr(reward, "_judge_name", None):
        return str(name)
    inner = getattr(reward, "func", reward)
    function = function_of(reward)
    settings = [*getattr(reward, "args", ()), *getattr(reward, "keywords", {}).values()]
    settings += getattr(function, "__defaults__", None) or ()
    settings += [*(getattr(function, "__kwdefaults__", None) or {}).values(), *_constants(function)]
    simple = [_content(value) for value in settings if _is_fixed(value)]
    code = _content(getattr(function, "__code__", None))
    return f"{getattr(inner, '__name__', type(inner).__name__)}@{digest([code, simple])[:6]}"


def reward_source(reward: Callable[..., Any]) -> Source:
    return "judge" if hasattr(reward, "_judge_name") else "function"


def function_of(reward: Callable[..., Any]) -> Any:
    """The function behind a partial, a decorator or a callable object."""
    inner = inspect.unwrap(getattr(reward, "func", reward))
    return inner if hasattr(inner, "__code__") else type(inner).__call__


def is_scored(feedback: Feedback | Preference) -> bool:
    """Whether a team's reward gave it, and not a caller of `add_reward` or `add_preference`."""
    return feedback.source != "person" and bool(re.search(r"@[0-9a-f]{6}$", feedback.name or ""))


def counts_under(preference: Preference, reward: str | None) -> bool:
    """As with rewards, the team's reward takes the place of any judge that it had before."""
    return not is_scored(preference) or reward in (None, preference.name)


def _constants(function: Any) -> list[Any]:
    """The globals in capitals that a function reads, and what it closes over, unless it assigns them."""
    if not (code := getattr(function, "__code__", None)):
        return []
    steps = _instructions(code)
    assigned = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    read = dict.fromkeys(step.argval for step in steps if step.opname == "LOAD_GLOBAL")
    found = [function.__globals__.get(name) for name in read if name.isupper() and name not in assigned]
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            found += [] if name in assigned else [cell.cell_contents]
    return found


@lru_cache(maxsize=256)
def _instructions(code: CodeType) -> tuple[dis.Instruction, ...]:
    """Kept, as a reward is named each time that it scores a run."""
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return (*dis.get_instructions(code), *(step for one in inner for step in _instructions(one)))


def _is_fixed(value: Any) -> bool:
    """A list or a dictionary may be a cache, which would rename the reward as it runs."""
    if getattr(getattr(type(value), "__dataclass_params__", None), "frozen", False):
        value = tuple(getattr(value, field.name) for field in fields(value))
    if isinstance(value, tuple):
        return all(item is None or _is_fixed(item) for item in value)
    return isinstance(value, str | int | float)


def _content(value: Any) -> Any:
    """Compiled code without its file, lines or addresses."""
    if isinstance(value, CodeType):
        return [value.co_code.hex(), value.co_names, [_content(constant) for constant in value.co_consts]]
    return sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)
