"""In a run that is not live, a node may read files and databases. Its writes and hand-overs are held back."""

import asyncio
import csv
import gc
import gzip
import logging
import logging.handlers
import os
import shutil
import socket
import sqlite3
import sys
import tempfile
import threading
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from queue import Queue, SimpleQueue

import aiosqlite
import pytest
from filelock import FileLock
from langgraph.config import get_store
from langgraph.store.base.batch import AsyncBatchedBaseStore
from sqlalchemy import create_engine, text
from websockets.sync.client import connect
from websockets.sync.server import serve

from apps import chain
from mapl_flow import Task, Team, is_live
from mapl_flow.jobs.rollouts import Rollouts
from mapl_flow.runtime.effects import sql
from mapl_flow.store.database import parse_url


@pytest.fixture
def run(store):
    """Gives the node's result, or the error of a run that did not end well. The node hides a block."""

    def once(act, origin="eval", graph_store=None, **settings):
        def work(_):
            with suppress(Exception):
                return {"output": str(act())}
            return {"output": "failed"}

        graph = chain(("work", work)).copy({"store": graph_store})
        (made,) = Rollouts(Team(graph, name="app", **settings), [Task("x")], store, origin)
        return made.output if made.status == "ok" else f"{made.status}: {made.error}"

    return once


def blocked(result, effect):
    return result.startswith(f'blocked: The node "work" tried to {effect}')


@pytest.fixture
def loop():
    """An event loop of the app's, which was started outside any run."""
    own = asyncio.new_event_loop()
    thread = threading.Thread(target=own.run_forever)
    thread.start()
    own.wait_for = lambda work: asyncio.run_coroutine_threadsafe(work, own).result(30)
    yield own
    own.call_soon_threadsafe(own.stop)
    thread.join()
    own.close()


def through_a_temporary_file():
    with tempfile.NamedTemporaryFile("w", delete=False, dir=".") as file:
        file.write("new")
    Path(file.name).replace("books/ledger")


@pytest.mark.parametrize(
    "change",
    [
        lambda: Path("books/ledger").write_text("new"),
        lambda: Path("books/other").touch(),
        lambda: os.close(os.open("books/ledger", os.O_WRONLY | os.O_TRUNC)),
        lambda: os.truncate("books/ledger", 0),
        lambda: Path("books/ledger").unlink(),
        lambda: Path("books/ledger").rename("books/other"),
        lambda: shutil.copy("books/ledger", "books/other"),
        lambda: shutil.rmtree("books"),
        through_a_temporary_file,
    ],
)
def test_a_change_to_a_file_is_held_back_unless_the_node_is_safe(run, change):
    def books():
        return {file.name: file.read_text() for file in Path().glob("books/*")}

    Path("books").mkdir()
    Path("books/ledger").write_text("old")
    assert (blocked(run(change), ""), books()) == (True, {"ledger": "old"})
    assert not run(change, safe_nodes=["work"]).startswith(("blocked", "failed"))
    assert books() != {"ledger": "old"}


def test_a_file_that_was_open_before_the_run_is_written_only_by_live_runs(run):
    run(lambda: None)
    with Path("ledger").open("a") as ledger:
        # As a server does with what it has loaded.
        gc.freeze()
        assert blocked(run(lambda: print("replayed", file=ledger)), 'write to "ledger"')
        run(lambda: ledger.write("live"), "live")
    assert Path("ledger").read_text() == "live"


def test_open_files_are_found_beside_an_object_whose_class_has_no_hash(run):
    class Compared(type):
        __hash__ = None

    run(lambda: None)
    _elsewhere = Compared("Odd", (), {})()
    with Path("ledger").open("a") as ledger:
        assert blocked(run(lambda: ledger.write("replayed")), 'write to "ledger"')


def test_a_csv_writer_or_a_compressed_file_from_before_the_run_is_not_written_to(run):
    with Path("rows.csv").open("w") as file:
        writer = csv.DictWriter(file, ["order"])
        assert blocked(run(lambda: writer.writerow({"order": 1})), 'write to "rows.csv"')
        writer.writerow({"order": 2})
    with gzip.open("rows.gz", "wt") as file:
        assert blocked(run(lambda: file.write("1")), 'write to "rows.gz"')
    assert (Path("rows.csv").read_text(), gzip.decompress(Path("rows.gz").read_bytes())) == ("2\n", b"")


def test_temporary_files_logs_locks_and_bytecode_are_no_effect(run, monkeypatch):
    Path("late_import.py").write_text("")
    monkeypatch.syspath_prepend(".")
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    log = logging.Logger("app")
    log.addHandler(handler := logging.FileHandler("app.log", delay=True))

    def work():
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile(), FileLock("busy"):
            Path(folder, "inner").mkdir()
            Path(folder, "inner/a").write_text("scratch")
            Path(folder, "inner/a").rename(Path(folder, "b"))
            with closing(sqlite3.connect(Path(folder, "own.db"))) as database:
                database.execute("CREATE TABLE t (n)")
            found = Path(folder, "b").read_text()
        shutil.rmtree(tempfile.mkdtemp())
        Path(os.devnull).write_text("x")
        Path("absent").unlink(missing_ok=True)
        log.error("noted")
        sys.modules.pop(__import__("late_import").__name__)
        return found, Path(folder).exists()

    assert (run(work), Path("app.log").read_text()) == ("('scratch', False)", "noted\n")
    handler.close()


@pytest.mark.parametrize("file", ["shop.db", ":memory:"])
def test_a_connection_from_before_the_run_reads_and_does_not_write(run, file):
    with closing(sqlite3.connect(file, check_same_thread=False, isolation_level=None)) as shop:
        shop.execute("CREATE TABLE paid (n)")

        def pay():
            shop.execute("INSERT INTO paid VALUES (?)", [7])

        def count():
            shop.executescript("CREATE TABLE IF NOT EXISTS paid (n); PRAGMA foreign_keys = ON")
            return shop.execute("SELECT count(*) FROM paid").fetchone()[0]

        run(pay, "live")
        for write in (pay, lambda: shop.cursor().executemany("UPDATE paid SET n = ?", [[8]])):
            assert blocked(run(write), "write to a database")
        assert (run(count), shop.execute("SELECT n FROM paid").fetchall()) == ("1", [(7,)])


def test_a_database_in_memory_that_the_run_made_is_its_own(run):
    async def by_aiosqlite():
        async with aiosqlite.connect(":memory:") as own:
            await own.executescript("CREATE TABLE t (n); INSERT INTO t VALUES (3)")
            return await own.execute_fetchall("SELECT n FROM t")

    assert run(lambda: asyncio.run(by_aiosqlite())) == "[(3,)]"


def test_sqlalchemy_and_its_driver_read_and_do_not_write(run, url):
    engine = create_engine(parse_url(url), isolation_level="AUTOCOMMIT")

    def by_engine(statement):
        with engine.connect() as connection:
            result = connection.execute(text(statement))
            return result.returns_rows and result.scalar()

    def by_driver(statement):
        with closing(engine.raw_connection()) as connection:
            return connection.cursor().execute(statement).fetchone()[0]

    by_engine("CREATE TABLE paid (n int)")
    for ask in (by_engine, by_driver):
        assert blocked(run(lambda ask=ask: ask("INSERT INTO paid VALUES (1) RETURNING n")), "write to a data")
        assert run(lambda ask=ask: ask("SELECT count(*) FROM paid")) == "0"
    engine.dispose()


def test_a_shared_async_connection_serves_each_run_as_its_own(run, loop):
    shop = aiosqlite.connect("shop.db", isolation_level=None)

    async def ask(statement):
        return await shop.execute_fetchall(statement)

    async def start():
        await shop

    def pay():
        return loop.wait_for(ask("INSERT INTO paid VALUES (1)"))

    run(lambda: loop.wait_for(start()))
    try:
        loop.wait_for(ask("CREATE TABLE paid (n)"))
        assert (blocked(run(pay), "write to a database"), run(pay, "live")) == (True, "[]")
        assert run(lambda: loop.wait_for(ask("SELECT count(*) FROM paid"))) == "[(1,)]"
    finally:
        loop.wait_for(shop.close())


class Memories(AsyncBatchedBaseStore):
    """As LangGraph's stores on SQL do, it writes on a read too."""

    async def open(self):
        self.database = await aiosqlite.connect("memories.db", isolation_level=None)
        await self.database.execute("CREATE TABLE uses (kind)")
        return self

    async def abatch(self, ops):
        await self.database.executemany("INSERT INTO uses VALUES (?)", [[type(op).__name__] for op in ops])
        return [None for _ in ops]


def test_a_store_is_read_though_its_reads_write_and_is_not_written_to(run, loop):
    async def opened():
        return await Memories().open()

    def remember():
        get_store().put(("users",), "ann", {"likes": "tea"})
        return get_store().get(("users",), "ann").value

    real = loop.wait_for(opened())
    try:
        assert run(remember, graph_store=real) == "{'likes': 'tea'}"
        assert run(lambda: real.get(("users",), "ann")) == "None"
        assert blocked(run(lambda: real.put(("users",), "ann", {})), "write to a database")
        assert sqlite3.connect("memories.db").execute("SELECT * FROM uses").fetchall() == [("GetOp",)] * 2
    finally:
        loop.call_soon_threadsafe(real._task.cancel)
        loop.wait_for(real.database.close())


WRITES = """
insert or ignore into t values (1)
/* note */ UPDATE "my table" AS a SET n = 1
UPDATE a JOIN b ON a.n = b.n SET a.m = 1
select 1; delete from t
WITH gone AS (DELETE FROM t RETURNING *) SELECT * FROM gone
WITH one AS (SELECT 1) UPDATE t SET n = 1
EXPLAIN ANALYZE INSERT INTO t VALUES (1)
SELECT * INTO copied FROM t
CREATE TABLE t (n)
CREATE TEMP TABLE own (n); INSERT INTO t SELECT * FROM own
DROP TABLE IF EXISTS t
COPY t FROM STDIN
CALL refund(7)
"""
READS = """
SELECT replace(name, 'a', 'b'), "update", last_update FROM t WHERE note = 'x; DELETE FROM t' FOR UPDATE
SELECT 1 -- insert into t
EXPLAIN DELETE FROM t
BEGIN; SET search_path = shop; SHOW TABLES; PRAGMA table_info(t); COMMIT
CREATE INDEX IF NOT EXISTS i ON t (n)
CREATE TEMP TABLE own AS SELECT 1; INSERT INTO own SELECT * FROM t; UPDATE own SET n = 1; DROP TABLE own
COPY (SELECT 1) TO STDOUT
Sorry, that cannot be turned into SQL.
"""


def test_sql_is_a_write_by_its_statements_and_not_by_its_words():
    assert [one for one in WRITES.strip().splitlines() if not sql.writes(one, set())] == []
    assert [one for one in READS.strip().splitlines() if sql.writes(one, set())] == []


def test_a_driver_that_a_node_imports_later_is_guarded(run, monkeypatch):
    Path("pyodbc.py").write_text("class Cursor:\n    def execute(self, sql):\n        return 'done'\n")
    monkeypatch.syspath_prepend(".")
    try:
        assert run(lambda: __import__("pyodbc").Cursor().execute("SELECT 1")) == "done"
        assert blocked(run(lambda: __import__("pyodbc").Cursor().execute("DELETE FROM t")), "write to a data")
    finally:
        sys.modules.pop("pyodbc", None)


def test_a_socket_and_a_web_socket_carry_only_what_live_runs_send(run):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        assert blocked(run(lambda: ours.sendall(b"replayed")), "write to a socket")
        run(lambda: ours.sendall(b"live"), "live")
        assert theirs.recv(100) == b"live"
    with serve(lambda client: client.send(client.recv()), "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever).start()
        with connect(f"ws://127.0.0.1:{server.socket.getsockname()[1]}", proxy=None) as client:
            assert blocked(run(lambda: client.send("replayed")), "send over a WebSocket")
            assert run(lambda: client.send("live") or client.recv(30), "live") == "live"


@pytest.mark.parametrize("is_async", [False, True])
def test_a_client_with_a_protocol_of_its_own_is_held_back(run, is_async):
    client = {"__name__": "some_queue.client", "asyncio": asyncio}
    code = """
def push(connection, text):
    connection.sendall(text)

async def apush(connection, text):
    loop = asyncio.get_running_loop()
    await loop.run_in_executor(None, int)
    loop.call_soon_threadsafe(int)
    if text:
        await loop.sock_sendall(connection, text)
"""
    exec(compile(code, str(Path(pytest.__file__).parents[1] / "some_queue" / "client.py"), "exec"), client)
    push = (lambda *given: asyncio.run(client["apush"](*given))) if is_async else client["push"]
    ours, theirs = socket.socketpair()
    with ours, theirs:
        assert blocked(run(lambda: push(ours, b"replayed")), "write to a socket")
        assert run(lambda: asyncio.run(client["apush"](ours, b""))) == "None"
        run(lambda: push(ours, b"live"), "live")
        assert theirs.recv(100) == b"live"


def test_a_library_may_log_to_a_socket_and_run_a_loop_whose_callbacks_write(run):
    library = {"__name__": "some_library"}
    code = "def call(work, *given): return work(*given)"
    exec(compile(code, str(Path(pytest.__file__).parents[1] / "some_library.py"), "exec"), library)
    call, (ours, theirs) = library["call"], socket.socketpair()
    handler, note = logging.handlers.SocketHandler(None, None), logging.makeLogRecord({"msg": "Noted."})
    handler.sock = ours

    async def shake_hands():
        asyncio.get_running_loop().call_soon(ours.send, b"Hello.")
        await asyncio.sleep(0)

    with closing(handler), theirs:
        assert run(lambda: call(handler.emit, note)) == "None" and b"Noted." in theirs.recv(10_000)
        assert run(lambda: call(asyncio.run, shake_hands())) == "None" and theirs.recv(100) == b"Hello."


def test_a_file_that_a_library_writes_in_c_is_held_back(run):
    parquet, arrow, torch = map(pytest.importorskip, ("pyarrow.parquet", "pyarrow", "torch"))
    writers = [lambda to: parquet.write_table(arrow.table({"a": [1]}), to), lambda to: torch.save([1], to)]
    save_file = pytest.importorskip("safetensors.torch").save_file
    writers.append(lambda to: save_file({"a": torch.ones(1)}, to))
    for write in writers:
        assert blocked(run(partial(write, "kept.bin")), 'write to "kept.bin"')
        assert not Path("kept.bin").exists()
        assert run(lambda write=write: write(Path(tempfile.mkdtemp(dir=".")) / "scratch.bin")) == "None"


def test_duckdb_still_finds_its_callers_data_frames_and_its_writes_are_held_back(run):
    duckdb, pandas = map(pytest.importorskip, ("duckdb", "pandas"))

    def total():
        orders = pandas.DataFrame({"price": [2, 3]})  # noqa: F841
        asks = (duckdb.sql, duckdb.execute, own.sql, own.execute)
        totals = []
        for ask in asks:
            totals += ask("SELECT sum(price) FROM orders").fetchall()[0]
        return totals

    with duckdb.connect("shop.db") as own:
        assert run(total) == str(total()) == "[5, 5, 5, 5]"
        assert (
            run(lambda: own.execute("CREATE TEMP TABLE t (a INT)").execute("INSERT INTO t VALUES (1)") and 1)
            == "1"
        )
        assert blocked(run(lambda: own.execute("CREATE TABLE kept (a INT)")), "write to a database")
        assert blocked(run(lambda: own.sql("SELECT 1").create("kept")), "write to a database")
        assert blocked(run(lambda: duckdb.sql("COPY (SELECT 1) TO 'kept.csv'")), 'write to "kept.csv"')


class Payer:
    def __init__(self):
        self.orders, self.paid = SimpleQueue(), []
        self.thread = threading.Thread(target=self.work)
        self.thread.start()

    def work(self):
        for order in iter(self.orders.get, None):
            self.paid.append(order)


def test_work_for_a_simple_queues_worker_is_held_back_and_the_runs_own_queue_is_free(run):
    def gather():
        results = SimpleQueue()
        thread = threading.Thread(target=lambda: results.put(results.get() * 2))
        thread.start()
        results.put(2)
        thread.join()
        return results.get()

    payer = Payer()
    try:
        assert blocked(run(lambda: payer.orders.put("replayed")), "hand work to a worker")
        run(lambda: payer.orders.put("live"), "live")
        assert run(gather) == "4"
    finally:
        payer.orders.put(None)
        payer.thread.join()
    assert payer.paid == ["live"]


def test_work_for_another_event_loop_stays_in_its_run_or_is_held_back(run, loop):
    orders, connections, seen = asyncio.Queue(), asyncio.Queue(), Queue()
    connections.put_nowait(object())

    async def ask():
        await connections.put(await connections.get())
        return is_live()

    assert run(lambda: loop.wait_for(ask())) == "False"
    assert (
        run(lambda: loop.call_soon_threadsafe(lambda: seen.put(is_live())) and seen.get(timeout=30))
        == "False"
    )
    assert blocked(run(lambda: loop.call_soon_threadsafe(orders.put_nowait, 1)), "hand work")
    assert blocked(run(lambda: loop.wait_for(orders.put(2))), "hand work")
    run(lambda: loop.wait_for(orders.put(3)), "live")
    assert (orders.get_nowait(), orders.empty()) == (3, True)
