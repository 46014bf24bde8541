"""Connections to PostgreSQL that give up on a server that has stopped answering."""

import math
import time
from typing import Any, TypeVar

from psycopg import Connection, OperationalError
from psycopg.abc import PQGen
from sqlalchemy import URL, Engine, create_engine, event
from sqlalchemy.engine import ExceptionContext

from mapl_flow.store.patience import patience_or

T = TypeVar("T")

# A slow query is silent too.
SILENT_SECONDS = 300.0
_CONNECT_SECONDS = 10.0
# A machine that has gone without a word is noticed within half a minute.
_KEEPALIVES = {"keepalives_idle": 15, "keepalives_interval": 5, "keepalives_count": 3}


class _SilenceError(OperationalError):
    pass


class _TimedConnection(Connection[Any]):
    """A server that hangs cannot apply a timeout of its own, and its machine still answers keepalives."""

    def wait(self, gen: PQGen[T], *arguments: Any, **options: Any) -> T:
        return super().wait(self._timed(gen), *arguments, **options)

    def _timed(self, steps: PQGen[T]) -> PQGen[T]:
        seconds, heard = patience_or(SILENT_SECONDS), time.monotonic()
        try:
            wanted = next(steps)
            while True:
                if ready := (yield wanted):
                    heard = time.monotonic()
                elif time.monotonic() - heard > seconds:
                    self.pgconn.finish()
                    raise _SilenceError(f"it has not answered for {seconds:g} seconds")
                wanted = steps.send(ready)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]


def server_engine(url: URL) -> Engine:
    engine = create_engine(url, pool_pre_ping=True, max_overflow=-1)

    @event.listens_for(engine, "do_connect")
    def connect(_dialect: Any, _record: Any, arguments: Any, given: dict[str, Any]) -> Connection[Any]:
        seconds = math.ceil(min(patience_or(_CONNECT_SECONDS), _CONNECT_SECONDS))
        # Behind a transaction pooler, a prepared statement would be left on another's connection.
        usual: dict[str, Any] = {"connect_timeout": seconds, "prepare_threshold": None, **_KEEPALIVES}
        return _TimedConnection.connect(*arguments, **usual | given)

    @event.listens_for(engine, "handle_error")
    def wait_only_once(context: ExceptionContext) -> None:
        if context.is_pre_ping and isinstance(context.original_exception, _SilenceError):
            context.is_disconnect = False

    return engine
