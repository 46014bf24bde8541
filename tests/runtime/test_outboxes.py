"""A run that is not live leaves no work with a library, or on a queue whose taker cannot join it."""

import asyncio
import importlib
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from queue import Empty, Queue

import pytest
import schedule
from apscheduler.schedulers.background import BackgroundScheduler

from apps import chain
from mapl_flow import InputError, Task, Team
from mapl_flow.jobs.rollouts import Rollouts
from outages import until

LIBRARY = """
import threading

def pay(text):
    with open("ledger", "a") as file:
        print(text, file=file)

class Batch:
    def __init__(self):
        self.events = []

    def add(self, event):
        self.events.append(event)

    def flush(self):
        while self.events:
            pay(self.events.pop(0))

class Client:
    def __init__(self):
        self.batch = Batch()

    def track(self, event):
        self.batch.add(event)

    def get_flag(self, name):
        self.batch.add("asked")
        return True

default = None

def track(event):
    global default
    default = default or Batch()
    default.add(event)

mails, due, stop = [], {}, threading.Event()

def send(mail):
    mails.append(mail)

def remind(mail):
    due[mail] = 1

def _work():
    while not stop.wait(0.005):
        while mails:
            pay(mails.pop(0))
        while due:
            pay(due.popitem()[0])

worker = threading.Thread(target=_work, daemon=True)
"""


@pytest.fixture
def library(monkeypatch):
    (folder := Path("site-packages").resolve()).mkdir()
    (folder / "acme.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(folder)
    yield (module := importlib.import_module("acme"))
    module.stop.set()
    if module.worker.ident:
        module.worker.join()
    del sys.modules["acme"]


def team_of(work, **options):
    return Team(chain(("work", lambda state: {"output": str(work())})), name="app", **options)


def evaluated(store, team):
    (run,) = Rollouts(team, [Task("x")], store, "eval")
    return run


def ledger():
    return Path("ledger").read_text().split() if Path("ledger").exists() else []


def test_a_client_that_sends_later_takes_only_live_and_allowed_work(library, store):
    client = library.Client()
    run = evaluated(store, team_of(lambda: client.track("replayed")))
    assert run.status == "blocked" and 'leave work with acme by "track"' in run.error
    team_of(lambda: client.track("live")).invoke("x")
    assert evaluated(store, team_of(client.batch.flush)).status == "blocked"
    assert evaluated(store, team_of(lambda: client.track("allowed"), safe_nodes=["work"])).status == "ok"
    assert evaluated(store, team_of(lambda: client.get_flag("new"))).output == "True"
    client.batch.flush()
    assert ledger() == ["live", "allowed", "asked"]


def test_so_does_one_that_a_function_makes_at_its_first_call(library, store):
    track = library.track
    assert evaluated(store, team_of(lambda: track("replayed"))).status == "blocked"
    assert library.default.events == []


def test_a_librarys_worker_that_polls_counts_as_the_apps(library, store):
    send, remind = library.send, library.remind
    library.worker.start()
    assert "polls a list" in evaluated(store, team_of(lambda: send("replayed"))).error
    with pytest.raises(InputError, match='"due", which "_work" uses'):
        evaluated(store, team_of(lambda: remind("replayed")))
    team_of(lambda: send("live")).invoke("x")
    until(lambda: ledger() == ["live"])


def test_no_job_is_scheduled(store):
    jobs = BackgroundScheduler()
    for work in (lambda: jobs.add_job(print, "interval", days=1), lambda: schedule.every().day.do(print)):
        assert "schedule a job" in evaluated(store, team_of(work)).error
    assert jobs.get_jobs() == schedule.get_jobs() == []


@pytest.mark.parametrize("where", ["a pool", "a task"])
def test_a_queues_taker_with_no_thread_of_its_own_gets_only_live_work(where, store):
    orders, paid, began = Queue(), [], threading.Event()

    def serve():
        began.set()
        while order := orders.get():
            paid.append(order)

    async def serve_soon():
        began.set()
        while order := await asyncio.to_thread(orders.get):
            paid.append(order)

    async def main():
        await asyncio.create_task(serve_soon())

    with ThreadPoolExecutor() as pool:
        pool.submit(serve) if where == "a pool" else pool.submit(asyncio.run, main())
        began.wait(30)
        try:
            run = evaluated(store, team_of(lambda: orders.put_nowait("replayed")))
            team_of(lambda: orders.put("live")).invoke("x")
        finally:
            orders.put(None)
    assert (run.status, paid) == ("blocked", ["live"])


def test_nor_does_a_loop_in_the_main_thread(store):
    orders, paid = Queue(), []

    def evaluate_and_stop():
        try:
            return evaluated(store, team_of(lambda: orders.put(lambda: paid.append("replayed"))))
        finally:
            orders.put(sys.exit)

    def serve():
        while True:
            orders.get()()

    with ThreadPoolExecutor() as pool, suppress(SystemExit):
        orders.put(lambda: jobs.append(pool.submit(evaluate_and_stop)))
        jobs = []
        serve()
    assert (jobs[0].result().status, paid) == ("blocked", [])


def test_a_runs_own_queue_and_task_go_on(store):
    async def work(state):
        own, taken = Queue(), []

        async def take():
            while not taken:
                with suppress(Empty):
                    taken.append(own.get_nowait())
                await asyncio.sleep(0)

        task = asyncio.create_task(take())
        await asyncio.sleep(0)
        own.put("mine")
        await task
        return {"output": taken[0]}

    assert evaluated(store, Team(chain(("work", work)), name="app")).output == "mine"
