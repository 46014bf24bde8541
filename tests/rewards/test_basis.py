"""A score is renewed when a file that its task names has changed, or when it was looked up in a service."""

import asyncio
import json
import os
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from contextvars import copy_context
from dataclasses import replace
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from multiprocessing.pool import ThreadPool
from pathlib import Path
from textwrap import indent
from urllib.request import urlopen

import pytest
from sqlalchemy import create_engine

import apps
from mapl_flow import Run, Task, Trainer, load_team, train
from mapl_flow.core.process.doings import active_doings
from mapl_flow.rewards import score
from mapl_flow.rewards.basis import is_current
from mapl_flow.store.database import parse_url
from mapl_flow.teams.load_reward import load_reward

REWARD = """
import os, sqlite3, subprocess, urllib.request
from functools import cache
from pathlib import Path

@cache
def cached(path):
    return Path(path).read_text()

def reward(task, run):
"""


@pytest.fixture
def scores(cli):
    """Makes runs of two tasks, and gives what asks `score` for their mean and how many it reused."""

    def make(body):
        Path("r.py").write_text(REWARD + indent(body, "    "))
        Path("app.py").write_text(
            "from apps import chain\nbuild = lambda: chain(('a', lambda _: {'output': 'x'}))"
        )
        Path("team.yaml").write_text("name: app\ngraph: app.py:build\nreward: r.py:reward\n")
        for name in ("one", "two"):
            Path(f"{name}.txt").write_text("1")
        tasks = (json.dumps({"input": name, "gold": f"{name}.txt"}) for name in ("one", "two"))
        Path("tasks.jsonl").write_text("\n".join(tasks))
        assert cli("run", "team.yaml", "--tasks", "tasks.jsonl").code == 0

        def ask():
            result = json.loads(cli("score", "team.yaml", "--json").out)
            return result["mean"], result["reused"]

        return ask

    return make


@pytest.mark.parametrize(
    "body",
    [
        "return float(Path(task.fields['gold']).read_text())",
        "return float(open(task.input + '.txt').read())",
        "return float(subprocess.check_output(['cat', task.fields['gold']]))",
    ],
)
def test_only_the_run_whose_file_has_changed_is_scored_again(scores, body):
    ask = scores(body)
    Path("one.txt").write_text("1")
    assert ask() == (1, 2)
    Path("two.txt").write_text("33")
    assert (ask(), ask()) == ((17, 1), (17, 2))


def test_a_training_learns_from_the_new_value_and_score_drops_what_the_old_one_decided(
    scores, store, cli, monkeypatch
):
    ask, seen = scores("return float(Path(task.fields['gold']).read_text())"), {}
    cli("run", "team.yaml", "--tasks", "tasks.jsonl")
    for name in ("one", "two"):
        first, second = (run for run in store.runs() if run.input == name)
        store.add_preference(first.id, second.id, source="function", name=first.feedback[0].name)
    Path("two.txt").write_text("33")
    assert (ask(), [store.run(one.winner).input for one in store.preferences()]) == ((17, 2), ["one"])
    Path("one.txt").write_text("5")

    class Reading(Trainer):
        def fit(self, training):
            seen.update({run.input: run.reward for run in training.logged_runs()})
            seen["preferences"] = training.preferences()
            raise StopAsyncIteration

    monkeypatch.setattr("mapl_flow.training.train.load_plugin", lambda *_: Reading)
    with pytest.raises(StopAsyncIteration):
        train("reading", load_team("team.yaml"), store=store)
    assert seen == {"one": 5, "two": 33, "preferences": []}


def scored(body, *inputs):
    Path("r.py").write_text(REWARD + indent(body, "    "))
    reward = load_reward("r.py:reward", Path.cwd())
    return [score(reward, Run("id", "app", Task(text, {"gold": "ann.txt"}))) for text in inputs]


def test_a_file_counts_for_a_run_that_got_it_from_the_rewards_cache_but_not_once_its_path_is_redacted():
    Path("ann.txt").write_text("1")
    both = scored("return float(cached(task.fields['gold']))", "first", "second")
    assert list(map(is_current, both)) == [True, True]
    Path("ann.txt").write_text("22")
    assert list(map(is_current, both)) == [False, False]
    assert is_current(replace(both[0], comment=both[0].comment.replace("ann", "[name]")))


@pytest.mark.parametrize(
    ("path", "holds"), [("task.fields['gold']", False), ("os.path.abspath('ann.txt')", True)]
)
def test_a_score_holds_where_its_file_is_the_same_or_is_not_at_hand(monkeypatch, path, holds):
    Path("ann.txt").write_text("1")
    (given,) = scored(f"return float(open({path}).read())", "first")
    Path("moved").mkdir()
    file = Path("ann.txt").absolute()
    monkeypatch.chdir("moved")
    assert (bool(given.comment), is_current(given)) == (True, True)
    file.rename("ann.txt")
    assert is_current(given)
    Path("ann.txt").write_text("22")
    assert is_current(given) is holds


def test_a_file_that_the_reward_writes_does_not_count():
    body = "file = Path(task.fields['gold'])\nfile.write_text('1')\nreturn float(file.read_text())"
    assert [(one.value, one.comment) for one in scored(body, "first")] == [(1, None)]


@pytest.fixture
def service(monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        value = b"1"

        def do_GET(self):
            self.rfile.read(int(self.headers["Content-Length"] or 0))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(self.value)

        do_POST = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("SERVICE_URL", f"http://127.0.0.1:{server.server_port}")
        yield Handler
        server.shutdown()


@pytest.mark.parametrize(("data", "then"), [(None, (2, 0)), (b"paid for", (1, 2))])
def test_score_looks_a_value_up_again_and_does_not_repeat_a_post(scores, service, data, then):
    ask = scores(f"return float(urllib.request.urlopen(os.environ['SERVICE_URL'], {data}).read())")
    service.value = b"2"
    assert ask() == then


def test_score_and_a_training_say_which_look_ups_an_effect_kept_them_from_renewing(
    scores, service, cli, store, caplog, monkeypatch
):
    ask = scores(f"open('sent.txt', 'a').write('x')\n{LOOK_UP}\nreturn value")
    service.value, said = b"2", "For 2 runs, the reward looked something up that may have changed"
    assert said in cli("score", "team.yaml").err

    class Reading(Trainer):
        def fit(self, training):
            training.logged_runs()
            raise StopAsyncIteration

    monkeypatch.setattr("mapl_flow.training.train.load_plugin", lambda *_: Reading)
    caplog.clear()
    with pytest.raises(StopAsyncIteration):
        train("reading", load_team("team.yaml"), store=store)
    assert (said in caplog.text, Path("sent.txt").read_text()) == (True, "xx")
    assert said not in cli("score", "team.yaml", "--again").err
    assert (ask(), Path("sent.txt").read_text()) == ((2, 2), "xxxx")


@pytest.mark.parametrize(("more", "then"), [("SELECT 1", (1, 0)), ("INSERT INTO seen VALUES (1)", (0, 2))])
def test_score_asks_a_database_again_unless_the_reward_writes_there(scores, url, more, then, monkeypatch):
    """The connection was made before any reward ran, as a pool's is."""
    monkeypatch.setattr(apps, "shop", shop := create_engine(parse_url(url)), raising=False)
    with shop.begin() as connection:
        for table in ("paid", "seen"):
            connection.exec_driver_sql(f"CREATE TABLE {table} (n int)")
    ask = scores(
        f"with __import__('apps').shop.begin() as db:\n db.exec_driver_sql({more!r})\n"
        " return db.exec_driver_sql('SELECT count(*) FROM paid').scalar()"
    )
    with shop.begin() as connection:
        connection.exec_driver_sql("INSERT INTO paid VALUES (1)")
    assert ask() == then
    shop.dispose()


LOOK_UP = "value = float(urllib.request.urlopen(os.environ['SERVICE_URL']).read())"
WRITE = "lambda: Path('sent.txt').write_text('x')"


def in_a_library(line):
    code = f"compile({line!r}, '/site-packages/uploader.py', 'exec')"
    return f"exec({code}, {{**globals(), **locals(), '__name__': 'uploader'}})"


def is_asked_again(body):
    (given,) = scored(
        f"import asyncio, concurrent.futures, logging, queue, tempfile, threading\n{body}", "first"
    )
    assert given.value == 1, given.error
    return not is_current(given, given.created_at + timedelta(1))


@pytest.mark.parametrize(
    "effect",
    [
        f"({WRITE})()",
        "__import__('apps').audit.write('scored')",
        "subprocess.run(['true'])",
        "__import__('sys').audit('smtplib.send', None, b'')",
        "queue.Queue().put(1)",
        "queue.SimpleQueue().put(1)",
        f"thread = threading.Thread(target={WRITE})\nthread.start()\nthread.join()",
        f"concurrent.futures.ThreadPoolExecutor().submit({WRITE}).result()",
        in_a_library(f"concurrent.futures.ThreadPoolExecutor().submit({WRITE}).result()"),
        in_a_library(f"thread = threading.Thread(target={WRITE}); thread.start(); thread.join()"),
        in_a_library("queue.Queue().put(1)"),
        # What it will do is not known.
        "__import__('apps').loop.call_soon_threadsafe(int)",
        "asyncio.run_coroutine_threadsafe(__import__('apps').later, __import__('apps').loop)",
        "threading.Thread(target=__import__('apps').ended.wait).start()",
        in_a_library("threading.Thread(target=__import__('apps').ended.wait).start()"),
        "__import__('apps').pool.apply_async(int)",
        "__import__('apps').pool.map(Path('sent.txt').write_text, 'x')",
        in_a_library("__import__('apps').pool.apply_async(int)"),
    ],
)
def test_a_reward_that_looks_up_and_has_any_effect_is_not_run_again(service, effect, monkeypatch):
    monkeypatch.setattr(apps, "ended", ended := threading.Event(), raising=False)
    with (
        Path("audit.txt").open("a") as audit,
        closing(asyncio.new_event_loop()) as loop,
        closing(asyncio.sleep(0)) as later,
        ThreadPool(1) as pool,
    ):
        for name, value in {"audit": audit, "loop": loop, "later": later, "pool": pool}.items():
            monkeypatch.setattr(apps, name, value, raising=False)
        try:
            assert not is_asked_again(f"{effect}\n{LOOK_UP}\nreturn value")
        finally:
            ended.set()


@pytest.mark.parametrize(
    "body",
    [
        f"{LOOK_UP}\nlogging.FileHandler('reward.log').close()\nreturn value",
        f"{LOOK_UP}\nwith tempfile.TemporaryDirectory() as own: Path(own, 'x').write_text('x')\nreturn value",
        f"def ask(_):\n {LOOK_UP}\n return value\n"
        "with concurrent.futures.ThreadPoolExecutor() as pool: return max(pool.map(ask, 'ab'))",
        f"def ask():\n {LOOK_UP}\n return value\nreturn asyncio.to_thread(ask)",
        f"def ask(_):\n {LOOK_UP}\n return value\nreturn max(__import__('apps').pool.map(ask, 'ab'))",
        "bar = type('Bar', (__import__('tqdm').tqdm,), {'monitor': None})\n"
        f"bar().close()\n{LOOK_UP}\nreturn value",
        f"{LOOK_UP}\nqueue.Queue().put(db := sqlite3.connect(':memory:'))\ndb.close()\nreturn value",
        "return float(__import__('requests').get(os.environ['SERVICE_URL']).text)",
        "return float(__import__('httpx').get(os.environ['SERVICE_URL'], verify=False).text)",
        *(
            f"async def ask():\n async with __import__({library!r}).{client} as client:\n"
            f"  answer = await client.get(os.environ['SERVICE_URL'])\n  return float({text})\nreturn {call}"
            for library, client, text in [
                ("httpx", "AsyncClient(verify=False)", "answer.text"),
                ("aiohttp", "ClientSession()", "await answer.text()"),
            ]
            for call in ("ask()", "asyncio.run(ask())")
        ),
    ],
)
def test_a_log_a_temporary_file_or_a_pool_does_not_keep_a_looked_up_score_stale(service, body, monkeypatch):
    with ThreadPool(1) as pool:
        monkeypatch.setattr(apps, "pool", pool, raising=False)
        assert is_asked_again(body)


WORKERS = """
import threading
from collections import deque

mails, orders, kept, stop = deque(), {}, [], threading.Event()

class Outbox:
    def __init__(self):
        self._items = []

    def add(self, item):
        self._items += [item]

    def work(self):
        while not stop.wait(0.001):
            batch, self._items = self._items, []

def work():
    while not stop.wait(0.001):
        if mails or orders:
            mails.clear()
            orders.clear()

def send(mail):
    mails.append(mail)

outbox = Outbox()
threads = [threading.Thread(target=one, daemon=True) for one in (work, outbox.work)]
for thread in threads:
    thread.start()
"""


@pytest.mark.parametrize(
    ("step", "again"),
    [("send(1)", False), ("orders[1] = 1", False), ("outbox.add(1)", False), ("kept.append(1)", True)],
)
def test_a_reward_that_leaves_work_to_a_polling_thread_is_not_run_again(service, step, again):
    Path("r.py").write_text(WORKERS + REWARD + indent(f"{step}\n{LOOK_UP}\nreturn value", "    "))
    reward = load_reward("r.py:reward", Path.cwd())
    try:
        given = score(reward, Run("id", "app", Task("x")))
    finally:
        reward.__globals__["stop"].set()
        for thread in reward.__globals__["threads"]:
            thread.join()
    assert (given.value, is_current(given, given.created_at + timedelta(1))) == (1, not again)


@pytest.mark.parametrize("at_once", [False, True])
def test_a_file_that_another_scoring_has_opened_and_kept_is_an_effect(service, at_once):
    kept = []

    def reward(task, run):
        if task.input == "opens":
            kept.append(Path("audit.txt").open("a"))  # noqa: SIM115
            return 0
        if at_once:
            score(reward, Run("id", "app", Task("opens")))
        kept[0].write("scored")
        return float(urlopen(os.environ["SERVICE_URL"]).read())

    given = [score(reward, Run("id", "app", Task(text))) for text in ("opens", "writes")[at_once:]][-1]
    kept[0].close()
    assert (given.value, given.comment) == (1, "Looked something up, and had a side effect.")


def test_a_thread_that_outlives_its_reward_adds_nothing_to_that_ones_notes():
    contexts = []
    score(lambda *_: contexts.append(copy_context()), Run("id", "app", Task("x")))
    with ThreadPoolExecutor() as pool:
        contexts[0].run(pool.submit, int)
    assert contexts[0][active_doings].started == []


@pytest.mark.parametrize(
    ("body", "again"),
    [
        ("return db.execute('SELECT n FROM paid').fetchone()[0]", True),
        ("return db.table('paid').fetchall()[0][0]", True),
        ("db.execute('INSERT INTO paid VALUES (1)')\nreturn 1", False),
        ("db.append('paid', db.table('paid').df())\nreturn 1", False),
    ],
)
def test_duckdb_is_asked_again_unless_the_reward_writes_there(body, again):
    with pytest.importorskip("duckdb").connect("shop.duckdb") as shop:
        shop.execute("CREATE TABLE paid AS SELECT 1 AS n")
    assert is_asked_again(f"db = __import__('duckdb').connect('shop.duckdb')\n{body}") is again


def test_a_database_in_memory_is_no_reason_to_score_again(scores):
    assert scores("return sqlite3.connect(':memory:').execute('SELECT 1').fetchone()[0]")() == (1, 2)


ONLY_SELECTS = "db.set_authorizer(lambda action, *_: asked.append(action) or action == sqlite3.SQLITE_PRAGMA)"


@pytest.mark.parametrize(
    "step",
    [
        ONLY_SELECTS,
        "db.execute('CREATE TEMP TABLE own (n)')\ndb.execute('INSERT INTO own VALUES (1)')",
        "db.backup(db := sqlite3.connect(':memory:'))",
    ],
)
def test_a_look_up_is_known_behind_an_authorizer_a_temporary_table_or_a_copy(step):
    with closing(sqlite3.connect("shop.db")) as shop:
        shop.executescript("CREATE TABLE paid (n); INSERT INTO paid VALUES (7)")
    (given,) = scored(
        f"db, asked = sqlite3.connect('shop.db'), []\n{step}\n"
        "return db.execute('SELECT n FROM paid').fetchone()[0] - asked.count(sqlite3.SQLITE_PRAGMA)",
        "first",
    )
    assert (given.value, is_current(given, given.created_at + timedelta(1))) == (7, False)
