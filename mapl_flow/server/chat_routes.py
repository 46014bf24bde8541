"""/v1/chat/completions, /v1/responses and /v1/models."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Header
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from mapl_flow.core.errors import MaplFlowError
from mapl_flow.core.records import Run, Task
from mapl_flow.server.admission import Admission
from mapl_flow.server.answering import Answering, answering
from mapl_flow.server.chat_request import ChatRequest
from mapl_flow.server.completions import ChatWording
from mapl_flow.server.earlier_turns import refers_back, with_earlier_turns
from mapl_flow.server.exchange import RUN_HEADER, Exchange, Wording
from mapl_flow.server.joined_runs import JoinedRuns
from mapl_flow.server.metrics import Metrics
from mapl_flow.server.refusals import api_router, refusal_of
from mapl_flow.server.responses import ResponseWording
from mapl_flow.server.responses_request import ResponsesRequest
from mapl_flow.server.served import Served
from mapl_flow.store.releases import SHARE
from mapl_flow.teams.team import Team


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


def chat_routes(served: Served, joined_runs: JoinedRuns, admission: Admission, metrics: Metrics) -> APIRouter:
    router, created, writer = api_router(), int(time.time()), served.store.writer

    async def respond(
        request: ChatRequest,
        wording: Callable[[Answering], Wording],
        headers: tuple[str, ...],
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        name, (key, thread, tags) = served.parse(request.model), headers

        def begin(run_id: str, team: Team) -> Answering:
            given = (tag for tag in map(str.strip, tags.split(",")) if not tag.startswith(SHARE))
            listed = tuple(dict.fromkeys(filter(None, [*given, team.share_tag])))
            run = Run(run_id, team.name, Task(""), team.version_name, thread=thread or None, tags=listed)
            return answering(team, name.agent, request, run, writer.offer)

        def keep(run: Run) -> bool:
            metrics.count_run(run)
            # A stream gives its id away early, so that a request to any worker may have joined it.
            return (writer.join if key or request.stream else writer.offer)(run)

        with admission.place():
            try:
                answer = await joined_runs.join(name, key, thread, begin)
            except MaplFlowError as error:
                raise refusal_of(error) from None
            is_noted = admission.expect(answer.run)
            await Exchange(answer, wording(answer), scope, receive, send).complete(keep, is_noted=is_noted)

    answers = {"description": "As OpenAI's. Its id names the run.", "content": {"text/event-stream": {}}}

    @router.post("/v1/chat/completions", responses={200: answers})
    async def complete_chat(
        request: ChatRequest, run: _RunHeader = "", thread: _Thread = "", tags: _Tags = ""
    ) -> Response:
        """Ask a team or one of its agents, and record the run."""
        return _Deferred(partial(respond, request, ChatWording, _as_sent(run, thread, tags)))

    @router.post("/v1/responses", responses={200: answers})
    async def create_response(
        request: ResponsesRequest, run: _RunHeader = "", thread: _Thread = "", tags: _Tags = ""
    ) -> Response:
        """As /v1/chat/completions, in the form of OpenAI's Responses API."""
        run, thread, tags = _as_sent(run, thread, tags)
        if refers_back(request):
            chat, earlier = await asyncio.to_thread(with_earlier_turns, request, served)
            thread = thread or earlier
        else:
            chat = request.as_chat(request.items)
        return _Deferred(partial(respond, chat, partial(ResponseWording, request), (run, thread, tags)))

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


def _as_sent(*headers: str) -> tuple[str, ...]:
    return tuple(map(_decoded, headers))


def _decoded(header: str) -> str:
    """Headers are read as Latin-1, and curl sends UTF-8."""
    try:
        return header.encode("latin-1").decode()
    except UnicodeError:
        return header
