"""The names that release 0.1 stored a reward's values under. They hash bytecode, and must not be improved."""

import dis
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields
from functools import lru_cache
from types import CodeType
from typing import Any

from mapl_flow.core.records import digest
from mapl_flow.rewards.names import function_of


def old_name(reward: Callable[..., Any]) -> str:
    if name := getattr(reward, "_judge_name", None):
        return str(getattr(reward, "_old_name", name))
    inner = getattr(reward, "func", reward)
    function = function_of(reward)
    settings = [*getattr(reward, "args", ()), *getattr(reward, "keywords", {}).values()]
    settings += getattr(function, "__defaults__", None) or ()
    settings += [*(getattr(function, "__kwdefaults__", None) or {}).values(), *_constants(function)]
    simple = [_content(value) for value in settings if _is_fixed(value)]
    code = _content(getattr(function, "__code__", None))
    return f"{getattr(inner, '__name__', type(inner).__name__)}@{digest([code, simple])[:6]}"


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
