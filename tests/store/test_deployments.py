"""Real servers that are stopped and killed under load, and a real pooler in front of the database."""

import http.client
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
from sqlalchemy import make_url

import outages
from mapl_flow import Store, delete_runs
from outages import ask, only_postgresql, until


class Load:
    """Clients that ask, and rate each answer at once. They note what they were promised."""

    def __init__(self, port):
        self.runs, self.rated, self.refused = [], [], []
        self._port, self.is_over = port, False

    def _get(self, path):
        client = http.client.HTTPConnection("127.0.0.1", self._port, timeout=60)
        try:
            client.request("GET", path)
            reply = client.getresponse()
            if reply.status != 200:
                self.refused.append(reply.read())
                raise OSError
            return reply.read().decode()
        finally:
            client.close()

    def keep_asking(self):
        while not self.is_over:
            with suppress(OSError, http.client.HTTPException):
                self.runs.append(run := self._get("/"))
                self.rated.append(self._get(f"/{run}"))


@contextmanager
def locked(url):
    with Store(url) as other, other.database.transaction(write=True, alone=True):
        yield


@contextmanager
def hung(fault):
    fault.hang()
    yield
    fault.restore()


def test_nothing_that_was_answered_is_lost_to_sigterm_or_sigkill(fault, url):
    """Uvicorn and gunicorn, side by side, each meet 10 of each signal on each database.

    Two in five come while the store is stuck.
    """
    draw, listeners = random.Random(0), [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
    loads, sockets = [Load(one.getsockname()[1]) for one in listeners], [one.fileno() for one in listeners]
    program = [sys.executable, Path(outages.__file__).with_name("deployment.py"), fault.url]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}

    def wait_for(more):
        goals = {load: len(load.rated) + more for load in loads}
        until(lambda: all(len(load.rated) >= goal or load.refused for load, goal in goals.items()))

    with subprocess.Popen([*program, *map(str, sockets)], pass_fds=sockets, **pipes) as parent:
        for listener in listeners:
            listener.close()
        for load in loads * 3:
            threading.Thread(target=load.keep_asking, daemon=True).start()
        group = None
        try:
            for turn, ending in enumerate([signal.SIGTERM, signal.SIGKILL] * 10):
                parent.stdin.write("start\n")
                group = int(parent.stdout.readline())
                wait_for(draw.randint(1, 3))
                with ExitStack() as faults:
                    if turn % 5 < 2:
                        faults.enter_context(hung(fault) if turn % 5 else locked(url))
                        wait_for(draw.randint(3, 6))
                    os.killpg(group, ending)
                    assert parent.stdout.readline() == "ended\n"
                group = None
        finally:
            for load in loads:
                load.is_over = True
            if group:
                os.killpg(group, signal.SIGKILL)
    runs = {run.id: run for run in fault.store.runs()}
    # Another process would have counted a loss, but its file stays.
    assert not (fault.store.waiting_feedback() or list(fault.store.writer.spool.entries()))
    for load in loads:
        assert load.refused == [] and len(load.rated) > 50
        assert {(runs[one].status, len(runs[one].calls)) for one in load.runs} == {("ok", 1)}
        assert {(runs[one].reward, len(runs[one].feedback)) for one in load.rated} == {(1, 1)}


@pytest.fixture
def pooled(url):
    """The URL of a PgBouncer in transaction mode, whose clients take turns on its two connections."""
    if not (program := shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")):
        assert "CI" not in os.environ, "CI must install pgbouncer."
        pytest.skip("pgbouncer is not installed.")
    real = make_url(url)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    password = f"password={real.password}" if real.password else ""
    Path("pgbouncer.ini").write_text(f"""
[databases]
{real.database} = host={real.host} port={real.port or 5432} user={real.username} {password}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = 2
server_round_robin = 1
""")

    def is_up():
        with socket.socket() as client:
            return not client.connect_ex(("127.0.0.1", port))

    # It refuses to run as root.
    with subprocess.Popen(
        [program, "-q", *(["-u", "nobody"] * (os.getuid() == 0)), "pgbouncer.ini"]
    ) as pooler:
        try:
            until(is_up)
            yield real.set(host="127.0.0.1", port=port).render_as_string(hide_password=False)
        finally:
            pooler.kill()


@only_postgresql
def test_a_store_works_behind_a_transaction_pooler(pooled, caplog):
    with Store(pooled) as store:
        # So that it opens both. The store is made through it, too.
        with store.database.transaction(write=True), store.database.transaction(write=True):
            pass
        for number in range(12):
            store.add_reward(ask(store, str(number), tags=[f"user:{number % 2}"]), number)
        delete_runs(tag="user:0", store=store)
        assert [run.reward for run in store.runs()] == list(range(1, 12, 2))
    assert not caplog.text
