"""In a command that does no live work, no worker does what a run has left, however it gets its work."""

import subprocess
import sys
from pathlib import Path

import pytest

APP = """
import asyncio, atexit, queue, threading, time, urllib.request, weakref
from concurrent.futures import Future, ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from apscheduler.schedulers.background import BackgroundScheduler
from apps import chain

orders, seen, turns = [], set(), threading.Semaphore(0)

def write(text):
    try:
        with open("ledger", "a") as file:
            print(text, file=file)
    except RuntimeError as error:
        print(error)
    turns.release()

def look(name):
    if orders and name not in seen:
        seen.add(name)
        write(name)

def by_index():
    while True:
        look("by_index")
        time.sleep(0.005)

def vouched():
    while not time.sleep(0.005):
        look("vouched")

def timed():
    look("timed")
    threading.Timer(0.005, timed).start() if "timed" not in seen else None

async def in_a_task():
    while not await asyncio.sleep(0.005):
        look("in_a_task")

def scheduled():
    look("scheduled")

def in_a_pool():
    while not stop.wait(0.005):
        look("in_a_pool")

def passing_on():
    while not orders:
        time.sleep(0.005)
    threading.Thread(target=write, args=["thread"]).start()
    pool.submit(write, "pool")
    asyncio.run_coroutine_threadsafe(write_soon("loop"), loop)

def once_begun(work):
    while not begun.wait(0.005):
        pass
    work()

def at_exit():
    look("at_exit")

def finalized():
    look("finalized")

def of_the_reward():
    while "of_the_reward" not in seen:
        look("of_the_reward")
        time.sleep(0.005)

def judge():
    for done in iter(asked.get, None):
        done.set_result(write("judged"))

async def write_soon(text):
    write(text)

class Page(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(b"HTTP/1.0 200 OK\\r\\n\\r\\nserved")

def work(_):
    orders.append("replayed")
    begun.set()
    assert all(turns.acquire(timeout=30) for _ in range(11))
    stop.set()
    return {"output": urllib.request.urlopen(f"http://127.0.0.1:{server.server_port}").read().decode()}

def reward(task, run):
    threading.Thread(target=of_the_reward).start()
    assert turns.acquire(timeout=30)
    asked.put(done := Future())
    done.result(30)
    asyncio.run_coroutine_threadsafe(write_soon("judged_soon"), loop).result(30)
    return run.output == "served"

asked, loop, jobs = queue.Queue(), asyncio.new_event_loop(), BackgroundScheduler()
server, task = ThreadingHTTPServer(("127.0.0.1", 0), Page), loop.create_task(in_a_task())
pool, stop, begun = ThreadPoolExecutor(), threading.Event(), threading.Event()
pool.submit(in_a_pool)
for target in (by_index, vouched, timed, passing_on, judge, loop.run_forever, server.serve_forever):
    threading.Thread(target=target, daemon=True).start()
for job in (lambda: write("token"), lambda: look("shared")):
    threading.Thread(target=once_begun, args=[job], daemon=True).start()
jobs.add_job(scheduled, "interval", seconds=0.05)
jobs.start()
atexit.register(at_exit)
weakref.finalize(jobs, finalized)
graph = chain(("work", work))
"""


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    folder = tmp_path_factory.mktemp("held")
    (folder / "app.py").write_text(f"import sys; sys.path[:0] = {sys.path!r}\n{APP}")
    (folder / "team.yaml").write_text(
        "name: app\ngraph: app.py:graph\nreward: app.py:reward\nsafe_nodes: [vouched]"
    )
    (folder / "tasks.jsonl").write_text('{"input": "x"}')
    command = [sys.executable, "-m", "mapl_flow", "eval", "team.yaml", "--tasks", "tasks.jsonl"]
    command += ["--store", "sqlite:///runs.db"]
    ended = subprocess.run(command, capture_output=True, text=True, cwd=folder, timeout=120)
    ended.ledger = sorted(Path(folder, "ledger").read_text().split())
    return ended


def test_only_a_listed_worker_and_those_that_use_nothing_of_a_runs_have_effects(done):
    assert done.ledger == ["judged", "judged_soon", "token", "vouched"], done.stderr


@pytest.mark.parametrize(
    "name",
    [
        "by_index",
        "timed",
        "in_a_task",
        "in_a_pool",
        "passing_on",
        "scheduled",
        "at_exit",
        "finalized",
        "of_the_reward",
    ],
)
def test_each_error_gives_the_line_that_would_allow_it(done, name):
    assert f"safe_nodes: [vouched, {name}]" in done.stdout


def test_a_server_in_a_thread_still_answers(done):
    assert "reward 1.000" in done.stderr
