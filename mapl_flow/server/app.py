"""The web application: the API, the pages, and the guard around both."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from datetime import timedelta
from functools import partial
from importlib.metadata import version
from pathlib import Path
from shutil import rmtree
from tempfile import TemporaryFile, gettempdir

from fastapi import APIRouter, FastAPI
from prometheus_client import CONTENT_TYPE_LATEST
from sqlalchemy import select
from starlette.exceptions import HTTPException
from starlette.responses import PlainTextResponse, Response

from mapl_flow.core.credentials import remember
from mapl_flow.core.errors import MaplFlowError
from mapl_flow.core.process.threads import DaemonThreads
from mapl_flow.core.records import new_id
from mapl_flow.server.access import Access
from mapl_flow.server.admission import Admission, cannot_keep
from mapl_flow.server.chat_routes import chat_routes
from mapl_flow.server.guard import Guard
from mapl_flow.server.joined_runs import JoinedRuns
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
from mapl_flow.store.patience import PATIENCE, patience

logger = logging.getLogger(__name__)


def create_app(
    served: Served,
    access: Access | None = None,
    max_body: int = MAX_BODY,
    max_requests: int = MAX_REQUESTS,
    shared: Path | None = None,
) -> FastAPI:
    """Without `access` it answers only on loopback, and needs no token.

    `shared` is a folder that it has in common with the server's other workers.
    """
    access, store = access or Access(), served.store
    remember(access.token)
    claims = shared / "runs" if shared else Path(gettempdir(), f"mapl-flow-{new_id()}")
    metrics, traces = Metrics(store, shared and shared / "metrics"), TraceLog(store)
    admission, joined_runs = Admission(store, max_requests, metrics), JoinedRuns(served, claims)
    chores: list[tuple[Callable[[], None], float]] = [
        (partial(_settle, traces, QUIET), 5),
        (served.watch, 2),
        (joined_runs.sweep, 60),
        *[(metrics.share, 1)] * bool(shared),
    ]

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        asyncio.get_running_loop().set_default_executor(DaemonThreads())
        # For what the process before this one left at its death.
        store.writer.wake()
        served.watch()
        metrics.share()
        repeating = [asyncio.create_task(_repeat(*chore)) for chore in chores]
        yield
        for task in repeating:
            task.cancel()
        # Requests that outlasted the grace period have been cancelled, and are storing their runs.
        await admission.emptied()
        await asyncio.to_thread(_settle, traces, timedelta(0))
        await asyncio.to_thread(store.writer.secure)
        metrics.share()
        if not shared:
            rmtree(claims, ignore_errors=True)

    # FastAPI's own documentation pages load scripts from another site.
    app = FastAPI(
        title="mapl-flow", version=version("mapl-flow"), docs_url=None, redoc_url=None, lifespan=lifespan
    )
    app.add_middleware(Guard, access=access, max_body=max_body, metrics=metrics)
    app.include_router(chat_routes(served, joined_runs, admission, metrics))
    app.include_router(run_routes(store))
    app.include_router(trace_routes(traces, admission, metrics))
    app.include_router(_status_routes(store, metrics))
    app.include_router(sign_in_routes(access))
    add_pages(app, served)
    app.add_exception_handler(HTTPException, answer_stray)
    return app


def _status_routes(store: Store, metrics: Metrics) -> APIRouter:
    router = api_router()

    def reach_store() -> None:
        with store.database.transaction() as connection:
            connection.execute(select(1))
        if store.database.file:
            try:
                with TemporaryFile(dir=store.database.file.parent, buffering=0) as probe:
                    probe.write(b"0")
            except OSError as error:
                raise MaplFlowError(f"The store's disk takes no writes: {error.strerror}.") from None

    @router.get("/healthz")
    async def check_health(database: bool = True) -> dict[str, str]:
        """503 if runs cannot be kept, or if the `database` cannot be reached. It needs no token."""
        if store.writer.at_risk:
            raise cannot_keep()
        if database:
            # Not on the routes' pool of threads, all of which may be waiting for the store.
            await asyncio.to_thread(reach_store)
        return {"status": "spooling" if store.writer.outage else "ok"}

    @router.get("/metrics", response_class=PlainTextResponse)
    async def get_metrics() -> Response:
        """In Prometheus's text format."""
        return Response(await asyncio.to_thread(metrics.text), media_type=CONTENT_TYPE_LATEST)

    return router


async def _repeat(chore: Callable[[], None], seconds: float) -> None:
    while True:
        await asyncio.sleep(seconds)
        await asyncio.to_thread(chore)


def _settle(traces: TraceLog, quiet: timedelta) -> None:
    try:
        with patience(PATIENCE):
            traces.settle(quiet)
    except MaplFlowError as error:
        logger.error("Traces are waiting to become runs. %s", error)
