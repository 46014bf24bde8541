"""One request for a page: what it asks, checked, and the page that says what was wrong with it."""

import logging
import os
import re
import secrets
import shlex
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import FileResponse, Response

from mapl_flow.core.errors import InputError, MaplFlowError, suggest
from mapl_flow.core.records import Call, Run
from mapl_flow.server.pages.rendering import STATIC, render, visiting
from mapl_flow.server.served import Served
from mapl_flow.store import Store

logger = logging.getLogger(__name__)

NAME_COOKIE = "mapl-flow-name"
GIVER_COOKIE = "mapl-flow-giver"
# How the name of each cookie that stands for a token starts.
TOKEN_COOKIES = "mapl_flow_"
LONGEST_NAME = 60
_YEAR = 365 * 24 * 3600
_LONGEST_VALUE = 2_000
_STATIC_TYPES = {"pages.css": "text/css", "pages.js": "text/javascript", "icon.svg": "image/svg+xml"}
# The fields of forms that people type into.
_TYPED = {
    "text": "Your answer",
    "tool_calls": "Your tool calls",
    "comment": "Your comment",
    "name": "Your name",
}
_TITLES = {404: "Nothing is here", 409: "Nothing was changed", 429: "The server is busy"}


class RefusalError(InputError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Visit:
    """`values` are those of the query, the form and the path.

    `giver` stands for the browser, so that people with no name, or with the same, are told apart.
    """

    served: Served
    values: Mapping[str, str]
    cookies: Mapping[str, str]
    giver: str

    @property
    def store(self) -> Store:
        return self.served.store

    @property
    def person(self) -> str | None:
        return unquote(self.cookies.get(NAME_COOKIE, "")).strip()[:LONGEST_NAME] or None

    @property
    def is_signed_in(self) -> bool:
        return any(name.startswith(TOKEN_COOKIES) for name in self.cookies)

    def commands(self, lines: str, team: str | None = None) -> str:
        """As they work if pasted: with the served team's file, and on this server's store."""
        teams, database = self.served.teams, self.store.database
        own = teams.get(team) if team else next(iter(teams.values())) if len(teams) == 1 else None
        file = shlex.quote(str(own.source[0])) if own and own.source else "TEAM"
        is_usual = (
            database.file == Path(".mapl-flow/store.db").resolve() and "MAPL_FLOW_STORE" not in os.environ
        )
        # A URL can hold a password, which its name hides.
        where = (
            "" if is_usual else f" --store {'URL' if '***' in database.name else shlex.quote(database.name)}"
        )
        named = (
            re.sub(r"^([\w -]+? )TEAM\b", lambda found: found[1] + file, line) for line in lines.split("\n")
        )
        return "\n".join(line + where * (not line.startswith("mapl-flow init")) for line in named)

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


def new_giver() -> str:
    return secrets.token_hex(6)


def remember(response: Response, cookie: str, value: str) -> None:
    response.set_cookie(cookie, value, _YEAR, path="/ui", httponly=True, samesite="lax")


def endpoint(page: Page, served: Served) -> Callable[[Request], Awaitable[Response]]:
    """Pages read the store and wait for models, so they run off the event loop."""

    def answer(visit: Visit, request: Request, form: Mapping[str, str]) -> Response:
        visiting.set(visit)
        try:
            return page(visit)
        except InputError as error:
            status = error.status if isinstance(error, RefusalError) else 400
            title, message = _TITLES.get(status, "That could not be done"), str(error)
        except MaplFlowError as error:
            status, title, message = 503, "That could not be finished", str(error)
        except Exception:
            logger.exception("A page could not be made.")
            status, title, message = 500, "This page could not be made", "The server's log has the cause."
        came_from = urlsplit(request.headers.get("referer", "").replace("[", "").replace("]", ""))
        return render(
            "problem.html",
            status=status,
            title=title,
            message=message,
            sent=form,
            typed={name: words for name, words in _TYPED.items() if form.get(name)},
            action=quote(request.scope["path"]),
            back=f"{came_from.path}?{came_from.query}".rstrip("?")
            if came_from.path.startswith("/ui/")
            else None,
        )

    async def respond(request: Request) -> Response:
        body = await request.body() if request.method == "POST" else b""
        form = dict(parse_qsl(body.decode(errors="replace"), keep_blank_values=True))
        values = {**request.query_params, **form, **request.path_params}
        known = re.fullmatch("[0-9a-f]{12}", request.cookies.get(GIVER_COOKIE, ""))
        visit = Visit(served, values, request.cookies, known[0] if known else new_giver())
        response = await run_in_threadpool(answer, visit, request, form)
        # Elsewhere a browser does not send the cookie, and would be given a new one.
        if not known and request.scope["path"].startswith("/ui/"):
            remember(response, GIVER_COOKIE, visit.giver)
        return response

    return respond
