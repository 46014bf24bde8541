"""The app under uvicorn."""

import errno
import multiprocessing
import os
import socket
from collections.abc import Callable

import uvicorn
from fastapi import FastAPI

from mapl_flow.core.errors import InputError
from mapl_flow.server.limits import GRACE_SECONDS

_BACKLOG = 2048
# Longer than clients and load balancers keep a connection, so that none reuses one as it is closed.
_KEEP_ALIVE_SECONDS = 75


def listen(host: str, port: int) -> socket.socket:
    listener = None
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
        family, kind, protocol, _, address = min(found, key=lambda one: one[0] != socket.AF_INET)
        # asyncio turns off Nagle's delay only on a socket that names its protocol.
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen(_BACKLOG)
    except (OSError, UnicodeError) as error:
        if listener:
            listener.close()
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise InputError(f"Port {port} is in use. Choose another with --port.") from None
        reason = getattr(error, "strerror", None) or "it is no host name"
        raise InputError(
            f"Cannot listen at {host}, port {port}: {reason}. Check --host and --port."
        ) from None
    return listener


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server(uvicorn.Server):
    """After a signal, requests have `grace` seconds to end before they are cancelled."""

    def __init__(self, app: FastAPI, on_ready: Callable[[], None], grace: int = GRACE_SECONDS) -> None:
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            server_header=False,
            lifespan="on",
            ws="none",
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=grace,
        )
        super().__init__(config)
        self._on_ready = on_ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        if self.started:
            self._on_ready()

    async def on_tick(self, counter: int) -> bool:
        """A worker whose parent was killed would keep the port for ever."""
        parent = multiprocessing.parent_process()
        return await super().on_tick(counter) or bool(parent and parent.pid != os.getppid())
