"""The web application: the API, the pages, and the guard around both."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta
from importlib.metadata import version

from fastapi import APIRouter, FastAPI
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.responses import PlainTextResponse, Response

from mapl_flow.core.credentials import remember
from mapl_flow.core.errors import MaplFlowError
from mapl_flow.core.process.threads import DaemonThreads
from mapl_flow.server.access import Access
from mapl_flow.server.admission import Admission
from mapl_flow.server.chat_routes import chat_routes
from mapl_flow.server.guard import Guard
from mapl_flow.server.limits import MAX_BODY, MAX_REQUESTS
from mapl_flow.server.metrics import Metrics
from mapl_flow.server.pages import add_pages
from mapl_flow.server.refusals import answer_stray, api_router
from mapl_flow.server.run_routes import run_routes
from mapl_flow.server.served import Served
from mapl_flow.server.sign_in import sign_in_routes
from mapl_flow.server.trace_log import QUIET, TraceLog
from mapl_flow.server.trace_routes import trace_routes
from mapl_flow.store import Store

logger = logging.getLogger(__name__)

_SETTLE_SECONDS = 5


def create_app(
    served: Served, access: Access | None = None, max_body: int = MAX_BODY, max_requests: int = MAX_REQUESTS
) -> FastAPI:
    """Without `access` it answers only on loopback, and needs no token."""
    access, store = access or Access(), served.store
    remember(access.token)
    metrics, traces = Metrics(store), TraceLog(store)
    admission = Admission(store, max_requests, metrics)

    async def keep_settling() -> None:
        while True:
            await asyncio.sleep(_SETTLE_SECONDS)
            await _settle(traces, QUIET)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        asyncio.get_running_loop().set_default_executor(DaemonThreads())
        settling = asyncio.create_task(keep_settling())
        yield
        settling.cancel()
        # Requests that outlasted the grace period have been cancelled, and are storing their runs.
        await admission.emptied()
        await _settle(traces, timedelta(0))
        await asyncio.to_thread(store.writer.secure)

    # FastAPI's own documentation pages load scripts from another site.
    app = FastAPI(
        title="mapl-flow", version=version("mapl-flow"), docs_url=None, redoc_url=None, lifespan=lifespan
    )
    app.add_middleware(Guard, access=access, max_body=max_body, metrics=metrics)
    app.include_router(chat_routes(served, admission, metrics))
    app.include_router(run_routes(store))
    app.include_router(trace_routes(traces, admission, metrics))
    app.include_router(_status_routes(store, metrics))
    app.include_router(sign_in_routes(access))
    add_pages(app, served)
    app.add_exception_handler(HTTPException, answer_stray)
    return app


def _status_routes(store: Store, metrics: Metrics) -> APIRouter:
    router = api_router()

    @router.get("/healthz")
    def check_health() -> dict[str, str]:
        """503 if the store cannot be reached. It needs no token."""
        with store.database.transaction():
            return {"status": "ok"}

    @router.get("/metrics", response_class=PlainTextResponse)
    async def get_metrics() -> Response:
        """In Prometheus's text format."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return router


async def _settle(traces: TraceLog, quiet: timedelta) -> None:
    try:
        await asyncio.to_thread(traces.settle, quiet)
    except MaplFlowError as error:
        logger.error("Traces are waiting to become runs. %s", error)
