"""A model's text as reasoning, answer and tool calls, by transformers' response parser."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from mapl_flow.models.engine.turns.template import Tools

_BROKEN_CALL = (ValueError, KeyError, TypeError, RecursionError)


class Reading:
    """It takes the text in pieces. What it has of the reasoning and of the answer only ever grows."""

    def __init__(self, fields: Mapping[str, Any], tools: Tools) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        own = {name: one for name, one in fields.items() if tools or not _is_calls(name)}
        # The anchor finds the turn in a prompt, and this is given no prompt.
        self._parser = ResponseParser({"start_anchor": "\0", "fields": own}, prefix="", tools=list(tools))
        self._thoughts: list[str] = []
        self._output = ""
        self._has_calls = self._within_call = False
        self.calls: list[tuple[str, Any]] = []

    @property
    def reasoning(self) -> str | None:
        return "\n".join(filter(None, map(str.strip, self._thoughts))) if self._thoughts else None

    @property
    def output(self) -> str:
        text = self._output.lstrip() if self._thoughts else self._output
        return text.rstrip() if self._has_calls else text

    def add(self, text: str) -> None:
        """For a stream, a character at a time. It ends at the first call, which may turn out to be text."""
        with suppress(*_BROKEN_CALL):
            if not self._has_calls:
                self._take(self._parser.feed(text))

    def is_within_call(self, text: str) -> bool:
        """The parser ends a call at the end of the text. With more to come, it waits for the tag."""
        self._take(self._parser.feed(text + "\0"))
        return self._within_call

    def whole(self, text: str) -> "Reading":
        self._take([*self._parser.feed(text), *self._parser.finalize()[1]])
        return self

    def _take(self, events: list[dict[str, Any]]) -> None:
        """The parser's own message keeps only the last stretch of an answer that a call interrupts."""
        for event in events:
            name, kind = event["field"], event["type"]
            if _is_calls(name):
                self._has_calls, self._within_call = True, kind != "region_close"
                if not self._within_call:
                    made = event["value"] if isinstance(event["value"], list) else [event["value"]]
                    self.calls += [_named(one["function"]) for one in made]
            elif name == "content":
                self._output += event.get("text", "")
            elif kind == "region_open":
                self._thoughts.append("")
            else:
                self._thoughts[-1] += event.get("text", "")


def read(text: str, fields: Mapping[str, Any], tools: Tools, *, finished: bool) -> Reading:
    """If a call is broken or was cut off, the reply has no calls, and they stay in its text."""
    with suppress(*_BROKEN_CALL):
        if tools and (finished or not Reading(fields, tools).is_within_call(text)):
            return Reading(fields, tools).whole(text)
    return Reading(fields, ()).whole(text)


def _is_calls(field: str) -> bool:
    return field.endswith("calls")


def _named(function: Mapping[str, Any]) -> tuple[str, Any]:
    return str(function["name"]), function.get("arguments") or {}
