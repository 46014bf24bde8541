"""The errors whose message is written for the user, and needs no traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class MaplFlowError(Exception):
    """A job could not be finished. The command line exits with 1."""


class InputError(MaplFlowError, ValueError):
    """Something that the user gave is wrong. The command line exits with 2."""


class CallError(MaplFlowError):
    """One model call failed. Its run fails, and other runs go on."""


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
    return f"{type(error).__name__}: {error}".removesuffix(": ")
