"""Tool calls and literals read from a model's text. Nothing here runs that text, raises or warns."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

# Keeps a model that is stuck on "[[[[" from costing quadratic time, or the stack.
MAX_DEPTH = 32

_STRING = r""""(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+\'"""
_START = re.compile(r"""\b(?P<name>[^\W\d][\w.]{0,200}+)\(|\{(?=\s*["'])""")
_OBJECT = re.compile(r"""\{(?=\s*["'])""")
_KEYWORD = re.compile(r"(?:\s++#.*+)*+\s*+([^\W\d]\w*)\s*=(?!=)")
_NO_ARGUMENTS = re.compile(r"\s*\)")
_MENTION = re.compile(r"(?<=`)[\w.]++\((?:\.\.\.)?\)`(?!`)")
# Only where the call goes on below, so that a "#" in a call of one line does not hide its end.
_COMMENT = r"(?<![^\s,(])#.*+(?=\n(?:[\s)\]}]|\w+ *=|\Z))"
_STRING_OR_COMMENT = re.compile(rf"({_STRING})|{_COMMENT}")
_MARK = re.compile(rf"{_STRING}|{_COMMENT}|[()\[\]{{}},]")
_TOKEN = re.compile(
    rf"(?P<string>{_STRING})|(?P<number>[-+]?\.?\d[\d_.]*(?:[eE][-+]?\d+)?)|\w+|[()]|,(?=\s*[)\]}}])"
)
_AS_JSON = {"True": "true", "False": "false", "None": "null", "(": "[", ")": "]", ",": ""}


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: Mapping[str, Any]


@dataclass(frozen=True)
class Unreadable:
    """Stands for a value that could not be read. It matches nothing, but its call still earns its name."""

    text: str


def parse_calls(
    text: str,
    is_known: Callable[[str], bool] = lambda name: False,
    needs_no_arguments: Callable[[str], bool] = lambda name: False,
) -> list[ToolCall]:
    """The Python-style and JSON calls in `text`, in order.

    "f(x)" and "call(s)" may be prose, so a call that starts without a keyword counts only if its name
    `is_known`. The same goes for a JSON object with a name and no arguments. "`f()`" in backticks is how
    prose names a function, so it counts only if that `needs_no_arguments`.
    """
    calls = []
    position = 0
    while start := _START.search(text, position):
        position = start.end()
        if name := start["name"]:
            if _MENTION.match(text, start.start()) and not needs_no_arguments(name):
                continue
            if _KEYWORD.match(text, position) or _NO_ARGUMENTS.match(text, position) or is_known(name):
                arguments, position = _python_arguments(text, position)
                calls.append(ToolCall(name, arguments))
        elif (bounds := _bounds(text, position)) and isinstance(
            value := _value(text[start.start() : bounds[-1]]), dict
        ):
            call = from_mapping(value)
            if call and ("arguments" in value or "parameters" in value or is_known(call.name)):
                calls.append(call)
                position = bounds[-1]
    return calls


def parse_objects(text: str) -> Iterator[dict[str, Any]]:
    """Each complete JSON object or Python dictionary in `text`, and then those inside it."""
    for start in _OBJECT.finditer(text):
        bounds = _bounds(text, start.end())
        if bounds and isinstance(value := _value(text[start.start() : bounds[-1]]), dict):
            yield value


def from_mapping(value: Mapping[str, Any]) -> ToolCall | None:
    """A call from `{"name": ..., "arguments": ...}`, bare or under "function" as OpenAI has it."""
    if isinstance(value.get("function"), Mapping):
        value = value["function"]
    if not isinstance(value.get("name"), str):
        return None
    given = value.get("arguments", value.get("parameters")) or {}
    arguments = _value(given) if isinstance(given, str) else given
    return ToolCall(value["name"], arguments if isinstance(arguments, dict) else {"": Unreadable(str(given))})


def _python_arguments(text: str, start: int) -> tuple[dict[str, Any], int]:
    """The arguments that begin at `start`, and where their call ends."""
    bounds = _bounds(text, start)
    if not bounds:
        # An open call takes only its own line, so that the calls below it still count.
        line = text[start:].partition("\n")[0]
        return {"": Unreadable(line)}, start + len(line)
    arguments: dict[str, Any] = {}
    for index, end in enumerate(bounds):
        piece, start = _without_comments(text[start : end - 1]), end
        keyword = _KEYWORD.match(piece)
        if keyword and keyword[1] not in arguments:
            arguments[keyword[1]] = _value(piece[keyword.end() :])
        elif piece.strip():
            arguments[str(index)] = Unreadable(piece.strip())
    return arguments, bounds[-1]


def _bounds(text: str, start: int) -> list[int]:
    """Within the bracket that opened before `start`, the position after each comma and after its close.

    Empty if it never closes.
    """
    depth = 1
    bounds: list[int] = []
    for mark in _MARK.finditer(text, start):
        depth += (mark[0] in "([{") - (mark[0] in ")]}")
        if depth == 0:
            return [*bounds, mark.end()]
        if depth > MAX_DEPTH:
            break
        if depth == 1 and mark[0] == ",":
            bounds.append(mark.end())
    return []


def _value(source: str) -> Any:
    """A JSON or Python literal.

    It is respelled as JSON because `ast.parse` warns about text such as "\\d", and warnings cannot be
    silenced for one thread alone.
    """
    try:
        if _bounds(source + ")", 0):
            return json.loads(_TOKEN.sub(_as_json, _without_comments(source)), strict=False)
    except (ValueError, RecursionError):
        pass
    return Unreadable(source.strip())


def _without_comments(source: str) -> str:
    return _STRING_OR_COMMENT.sub(r"\1", source)


def _as_json(token: re.Match[str]) -> str:
    text = token[0]
    if token["string"]:
        return '"' + re.sub(r'\\u[0-9a-fA-F]{4}|\\.|"', _json_escape, text[1:-1]) + '"'
    if token["number"]:
        return json.dumps(float(text) if re.search("[.eE]", text) else int(text))
    # As in BFCL, a bare word stands for that string.
    return text if text in ("true", "false", "null") else _AS_JSON.get(text, json.dumps(text))


def _json_escape(escape: re.Match[str]) -> str:
    text = escape[0]
    if text == "\\'":
        return "'"
    return text if len(text) == 6 or text[1:] in list('"\\/bfnrt') else "\\" + text
