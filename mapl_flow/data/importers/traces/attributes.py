"""Values of a stated type, from attributes that may hold anything."""

import ast
import json
import math
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from mapl_flow.core.process.code_text import parsed

# What reading a value of the wrong shape can raise. It is caught once for each span.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)
# What OpenInference writes in place of content that it was told to hide.
REDACTED = "__REDACTED__"


class UnreadableError(ValueError):
    """Its text says what is wrong with a call's messages, and follows "whose messages"."""


CUT_OFF = "are cut off"
UNKNOWN_FORM = "are in an unknown form"


def first(values: Mapping[str, Any], *keys: str) -> Any:
    return next((values[key] for key in keys if values.get(key) not in (None, "")), None)


def decoded(value: Any) -> Any:
    """A value without the layers of JSON around it. Other text stays as it is."""
    while isinstance(value, str) and value.lstrip().startswith(("{", "[", '"{', '"[', '"\\"')):
        try:
            value = json.loads(value)
        except ValueError:
            break
    return value


def mapping(value: Any) -> dict[str, Any]:
    value = {} if value in (None, "", REDACTED) else decoded(value)
    if not isinstance(value, dict):
        raise TypeError("An object was expected.")
    return value


def sequence(value: Any) -> list[Any]:
    value = [] if value in (None, "", REDACTED) else decoded(value)
    if not isinstance(value, list):
        raise UnreadableError(CUT_OFF if isinstance(value, str) and value[:1] == "[" else UNKNOWN_FORM)
    return value


def loose_mapping(value: Any) -> dict[str, Any]:
    """For a value that is free to be something else."""
    value = decoded(value)
    return value if isinstance(value, dict) else {}


def label(value: Any) -> str | None:
    """A name or an id."""
    if isinstance(value, bool) or not isinstance(value, str | int | None):
        raise TypeError("A name was expected.")
    return None if value in (None, "") else str(value)


def call_label(value: Any) -> str | None:
    """A tool call's id. Microsoft's agent framework logs a list, of its run's id and then the call's."""
    value = decoded(value)
    return label(value[-1] if isinstance(value, list) and value else value)


def labels(value: Any) -> tuple[str, ...]:
    value = literal(decoded(value))
    return tuple(filter(None, map(label, value if isinstance(value, list) else [value])))


def number(value: Any) -> float | None:
    if value is not None and not math.isfinite(float(value)):
        raise ValueError("A finite number was expected.")
    return None if value is None else float(value)


def amount(value: Any) -> float | None:
    """A cost or a count. One that is damaged is not worth the call that it belongs to."""
    with suppress(*MALFORMED):
        return found if 0 <= (found := float(value)) < 2**31 else None
    return None


def count(value: Any) -> int | None:
    return None if (found := amount(value)) is None else int(found)


def attributes_of(pairs: Any) -> dict[str, Any]:
    """From an object, or from OTLP's list of keys with typed values."""
    if isinstance(pairs, dict):
        return pairs
    return {str(pair["key"]): _typed_value(pair.get("value")) for pair in sequence(pairs)}


def _typed_value(typed: Any) -> Any:
    if not isinstance(typed, dict) or not typed:
        return typed if typed != {} else None
    ((kind, value),) = typed.items()
    match kind.replace("_", "").lower():
        case "intvalue":
            return int(value)
        case "doublevalue":
            return float(value)
        case "arrayvalue":
            return [_typed_value(item) for item in sequence(value.get("values"))]
        case "kvlistvalue":
            return attributes_of(value.get("values"))
        case "stringvalue" | "boolvalue" | "bytesvalue":
            return value
    raise ValueError("The type of an attribute is unknown.")


def python_value(source: str) -> ast.expr | None:
    """Some instruments log a Python object's `repr`. It is parsed, and never run."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree: ast.Expression = parsed(source, "eval")
            return tree.body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def literal(value: Any) -> Any:
    """The list or dictionary that a text is the `repr` of. Anything else stays as it is."""
    if isinstance(value, str) and value.startswith(("{'", "['", "[{'")) and (tree := python_value(value)):
        with suppress(*MALFORMED):
            return json.loads(json.dumps(ast.literal_eval(tree)))
    return value


def nested(attributes: Mapping[str, Any], prefix: str) -> Any:
    """The value that was flattened into keys such as `prefix.0.message.role`, or None."""
    start = f"{prefix}."
    own = {key.removeprefix(start): value for key, value in attributes.items() if key.startswith(start)}
    return unflattened(own) if own else attributes.get(prefix)


def unflattened(values: Mapping[str, Any]) -> Any:
    tree: dict[str, Any] = {}
    for key in sorted(values):
        *path, last = key.split(".")
        branch = tree
        for step in path:
            branch = branch.setdefault(step, {})
        branch[last] = values[key]
    return _with_lists(tree)


def _with_lists(tree: Any) -> Any:
    if not isinstance(tree, dict):
        return tree
    if tree and all(key.isdecimal() for key in tree):
        return [_with_lists(tree[key]) for key in sorted(tree, key=int)]
    return {key: _with_lists(value) for key, value in tree.items()}


def has_gaps(attributes: Mapping[str, Any], prefix: str) -> bool:
    """An SDK drops a span's oldest attributes once it has 128, and a long prompt then lacks its start."""
    steps = {key[len(prefix) + 1 :].partition(".")[0] for key in attributes if key.startswith(f"{prefix}.")}
    indexes = [int(step) for step in steps if step.isdecimal()]
    # Some instruments keep index 0 for instructions that a call may not have.
    return bool(indexes) and (min(indexes) > 1 or max(indexes) - min(indexes) >= len(indexes))
