"""What a convention can say about a span."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from mapl_flow.core.records import Message

Kind = Literal["model", "tool", "agent"]


@dataclass(frozen=True)
class Reading:
    """A span's part in its run. The input and the output are as they were logged."""

    kind: Kind | None = None
    agent: str | None = None
    input: Any = None
    output: Any = None
    # LangChain's, which names the graph's node and the thread.
    metadata: Mapping[str, Any] = field(default_factory=dict)
    tool: str | None = None
    tool_call_id: str | None = None
    # The agent that a hand-off goes to.
    target: str | None = None
    workflow: str | None = None
    thread: str | None = None
    tags: tuple[str, ...] = ()


@dataclass(frozen=True)
class Exchange:
    """What was sent to a model, and what came back."""

    messages: tuple[Message, ...] = ()
    answer: Message | None = None
    finish_reason: str | None = None
    tools: tuple[dict[str, Any], ...] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    model: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cost: float | None = None
    # The messages were logged as one text, without their tool calls.
    is_transcript: bool | None = None
    # The provider had earlier messages, which the request only points to.
    is_partial: bool | None = None


_Record = TypeVar("_Record", Reading, Exchange)


def merged(kind: type[_Record], records: Iterable[_Record]) -> _Record:
    """Each field from the first record that has it."""
    fields: dict[str, Any] = {}
    for record in records:
        fields = {key: value for key, value in vars(record).items() if value not in (None, (), {})} | fields
    return kind(**fields)
