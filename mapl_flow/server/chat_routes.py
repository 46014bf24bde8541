"""/v1/chat/completions and /v1/models."""

import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Header
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from mapl_flow.core.errors import MaplFlowError
from mapl_flow.core.records import Run, Task
from mapl_flow.server.admission import Admission
from mapl_flow.server.answering import answering
from mapl_flow.server.chat_request import ChatRequest
from mapl_flow.server.exchange import RUN_HEADER, Exchange
from mapl_flow.server.joined_runs import JoinedRuns
from mapl_flow.server.metrics import Metrics
from mapl_flow.server.refusals import api_router, refusal_of
from mapl_flow.server.served import Served
from mapl_flow.store.releases import SHARE


def _header(name: str, about: str) -> Any:
    return Header(alias=name, description=about, max_length=500)


_RunHeader = Annotated[str, _header(RUN_HEADER, "A team's requests with the same text here form one run.")]
_Thread = Annotated[str, _header("X-Mapl-Flow-Thread", "The conversation that the run is a turn of.")]
_Tags = Annotated[str, _header("X-Mapl-Flow-Tags", "Tags for the run, with commas between.")]


class _Deferred(Response):
    """A response that decides its own status once it has the connection."""

    def __init__(self, respond: Callable[[Scope, Receive, Send], Awaitable[None]]) -> None:
        super().__init__()
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._respond(scope, receive, send)


def chat_routes(served: Served, admission: Admission, metrics: Metrics) -> APIRouter:
    router, created = api_router(), int(time.time())
    joined_runs, writer = JoinedRuns(served), served.store.writer

    async def respond(
        request: ChatRequest, key: str, thread: str, tags: str, scope: Scope, receive: Receive, send: Send
    ) -> None:
        def keep(run: Run) -> None:
            (writer.join if opened.is_joined else writer.offer)(run)
            metrics.count_run(run)

        name = served.parse(request.model)
        async with AsyncExitStack() as stack:
            stack.enter_context(admission.place())
            try:
                opened, team = await stack.enter_async_context(joined_runs.join(name, key, thread))
            except MaplFlowError as error:
                raise refusal_of(error) from None
            given = (tag for tag in map(str.strip, tags.split(",")) if not tag.startswith(SHARE))
            listed = tuple(dict.fromkeys(filter(None, [*given, team.share_tag])))
            run = Run(opened.id, team.name, Task(""), team.version_name, thread=thread or None, tags=listed)
            answer = answering(team, name.agent, request, run, writer.offer)
            # A joined run's other parts have the same id, and do not depend on this one's end.
            if not opened.is_joined:
                writer.expect(answer.run)
                stack.callback(writer.forget, run.id)
            await Exchange(answer, scope, receive, send).complete(keep)

    answers = {"description": "As OpenAI's. Its id is the run's.", "content": {"text/event-stream": {}}}

    @router.post("/v1/chat/completions", responses={200: answers})
    async def complete_chat(
        request: ChatRequest, run: _RunHeader = "", thread: _Thread = "", tags: _Tags = ""
    ) -> Response:
        """Ask a team or one of its agents, and record the run."""
        return _Deferred(partial(respond, request, _as_sent(run), _as_sent(thread), _as_sent(tags)))

    def described(model: str) -> dict[str, Any]:
        return {"id": model, "object": "model", "created": created, "owned_by": "mapl-flow"}

    @router.get("/v1/models")
    def list_models() -> dict[str, Any]:
        """Each team and agent, at the live version and at every other."""
        return {"object": "list", "data": list(map(described, served.names()))}

    @router.get("/v1/models/{model:path}")
    def get_model(model: str) -> dict[str, Any]:
        served.team(served.parse(model))
        return described(model)

    return router


def _as_sent(header: str) -> str:
    """Headers are read as Latin-1, and curl sends UTF-8."""
    try:
        return header.encode("latin-1").decode()
    except UnicodeError:
        return header
