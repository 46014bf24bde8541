"""Another model's stream, as the events that the app's own client expects."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from typing import Any

from mapl_flow.runtime.clients.forms.form import Form, Json, cutter
from mapl_flow.runtime.replies import Reply


class Relay:
    """`body_of` gives a reply's body. `on_reply` is given the whole reply, with the lengths of its pieces."""

    def __init__(
        self,
        form: Form,
        request: Json,
        body_of: Callable[[Reply], Json],
        on_reply: Callable[[Reply, list[int]], None],
    ) -> None:
        self._form, self._request, self._body_of, self._on_reply = form, request, body_of, on_reply
        self.sent: list[Json] = []
        self._cuts: list[int] = []

    def read(self, first: Any, chunks: Iterator[Any], end: Callable[[Any], None]) -> Iterator[Json]:
        with _ending(end):
            yield from self._events(first)
            for chunk in chunks:
                yield from self._events(chunk)

    async def aread(
        self, first: Any, chunks: AsyncIterator[Any], end: Callable[[Any], None]
    ) -> AsyncIterator[Json]:
        with _ending(end):
            for event in self._events(first):
                yield event
            async for chunk in chunks:
                for event in self._events(chunk):
                    yield event

    def _events(self, chunk: Any) -> list[Json]:
        """A form makes only whole streams, so each part is taken from one of those."""
        events: list[Json] = []
        if reply := chunk.reply:
            events, texts = self._whole(reply, self._cuts)
            events = events[texts[-1] + 1 :] if self._cuts and texts else events
            self._on_reply(reply, self._cuts)
        elif chunk.text:
            # The first event with text may also open the message.
            events, texts = self._whole(Reply(chunk.text * 2, None), [len(chunk.text)])
            events = [events[texts[1]]] if self._cuts else events[: texts[0] + 1]
            self._cuts.append(len(chunk.text))
        numbered = enumerate(events, len(self.sent))
        events = [one | ({"sequence_number": i} if "sequence_number" in one else {}) for i, one in numbered]
        self.sent += events
        return events

    def _whole(self, reply: Reply, cuts: list[int]) -> tuple[list[Json], list[int]]:
        """Its events, and where those with text are."""
        events = list(self._form.events(self._body_of(reply), self._request, cutter(cuts)))
        return events, [i for i, one in enumerate(events) if self._form.text_in(one)]


@contextmanager
def _ending(end: Callable[[BaseException | None], None]) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        end(None if isinstance(error, GeneratorExit) else error)
        raise
