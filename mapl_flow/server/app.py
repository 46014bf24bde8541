"""The web application: the API, the pages, and the guard around both."""

from collections.abc import Collection
from importlib.metadata import version

from fastapi import FastAPI

from mapl_flow.server.access import Access
from mapl_flow.server.guard import Guard
from mapl_flow.server.pages import add_pages
from mapl_flow.server.served import Served
from mapl_flow.server.sign_in import sign_in_routes


def create_app(
    served: Served,
    *,
    host: str = "127.0.0.1",
    token: str | None = None,
    allowed_hosts: Collection[str] = (),
    max_body: int = 16 * 2**20,
) -> FastAPI:
    """`host` is the address that it will be bound to. Any but loopback needs a token."""
    access = Access(host, token, allowed_hosts)
    # FastAPI's own documentation pages load scripts from another site.
    app = FastAPI(title="mapl-flow", version=version("mapl-flow"), docs_url=None, redoc_url=None)
    app.add_middleware(Guard, access=access, max_body=max_body)
    app.include_router(sign_in_routes(access))
    add_pages(app, served)
    return app
