"""The life of a chat request: its work runs while the connection is watched, and its run is always stored."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from mapl_flow.core.records import Run
from mapl_flow.models.streams import Piece, on_this_loop
from mapl_flow.server.answering import Answering
from mapl_flow.server.completions import NO_RETRY, failure
from mapl_flow.server.wire import ApiError, Json

RUN_HEADER = "X-Mapl-Flow-Run"
# Proxies close a connection that is silent for long.
_KEEP_ALIVE, _KEEP_ALIVE_SECONDS = b": working\n\n", 10.0
_OF_A_STREAM = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_NOT_KEPT = "The run could not be stored, so its answer is withheld. The server's log has the cause."
_LEFT, _STOPPED = "The client disconnected.", "The server was stopped."


class Wording(Protocol):
    """One reply in the form of one API: whole, or as the events of a stream."""

    def whole(self, run: Run) -> dict[str, Any]: ...
    def first(self) -> bytes: ...
    def piece(self, piece: Piece) -> bytes: ...
    def last(self, run: Run) -> bytes: ...
    def failed(self, error: ApiError) -> bytes: ...


class Exchange:
    def __init__(
        self, answering: Answering, wording: Wording, scope: Scope, receive: Receive, send: Send
    ) -> None:
        self._answering, self._scope, self._receive, self._send = answering, scope, receive, send
        self._wording = wording
        # Made now, as events are numbered in the order that they are made.
        self._first = wording.first() if answering.request.stream else b""
        self._headers = {RUN_HEADER: answering.run.id, "X-Request-Id": answering.run.id}
        self._streaming = False

    async def complete(self, keep: Callable[[Run], bool], *, is_noted: bool) -> None:
        """No byte, and so no id, is sent before the run would outlive this process.

        It does once it `is_noted`, or once `keep` has taken it. With no note, a stream comes whole.
        """
        streams = self._answering.request.stream
        # None follows the last piece.
        pieces: asyncio.Queue[Piece | None] = asyncio.Queue()
        put = on_this_loop(pieces.put_nowait)
        work = asyncio.create_task(self._answering.play(put if streams and is_noted else None))
        work.add_done_callback(lambda _: put(None))
        # The body has been read, so the only message left is that the client has gone.
        left = asyncio.ensure_future(self._receive())
        left.add_done_callback(lambda _: work.cancel())
        stopped, error = False, None
        try:
            await (self._relay(pieces) if streams and is_noted else pieces.get())
        except asyncio.CancelledError:
            stopped = True
        finally:
            gone = left.done()
            left.cancel()
            with suppress(asyncio.CancelledError):
                await asyncio.wait([work])
            run = self._answering.run
            if work.cancelled() or not work.done():
                run = replace(run, status="cancelled", error=_LEFT if gone else _STOPPED, output="")
            else:
                error = work.exception()
            # With no spool to write to, it waits for the database.
            is_kept = keep(run) if is_noted else await asyncio.to_thread(keep, run)
            self._answering.was_kept(run)
        if gone and not stopped:
            return
        if not is_kept:
            self._headers = NO_RETRY
            await self._fail(ApiError(503, _NOT_KEPT, "store_unavailable"))
        elif run.status == "cancelled":
            headers = None if self._answering.is_repeatable else NO_RETRY
            await self._fail(ApiError(503, _STOPPED, "server_stopped", headers=headers))
        elif run.status != "ok":
            await self._fail(failure(run, error, is_repeatable=self._answering.is_repeatable))
        elif streams:
            await self._write(self._wording.last(run), more=False)
        else:
            reply = Json(self._wording.whole(run), headers=self._headers)
            await reply(self._scope, self._receive, self._send)

    async def _relay(self, pieces: "asyncio.Queue[Piece | None]") -> None:
        """The status is not sent until there is something to say, so that an early error has its own."""
        while True:
            try:
                async with asyncio.timeout(_KEEP_ALIVE_SECONDS):
                    ready = [await pieces.get()]
            except TimeoutError:
                await self._write(_KEEP_ALIVE)
                continue
            ready += [pieces.get_nowait() for _ in range(pieces.qsize())]
            if events := [self._wording.piece(piece) for piece in ready if piece]:
                await self._write(b"".join(events))
            if None in ready:
                return

    async def _fail(self, error: ApiError) -> None:
        if self._streaming:
            await self._write(self._wording.failed(error), more=False)
        else:
            error.headers = {**(error.headers or {}), **self._headers}
            await error.response()(self._scope, self._receive, self._send)

    async def _write(self, body: bytes, *, more: bool = True) -> None:
        if not self._streaming:
            self._streaming, body = True, self._first + body
            headers = Headers(_OF_A_STREAM | self._headers).raw
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._send({"type": "http.response.body", "body": body, "more_body": more})
