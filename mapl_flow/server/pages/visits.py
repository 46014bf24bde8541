"""One request for a page: what it asks, checked, and the page that says what was wrong with it."""

import logging
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass
from urllib.parse import parse_qsl, unquote

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import FileResponse, Response

from mapl_flow.core.errors import InputError, MaplFlowError, suggest
from mapl_flow.core.records import Call, Run
from mapl_flow.server.pages.rendering import STATIC, render
from mapl_flow.server.served import Served
from mapl_flow.store import Store

logger = logging.getLogger(__name__)

NAME_COOKIE = "mapl-flow-name"
LONGEST_NAME = 60
_LONGEST_VALUE = 2_000
_STATIC_TYPES = {"pages.css": "text/css", "pages.js": "text/javascript", "icon.svg": "image/svg+xml"}
_TITLES = {404: "Nothing is here", 409: "Nothing was changed", 429: "The server is busy"}


class RefusalError(InputError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Visit:
    """`values` are those of the query, the form and the path."""

    served: Served
    values: Mapping[str, str]
    cookies: Mapping[str, str]

    @property
    def store(self) -> Store:
        return self.served.store

    @property
    def person(self) -> str | None:
        return unquote(self.cookies.get(NAME_COOKIE, "")).strip()[:LONGEST_NAME] or None

    def get(self, key: str) -> str | None:
        if len(value := self.values.get(key, "")) > _LONGEST_VALUE:
            raise InputError(f'"{key}" is longer than {_LONGEST_VALUE:,} characters. Shorten it.')
        return value or None

    def need(self, key: str) -> str:
        if (value := self.get(key)) is None:
            raise InputError(f'The request has no "{key}". Go back, load the page again, and use its form.')
        return value

    def typed(self, key: str) -> str:
        """A text area's text. A browser sends its line ends as CR LF."""
        return self.values.get(key, "").replace("\r\n", "\n")

    def choice(self, key: str, choices: Collection[str], *, needed: bool = False) -> str | None:
        value = self.need(key) if needed else self.get(key)
        if value is not None and value not in choices:
            raise InputError(f'"{key}" cannot be "{value:.60}". {suggest(value, choices)}')
        return value

    def serial(self, key: str) -> int | None:
        value = self.get(key)
        if value is not None and not (value.isascii() and value.isdigit() and len(value) <= 18):
            raise InputError(f'"{key}" must be a whole number, and not "{value:.60}".')
        return None if value is None else int(value)

    def run(self, run_id: str | None = None) -> Run:
        """By default the one in the path."""
        run_id = run_id or self.need("run")
        try:
            return self.store.run(run_id)
        except InputError:
            raise RefusalError(
                404, f'No run has the id "{run_id:.60}", or several start with it. Look for it under Runs.'
            ) from None

    def call(self, run: Run) -> Call:
        wanted = self.need("call")
        if found := next((call for call in run.calls if call.id == wanted), None):
            return found
        raise RefusalError(404, f'Run {run.id[:8]} has no call "{wanted:.60}". Choose one on its page.')


Page = Callable[[Visit], Response]


def nowhere(visit: Visit) -> Response:
    raise RefusalError(404, "There is no page at this address. Choose one from the bar above.")


def static_file(visit: Visit) -> Response:
    """A request names a key of a table, and never a path."""
    if (name := visit.get("name") or "") not in _STATIC_TYPES:
        return nowhere(visit)
    kept_a_day = {"Cache-Control": "max-age=86400"}
    return FileResponse(STATIC / name, headers=kept_a_day, media_type=_STATIC_TYPES[name])


def endpoint(page: Page, served: Served) -> Callable[[Request], Awaitable[Response]]:
    """Pages read the store and wait for models, so they run off the event loop."""

    def answer(visit: Visit) -> Response:
        try:
            return page(visit)
        except InputError as error:
            status = error.status if isinstance(error, RefusalError) else 400
            return _problem(status, _TITLES.get(status, "That could not be done"), str(error))
        except MaplFlowError as error:
            return _problem(503, "That could not be finished", str(error))
        except Exception:
            logger.exception("A page could not be made.")
            return _problem(500, "This page could not be made", "The server's log has the cause.")

    async def respond(request: Request) -> Response:
        body = await request.body() if request.method == "POST" else b""
        form = dict(parse_qsl(body.decode(errors="replace"), keep_blank_values=True))
        values = {**request.query_params, **form, **request.path_params}
        return await run_in_threadpool(answer, Visit(served, values, request.cookies))

    return respond


def _problem(status: int, title: str, message: str) -> Response:
    return render("problem.html", status=status, title=title, message=message)
