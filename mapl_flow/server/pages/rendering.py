"""Templates to responses. Every value is escaped, and no template marks one as safe."""

import inspect
import re
from contextvars import ContextVar
from functools import cache
from hashlib import blake2b
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from starlette.responses import HTMLResponse, RedirectResponse, Response

from mapl_flow.core.records import TIE
from mapl_flow.server.pages import wording

STATIC = Path(__file__).with_name("static")
# The `Visit` that is being answered, for what every page shows of it.
visiting: ContextVar[Any] = ContextVar("visiting")
# Control characters are invisible, and a lone surrogate cannot be sent.
_UNSHOWABLE = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff]")


def link(path: str, **query: object) -> str:
    given = {key: value for key, value in query.items() if value not in (None, "")}
    return f"{path}?{urlencode(given, errors='replace')}" if given else path


def redirect(address: str) -> Response:
    return RedirectResponse(address, status_code=303)


def render(template: str, *, status: int = 200, **values: Any) -> Response:
    html = _templates.get_template(template).render(values)
    return HTMLResponse(_UNSHOWABLE.sub("\ufffd", html), status, {"Cache-Control": "no-store"})


@cache
def _static(name: str) -> str:
    """An address that changes with the file, so that a browser can keep it."""
    return f"/static/{name}?{blake2b((STATIC / name).read_bytes(), digest_size=4).hexdigest()}"


_templates = Environment(
    loader=FileSystemLoader(STATIC.with_name("templates")),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.globals.update(link=link, static=_static, tie=TIE, visit=visiting.get)
_templates.filters.update(inspect.getmembers(wording, inspect.isfunction))
