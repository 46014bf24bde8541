"""The errors whose message is written for the user, and needs no traceback."""

import inspect
import math
import re
import traceback
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from numbers import Real
from typing import TYPE_CHECKING, Any

from mapl_flow.core.credentials import HIDDEN, hide_in_message, names_a_key, quoted_keys
from mapl_flow.core.escapes import inert

if TYPE_CHECKING:
    from pydantic import ValidationError


def harmless(message: str) -> str:
    """Without secrets or escape codes."""
    return inert(hide_in_message(message))


class MaplFlowError(Exception):
    """A job could not be finished. The command line exits with 1."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*(harmless(one) if isinstance(one, str) else one for one in arguments))


class InputError(MaplFlowError, ValueError):
    """Something that the user gave is wrong. The command line exits with 2."""


class SettingError(InputError):
    """One setting is wrong. A team file finds its line from `key`."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


class AccessError(InputError):
    """A model's name or key, or a reward's sandbox, is wrong or missing, so every call would fail alike."""

    status: int | None = None


class CallError(MaplFlowError):
    """One model call failed. Its run fails, and other runs go on."""

    # The provider's HTTP status, or what it would be from a provider: 400 if the messages are at fault.
    status: int | None = None


class UnreachableError(CallError):
    """No connection could be made. A job in which no run has succeeded starts no more."""


class BlockedError(MaplFlowError, RuntimeError):
    """A run that is not live would have had a side effect. LangGraph does not retry a RuntimeError."""


class NoGainError(MaplFlowError):
    """A training found nothing better than the version that it started from, and so made none."""


def suggest(name: str, known: Iterable[str]) -> str:
    """The sentence that follows "unknown name": the nearest match, and every choice."""
    choices = list(known)
    nearest = get_close_matches(name.lower(), choices, n=1)
    guess = f'Did you mean "{nearest[0]}"? ' if nearest else ""
    return f"{guess}The choices are: {', '.join(choices)}."


def describe(error: BaseException) -> str:
    """An error as one message. Ours need no type name to be understood."""
    if isinstance(error, MaplFlowError):
        return str(error)
    # LangGraph's own message advises a setting that a team file does not have.
    if type(error).__name__ == "GraphRecursionError":
        return (
            "GraphRecursionError: The graph did not end within its limit of steps. "
            "Give its loop an end, or raise the team's max_steps (a bare graph's recursion_limit)."
        )
    return hide_in_message(f"{type(error).__name__}: {error}".removesuffix(": "), quoted_keys(error))


def last_line(error: BaseException, file: str) -> int | None:
    """The last line of a user's file that an error passed through."""
    frames = reversed(traceback.extract_tb(error.__traceback__))
    return next((frame.lineno for frame in frames if frame.filename == file), None)


def accepts(function: Callable[..., object], arguments: int) -> bool:
    """Whether a user's function can be called with this many arguments, as far as can be told."""
    try:
        inspect.signature(function).bind(*range(arguments))
    except TypeError:
        return False
    except ValueError:
        pass
    return True


def explain_invalid(error: "ValidationError", known: Iterable[str]) -> tuple[str, str]:
    """The first field that pydantic refused, and the rest of a sentence about it."""
    first = error.errors()[0]
    field = str(first["loc"][0]) if first["loc"] else "a setting"
    if first["type"] == "extra_forbidden":
        return field, f"is unknown. {suggest(field, known)}"
    if first["type"] == "missing":
        return field, "is missing. Add it."
    if first["type"] == "string_type" and isinstance(first["input"], dict):
        return field, "cannot be a mapping. In YAML, put quotes around text that starts with a brace."
    rule = first["msg"].removeprefix("Value error, ").replace("Input should", "It should", 1)
    return field, f"cannot be {_quoted(field, first['input'])}. {rule.rstrip('.')}."


def _quoted(field: str, value: object) -> str:
    """Hidden before it is cut, as half a secret is not recognised. A URL may lack its scheme."""
    if names_a_key(field):
        return f"a value of type {type(value).__name__}"
    return re.sub(r"(?<=^')[^\s/:@]*:(?!//)\S*(?=@)", HIDDEN, hide_in_message(repr(value)))[:60]


def finite(value: Any, what: str) -> float:
    # NumPy's booleans and one-element tensors are not `Real`, but have `item`.
    number = value.item() if hasattr(value, "item") else value
    if not isinstance(number, Real) or not math.isfinite(number):
        raise InputError(f"{what} must be a finite number, not {value!r:.60}.")
    return float(number)
