"""The real app under uvicorn, on a loopback port, in a thread."""

import threading
import time
from contextlib import contextmanager

import httpx
import pytest

# httpx's own 5 s are too few on a busy machine. With no connection kept, servers can come and go.
http = httpx.Client(timeout=120, limits=httpx.Limits(max_keepalive_connections=0))


@contextmanager
def serving(store, *teams, grace=60, host="127.0.0.1", token=None, allowed_hosts=(), **limits):
    """Gives the server's URL. `limits` are those of `create_app`. On leaving, it shuts down in full."""
    pytest.importorskip("fastapi")
    from mapl_flow.server.access import Access
    from mapl_flow.server.app import create_app
    from mapl_flow.server.running import Server, listen, url_of
    from mapl_flow.server.served import Served

    served = Served(store, {team.name: team for team in teams})
    app = create_app(served, Access(host, token, allowed_hosts), **limits)
    server = Server(app, lambda: None, grace)
    with listen("127.0.0.1", 0) as listener:
        url = url_of(listener)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        until(lambda: server.started or not thread.is_alive())
        assert server.started
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()


def until(found, seconds=60):
    """The first true value of `found()`."""
    deadline = time.monotonic() + seconds
    while not (value := found()):
        assert time.monotonic() < deadline, "It did not happen."
        time.sleep(0.01)
    return value


def is_closed(url):
    try:
        http.get(f"{url}/healthz")
    except httpx.TransportError:
        return True
    return False
