"""Numbers, messages and calls as the pages write them. Imported runs can hold nearly any shape.

Each function here, imported ones too, is a filter of the templates.
"""

import json
import math
from collections.abc import Mapping
from typing import Any

from mapl_flow.core.costs import cost_of as cost_of
from mapl_flow.core.costs import dollars
from mapl_flow.core.holding import rating_words as rating_words
from mapl_flow.core.records import Call, Correction, Feedback, Preference
from mapl_flow.core.tally import counted as counted

_MISSING = "\N{EN DASH}"


def number(value: Any, sign: str = "") -> str:
    if not isinstance(value, int | float):
        return _MISSING
    # What is left when equal rewards are subtracted.
    value = 0.0 if abs(value) < 1e-12 else value
    plain = value == 0 or 0.005 <= abs(value) < 1e6
    return (
        f"{value:{sign * bool(value)},.{2 if abs(value) < 1000 else 0}f}" if plain else f"{value:{sign}.1e}"
    )


def signed(value: float | None) -> str:
    return number(value, "+")


def percent(share: float) -> str:
    return f"{share:.0%}"


def seconds(value: float) -> str:
    if value >= 120:
        return f"{value / 60:.1f} min"
    return f"{value:.1f} s" if value >= 1 else f"{value * 1000:.0f} ms"


def money(cost: float | None) -> str:
    return dollars(cost) if cost is not None and 0 <= cost < math.inf else _MISSING


def clip(text: object, width: int) -> str:
    line = " ".join(str(text)[: width * 8].split())
    return line if len(line) <= width else f"{line[: width - 1].rstrip()}\N{HORIZONTAL ELLIPSIS}"


def as_text(value: Any, indent: int | None = None) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, indent=indent, default=str)


def content(message: Mapping[str, Any]) -> str:
    """A part that is not text is named. An image's address is never loaded."""
    given = message.get("content") or ""
    if not isinstance(given, list):
        return as_text(given)
    return "\n".join(
        as_text(part.get("text") or f"[{part.get('type')}]" if isinstance(part, dict) else part)
        for part in given
    )


def function_of(made: Any) -> Mapping[str, Any]:
    """Of a tool call or a tool's schema."""
    inner = made.get("function", made) if isinstance(made, dict) else None
    return inner if isinstance(inner, dict) else {}


def invocation(made: Any) -> str:
    """A tool call without its id, which is random."""
    function = function_of(made)
    return f"{function.get('name', 'tool')}({as_text(function.get('arguments', ''))})"


def call_title(call: Call) -> str:
    if call.kind == "tool" and call.tool_calls:
        return str(function_of(call.tool_calls[0]).get("name", "tool"))
    return call.agent


def said(call: Call) -> str:
    asked = [f"\N{RIGHTWARDS ARROW} {invocation(made)}" for made in call.tool_calls if call.kind == "model"]
    return "\n".join(filter(None, [call.output or call.error, *asked]))


def odds(call: Call) -> list[tuple[Any, Any]]:
    options, chances = (call.settings.get(key) for key in ("options", "probabilities"))
    known = isinstance(options, list) and isinstance(chances, list)
    return list(zip(options or (), chances or (), strict=False)) if known else []


def typed_tool_calls(call: Call) -> str:
    """As a form shows them, to be edited."""

    def arguments(given: Any) -> Any:
        try:
            return json.loads(given)
        except (TypeError, ValueError):
            return given

    made = [function_of(one) for one in call.tool_calls if call.kind == "model"]
    listed = [{"name": one.get("name"), "arguments": arguments(one.get("arguments"))} for one in made]
    return json.dumps(listed, ensure_ascii=False, indent=2) if listed else ""


def as_options(names: list[str]) -> list[tuple[str, str]]:
    return [(name, clip(name, 40)) for name in names]


def reward_label(name: str | None) -> str:
    """Without the hash that tells one edit of a reward from the next."""
    return (name or "").partition("@")[0]


def giver(given: Feedback | Preference | Correction) -> str:
    source = given.source
    if not given.name:
        return f"a {source}"
    return given.name if source == "person" else f"the {source} {reward_label(given.name)}"
