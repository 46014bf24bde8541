"""What every request passes through before a route sees it, and every response on its way out."""

import logging
import time

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mapl_flow.core.errors import describe
from mapl_flow.server import sign_in
from mapl_flow.server.access import Access
from mapl_flow.server.bodies import read_body
from mapl_flow.server.metrics import Metrics
from mapl_flow.server.wire import ApiError

logger = logging.getLogger(__name__)

_POLICY = (
    b"default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    b"form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
_HEADERS = (
    (b"content-security-policy", _POLICY),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"same-origin"),
    (b"cross-origin-resource-policy", b"same-origin"),
)
_SAFE_METHODS = ("GET", "HEAD", "OPTIONS")
# As nginx has it.
_CLIENT_LEFT = 499
_PUBLIC = ("/healthz", sign_in.SIGN_IN, sign_in.STYLE)
_PUBLIC_BODY = 2**14


class Guard:
    def __init__(self, app: ASGIApp, access: Access, max_body: int, metrics: Metrics) -> None:
        self._app, self._access, self._max_body, self._metrics = app, access, max_body, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        status, began = None, time.perf_counter()

        async def send_guarded(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status, message["headers"] = message["status"], [*message.get("headers", ()), *_HEADERS]
            await send(message)

        try:
            await self._pass(Request(scope, receive), send_guarded)
        except ClientDisconnect:
            return
        except ApiError as error:
            await error.response()(scope, receive, send_guarded)
        except Exception as error:
            logger.exception("%s %s failed. %s", scope["method"], scope["path"], describe(error))
            if status is None:
                failure = ApiError(500, "The server failed. Its log has the cause.", "internal_error")
                await failure.response()(scope, receive, send_guarded)
        finally:
            route = getattr(scope.get("route"), "path", "other")
            self._metrics.count_request(route, status or _CLIENT_LEFT, time.perf_counter() - began)

    async def _pass(self, request: Request, send: Send) -> None:
        self._access.check_host(request)
        if request.method not in _SAFE_METHODS:
            self._access.check_origin(request)
        public = request.scope["path"] in _PUBLIC
        if not public and not self._access.admits(request):
            await _unauthorized(request)(request.scope, request.receive, send)
            return
        body = await read_body(request, _PUBLIC_BODY if public else self._max_body)
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def receive() -> Message:
            return unread.pop() if unread else await request.receive()

        await self._app(request.scope, receive, send)


def _unauthorized(request: Request) -> Response:
    path, query = request.scope["path"], request.scope["query_string"].decode(errors="replace")
    if path == "/" or path.startswith("/ui/"):
        return sign_in.form(f"{path}?{query}".removesuffix("?") if request.method == "GET" else "/")
    message = "Give the server's token as the API key, in the header Authorization: Bearer TOKEN."
    return ApiError(401, message, "invalid_api_key", headers={"WWW-Authenticate": "Bearer"}).response()
