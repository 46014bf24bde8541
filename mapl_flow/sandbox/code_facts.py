"""What a function's compiled code refers to and does, as far as it shows without running."""

import dis
import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

_CHANGES = frozenset(
    (
        "append",
        "extend",
        "insert",
        "add",
        "update",
        "setdefault",
        "pop",
        "popitem",
        "remove",
        "discard",
        "clear",
    )
)
_BUILDS = ("BUILD_", "LIST_EXTEND", "DICT_UPDATE")


@dataclass(frozen=True)
class Facts:
    globals: frozenset[str]
    # Every attribute that it reads of anything, and every constant that could name one.
    attributes: frozenset[str]
    methods: frozenset[str]
    imports: frozenset[str]
    keywords: frozenset[str]
    # Whether it changes something that it did not build itself.
    changes: bool


@lru_cache(maxsize=1024)
def facts_of(code: CodeType) -> Facts:
    codes = list(_codes(code))
    steps = [step for one in codes for step in dis.get_instructions(one)]
    constants = [constant for one in codes for constant in one.co_consts]

    def named(*operations: str) -> frozenset[str]:
        return frozenset(step.argval for step in steps if step.opname in operations)

    loaded = named("LOAD_GLOBAL", "LOAD_NAME")
    words = {c for c in constants if isinstance(c, str) and ("getattr" in loaded or c == "configurable")}
    return Facts(
        loaded,
        named("LOAD_ATTR", "LOAD_METHOD") | words,
        frozenset(step.argval for step in steps if _loads_method(step)),
        named("IMPORT_NAME"),
        frozenset(name for c in constants if isinstance(c, tuple) for name in c if isinstance(name, str)),
        _changes(code, steps),
    )


def values_used(function: FunctionType) -> dict[str, Any]:
    """Its globals, closure and defaults, by name."""
    used = {
        n: function.__globals__[n]
        for n in sorted(facts_of(function.__code__).globals)
        if n in function.__globals__
    }
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            used[name] = cell.cell_contents
    return {**used, "a default": function.__defaults__, **(function.__kwdefaults__ or {})}


def _loads_method(step: dis.Instruction) -> bool:
    return step.opname == "LOAD_METHOD" or (step.opname == "LOAD_ATTR" and "NULL" in step.argrepr)


def _changes(code: CodeType, steps: list[dis.Instruction]) -> bool:
    stores = [
        (s.argval, before.opname) for before, s in itertools.pairwise(steps) if s.opname == "STORE_FAST"
    ]
    own = {name for name, _ in stores} - {name for name, by in stores if not by.startswith(_BUILDS)}

    def is_own(step: dis.Instruction) -> bool:
        return step.opname.startswith("LOAD_FAST") and step.argval in own

    for i, step in enumerate(steps):
        if step.opname in ("STORE_GLOBAL", "STORE_ATTR", "DELETE_ATTR"):
            return True
        if step.opname == "STORE_DEREF" and step.argval in code.co_freevars:
            return True
        if step.opname in ("STORE_SUBSCR", "DELETE_SUBSCR") and not is_own(steps[i - 2]):
            return True
        if (
            step.opname in ("LOAD_ATTR", "LOAD_METHOD")
            and step.argval in _CHANGES
            and not is_own(steps[i - 1])
        ):
            return True
    return False


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)
