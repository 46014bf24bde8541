"""A reply while it is being written: the pieces that are safe to show, and those as LangChain's chunks."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from langchain_core.messages import AIMessageChunk
from langchain_core.messages.tool import tool_call_chunk
from langchain_core.outputs import ChatGenerationChunk
from pydantic import Field, InstanceOf

from mapl_flow.runtime.replies import Reply, to_generation

_OPEN, _CLOSE = "<think>", "</think>"


@dataclass(frozen=True)
class Piece:
    output: str = ""
    reasoning: str = ""


# It is called on the thread of the engine or of the providers, and must not block.
OnPiece = Callable[[Piece], None]


class Splitter:
    """Turns a model's raw text into pieces that add up to its reply's `reasoning` and `output`.

    Text that may yet become a tag is held back.
    """

    def __init__(self, on_piece: OnPiece) -> None:
        self._on_piece = on_piece
        self._output = self._reasoning = 0
        self.restart()

    def restart(self) -> None:
        """Forget what an attempt that failed had held back."""
        self._held, self._after_tag = "", False
        # None until it is known whether the text opens with reasoning.
        self._thinking: bool | None = None

    @property
    def started(self) -> bool:
        return bool(self._output or self._reasoning)

    def add(self, text: str) -> None:
        self._held += text
        if self._thinking is None:
            if _OPEN.startswith(start := self._held.lstrip()):
                return
            self._thinking = start.startswith(_OPEN)
            self._after_tag = self._thinking or bool(self._reasoning)
            self._held = start.removeprefix(_OPEN) if self._thinking else self._held
        if self._after_tag:
            self._held = self._held.lstrip()
        safe = self._held[: _first(_CLOSE, self._held) if self._thinking else None].rstrip()
        self._held, self._after_tag = self._held[len(safe) :], self._after_tag and not safe
        self.send(Piece(reasoning=safe) if self._thinking else Piece(safe))
        if self._thinking and (rest := self._held.lstrip()).startswith(_CLOSE):
            self._held, self._thinking, self._after_tag = "", False, True
            self.add(rest.removeprefix(_CLOSE))

    def send(self, piece: Piece) -> None:
        if piece.output or piece.reasoning:
            self._output += len(piece.output)
            self._reasoning += len(piece.reasoning)
            self._on_piece(piece)

    def finish(self, reply: Reply) -> None:
        self.send(Piece(reply.output[self._output :], (reply.reasoning or "")[self._reasoning :]))


def _first(mark: str, text: str) -> int:
    """Where `mark` stands in `text`, or could if the text went on."""
    if (found := text.find(mark)) >= 0:
        return found
    starts = range(max(len(text) - len(mark), 0), len(text))
    return next((i for i in starts if mark.startswith(text[i:])), len(text))


def on_this_loop(take: Callable[[Any], None]) -> Callable[[Any], None]:
    """`take`, for any thread to call."""
    loop = asyncio.get_running_loop()

    def put(item: Any) -> None:
        # The reader's loop may have closed, which must not fail the others in an engine's batch.
        with suppress(RuntimeError):
            loop.call_soon_threadsafe(take, item)

    return put


class ReplyChunk(ChatGenerationChunk):
    """The last of a stream has the reply, and so has their sum, which is what the recorder is given."""

    reply: InstanceOf[Reply] | None = Field(default=None, exclude=True, repr=False)

    def __add__(self, other: ChatGenerationChunk | list[ChatGenerationChunk]) -> "ReplyChunk":
        last = [self, *other][-1] if isinstance(other, list) else other
        return ReplyChunk(message=super().__add__(other).message, reply=getattr(last, "reply", None))


def to_chunk(part: Piece | Reply) -> ReplyChunk:
    if isinstance(part, Piece):
        extras = {"reasoning_content": part.reasoning} if part.reasoning else {}
        return ReplyChunk(message=AIMessageChunk(content=part.output, additional_kwargs=extras))
    whole: Any = to_generation(part, part.model or "").message
    calls = [
        tool_call_chunk(name=c["function"]["name"], args=c["function"]["arguments"], id=c["id"], index=i)
        for i, c in enumerate(part.tool_calls)
    ]
    message = AIMessageChunk(
        content="",
        additional_kwargs=part.signed,
        tool_call_chunks=calls,
        usage_metadata=whole.usage_metadata,
        response_metadata=whole.response_metadata,
        chunk_position="last",
    )
    return ReplyChunk(message=message, reply=part)
