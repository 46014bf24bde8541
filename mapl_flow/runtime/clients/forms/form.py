"""What each provider's form of requests and replies can be turned into, and made from."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

from mapl_flow.core.records import Message
from mapl_flow.runtime.replies import Reply

Json = dict[str, Any]
# Parts a text as its stream did.
Cut = Callable[[str], Iterable[str]]


class Form(Protocol):
    """A module. A reply's `body` is what the provider sends if it does not stream."""

    # The key of a call's `raw` under which its body is kept.
    NAME: str
    # The keys of a request that hold its prompt.
    PROMPT: tuple[str, ...]

    def question(self, request: Json) -> Json:
        """The request as one for a chat completion."""

    def request_for(self, messages: Sequence[Message]) -> Json:
        """The keys of a request that send these messages."""

    def reply(self, body: Json) -> Reply:
        """It has no finish reason if its stream did not end."""

    def body(self, reply: Reply, model: str, key: str) -> Json:
        """`key` is for its ids."""

    def joined(self, events: Sequence[Json]) -> Json:
        """The body, as far as the events go."""

    def text_in(self, event: Json) -> str | None: ...

    def events(self, body: Json, request: Json, cut: Cut) -> Iterator[Json]: ...


def cutter(lengths: Sequence[int]) -> Cut:
    """A node that stops reading at some piece must stop there again."""
    left = iter(lengths)

    def cut(text: str) -> Iterator[str]:
        start = 0
        while start < len(text):
            end = start + next(left, len(text))
            yield text[start:end]
            start = end

    return cut


def given(part: Json) -> Json:
    return {key: value for key, value in part.items() if value is not None}


def text_of(content: Any) -> str:
    if isinstance(content, list):
        return "".join(part.get("text") or "" for part in content)
    return content or ""


def as_function(tool: Json, schema: str) -> Json:
    """A tool that the provider runs has no schema, and stays as it is."""
    if schema not in tool:
        return tool
    own = {"name": tool["name"], "description": tool.get("description"), "parameters": tool[schema]}
    return {"type": "function", "function": given(own)}
