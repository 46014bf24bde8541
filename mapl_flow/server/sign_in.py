"""The form at which a browser trades the token for a cookie."""

import re
from html import escape
from urllib.parse import parse_qs

from fastapi import APIRouter, Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from mapl_flow.server.access import Access
from mapl_flow.server.pages.visits import GIVER_COOKIE, NAME_COOKIE, TOKEN_COOKIES

SIGN_IN = "/sign-in"
SIGN_OUT = "/sign-out"
STYLE = "/sign-in.css"

_OWN_PAGE = re.compile(r"/(ui/[!-~]*|\?[!-~]*)?")
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Sign in · mapl-flow</title>
<link rel="icon" href="data:,">
<link rel="stylesheet" href="{style}">
<main>
<h1>mapl-flow</h1>
<form method="post" action="{action}">
<input type="hidden" name="next" value="{next}">
<input name="user" value="mapl-flow" autocomplete="username" hidden>
<label for="token">Token</label>
<input id="token" name="token" type="password" autocomplete="current-password" required autofocus>
<button>Sign in</button>
</form>
<p role="status">{note}</p>
</main>
</html>
"""
_CSS = """:root { color-scheme: light dark; font: 16px/1.5 system-ui, sans-serif }
main { max-width: 22rem; margin: 20vh auto 0; padding: 0 1rem }
form { display: grid; gap: .5rem }
input, button { font: inherit; padding: .4rem .6rem }
"""


def form(then: str, note: str = "It is the server's --token, or its MAPL_FLOW_TOKEN.") -> Response:
    page = _PAGE.format(style=STYLE, action=SIGN_IN, next=escape(then), note=escape(note))
    return HTMLResponse(page, 401, {"WWW-Authenticate": "Bearer"})


def sign_in_routes(access: Access) -> APIRouter:
    router = APIRouter(include_in_schema=False)

    @router.get(STYLE)
    async def style() -> Response:
        return Response(_CSS, media_type="text/css")

    @router.get(SIGN_IN)
    async def ask(request: Request) -> Response:
        return RedirectResponse("/", 303) if access.admits(request) else form("/")

    @router.post(SIGN_IN)
    async def sign_in(request: Request) -> Response:
        given = parse_qs((await request.body()).decode(errors="replace"))
        then = given.get("next", ["/"])[0]
        then = then if _OWN_PAGE.fullmatch(then) else "/"
        if not access.is_token(given.get("token", [""])[0]):
            return form(then, "That is not this server's token.")
        response = RedirectResponse(then, 303)
        secure = request.url.scheme == "https" or request.headers.get("origin", "").startswith("https:")
        response.set_cookie(*access.cookie, httponly=True, samesite="strict", secure=secure)
        return response

    @router.post(SIGN_OUT)
    async def sign_out(request: Request) -> Response:
        """The next person at this browser is somebody else, for each server on this host."""
        response = RedirectResponse("/", 303)
        for cookie in (name for name in request.cookies if name.startswith(TOKEN_COOKIES)):
            response.delete_cookie(cookie)
        for cookie in (NAME_COOKIE, GIVER_COOKIE):
            response.delete_cookie(cookie, path="/ui")
        return response

    return router
