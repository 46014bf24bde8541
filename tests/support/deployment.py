"""A web app that records, under uvicorn and gunicorn with several workers each. It imports once, and forks.

Arguments: the store's URL, and a listening socket for each server. For each line of input it starts both in a
new process group, prints the group's id, and prints another line when all of that group has ended.
"""

import gc
import os
import signal
import socket
import sys

import psycopg.connection
import uvicorn
from gunicorn.app.base import BaseApplication
from langchain_core.language_models import FakeListChatModel
from langgraph.graph import START, MessagesState, StateGraph

from mapl_flow import Store, record
from mapl_flow.store import outages, writer

WORKERS = 2
URL, UVICORN, GUNICORN = sys.argv[1:]
MODEL = FakeListChatModel(responses=["An answer."])
GRAPH = (
    StateGraph(MessagesState)
    .add_node("reply", lambda state: {"messages": [MODEL.invoke(state["messages"])]})
    .add_edge(START, "reply")
    .compile(name="app")
)


def answer(path):
    """/ asks, and /ID gives a thumb."""
    if run := path.strip("/"):
        store.add_reward(run, 1)
        return run.encode()
    with recording.track() as ids:
        GRAPH.invoke({"messages": ["Hello"]})
    return ids[0].encode()


def wsgi(environ, respond):
    body = answer(environ["PATH_INFO"])
    respond("200 OK", [("Content-Length", str(len(body)))])
    return [body]


async def asgi(scope, _, send):
    body = answer(scope["path"])
    await send(
        {"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"%d" % len(body))]}
    )
    await send({"type": "http.response.body", "body": body})


class Gunicorn(BaseApplication):
    def load_config(self):
        settings = {
            "bind": f"fd://{GUNICORN}",
            "workers": WORKERS,
            # A worker that has only just been forked misses a SIGTERM.
            "graceful_timeout": 5,
            "preload_app": True,
            "loglevel": "error",
        }
        for name, value in (settings | {"control_socket_disable": True}).items():
            self.cfg.set(name, value)

    def load(self):
        return wsgi


def serve():
    if os.fork():
        Gunicorn().run()
    # Uvicorn's own workers would each import everything again.
    for _ in range(WORKERS - 1):
        if not os.fork():
            break
    uvicorn.Server(config).run([socket.socket(fileno=int(UVICORN))])


store = Store(URL)
recording = record(store).start()
answer(answer("/").decode())
store.close()
writer.PATIENCE = outages.PATIENCE = 0.1
# It would wait for 2 seconds at least.
psycopg.connection.timeout_from_conninfo = lambda _: 0.2
config = uvicorn.Config(asgi, lifespan="off", log_level="error")
config.load()
signal.signal(signal.SIGTERM, signal.SIG_DFL)
gc.freeze()
while sys.stdin.readline():
    ended, held = os.pipe()
    if not (group := os.fork()):
        os.setpgid(0, 0)
        serve()
        sys.exit()
    os.setpgid(group, group)
    os.close(held)
    print(group, flush=True)
    os.read(ended, 1)
    os.close(ended)
    os.waitpid(group, 0)
    print("ended", flush=True)
