"""A worker that polls a list does every live run's work, and none of a run that is not live."""

import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

import pytest
from langchain_core.runnables import RunnableLambda

from apps import chain
from mapl_flow import Task, Team, is_live
from mapl_flow.jobs.rollouts import Rollouts
from mapl_flow.runtime.effects.pollers import watch_pollers
from outages import until

APPEND = list.append


def ledger():
    return Path("ledger").read_text().split() if Path("ledger").exists() else []


class Payer:
    def __init__(self, loop, kind=list):
        self.orders, self.stop = kind(), threading.Event()
        self.goes_on = True
        self.begun, self.go = threading.Event(), threading.Event()
        self.thread = threading.Thread(target=getattr(self, loop), daemon=True)

    def pay(self, order):
        with Path("ledger").open("a") as file:
            print(order, file=file)

    def unprotected(self):
        while not self.stop.wait(0.005):
            if self.orders:
                self.pay(self.orders.pop(0))

    def retrying(self):
        orders = self.orders
        while not self.stop.is_set():
            if orders:
                order = orders.popleft()
                try:
                    self.pay(order)
                except RuntimeError:
                    orders.append(order)
            time.sleep(0.005)

    def swapping(self):
        while not self.stop.wait(0.005):
            if self.orders:
                batch, self.orders = self.orders, []
                with suppress(RuntimeError):
                    RunnableLambda(lambda all: [self.pay(one) for one in all]).invoke(batch)

    def opening(self):
        with Path("ledger").open("a", buffering=1) as file:
            while not self.stop.wait(0.005):
                if self.orders:
                    print(self.orders.pop(), file=file)

    def timed(self):
        while self.orders:
            self.pay(self.orders.pop(0))
        if not self.stop.is_set():
            threading.Timer(0.005, self.timed).start()

    def slow(self):
        while not self.stop.wait(0.005):
            if self.orders:
                order = self.orders.pop(0)
                self.dawdle()
                with suppress(RuntimeError):
                    self.pay(order)

    def from_a_table(self):
        while not self.stop.wait(0.005):
            if Path("outbox").exists():
                with suppress(RuntimeError):
                    self.pay(Path("outbox").read_text())
                    Path("outbox").unlink()

    def from_a_dictionary(self):
        while self.goes_on:
            if self.orders:
                try:
                    self.pay(self.orders.popitem()[0])
                finally:
                    self.begun.set()
            self.stop.wait(0.005)

    def until_paid(self):
        while not self.stop.wait(0.005):
            with suppress(RuntimeError):
                self.pay("replayed")
                break
            self.begun.set()

    def dawdle(self):
        self.begun.set()
        self.go.wait(30)


LOOPS = [("unprotected", list), ("retrying", deque), ("swapping", list), ("opening", list), ("timed", list)]


@pytest.fixture
def payer():
    made = []
    yield lambda *given: made.append(Payer(*given)) or made[-1]
    for one in made:
        one.goes_on = False
        one.stop.set()
        one.thread.join()
    until(lambda: watch_pollers() or list.append is APPEND)


@pytest.fixture
def run(store):
    def once(work, origin="eval", **settings):
        team = Team(chain(("work", lambda _: {"output": str(work())})), name="app", **settings)
        (made,) = Rollouts(team, [Task("x")], store, origin)
        return made

    return once


@pytest.mark.parametrize(("loop", "kind"), LOOPS)
def test_a_worker_from_before_the_run_is_given_only_live_work(run, payer, loop, kind):
    worker = payer(loop, kind)
    worker.thread.start()
    for paid in (["first"], ["first", "second"]):
        error = run(lambda: worker.orders.append("replayed")).error
        assert error.startswith('The node "work" tried to hand work to a worker that polls a list')
        assert run(lambda paid=paid: is_live() and worker.orders.append(paid[-1])).status == "ok"
        run(lambda paid=paid: worker.orders.extend(paid[-1:]), "live")
        until(lambda paid=paid: ledger() == paid)


@pytest.mark.parametrize("early", [[], ["before the start"]])
@pytest.mark.parametrize(("loop", "kind"), LOOPS)
def test_a_worker_that_an_evaluation_started_does_only_live_work(run, payer, loop, kind, early):
    worker = payer(loop, kind)
    run(lambda: (worker.orders.extend(early), worker.thread.start(), worker.orders.append("replayed")))
    assert run(lambda: worker.orders.append("again")).status == "blocked"
    run(lambda: worker.orders.append("first"), "live")
    until(lambda: ledger() == ["first"])
    assert run(lambda: worker.orders.append("later")).status == "blocked"
    worker.orders.append("second")
    until(lambda: ledger() == ["first", "second"])


def test_a_worker_that_polls_something_else_is_free_from_the_next_live_run(run, payer):
    table, dictionary = payer("from_a_table"), payer("from_a_dictionary", dict)
    run(lambda: (table.thread.start(), dictionary.thread.start(), dictionary.orders.update(replayed=1)))
    assert dictionary.begun.wait(30)
    run(lambda: Path("draft").write_text("first") and Path("draft").rename("outbox"), "live")
    until(lambda: ledger() == ["first"])
    run(lambda: dictionary.orders.update(second=1), "live")
    until(lambda: ledger() == ["first", "second"])


def test_a_thread_that_retries_its_runs_own_payment_is_never_freed(run, payer):
    worker = payer("until_paid")
    run(worker.thread.start)
    run(lambda: None, "live")
    for _ in range(2):
        worker.begun.clear()
        assert worker.begun.wait(30)
    assert ledger() == []


def test_an_item_that_the_worker_had_taken_before_live_work_came_is_still_held_back(run, payer):
    worker = payer("slow")
    run(lambda: (worker.thread.start(), worker.orders.append("replayed"), worker.begun.wait(30)))
    worker.orders.append("live")
    worker.go.set()
    until(lambda: ledger() == ["live"])


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_run_may_feed_and_join_its_own_worker_though_that_was_held_back(run, payer):
    worker = payer("unprotected")
    made = run(lambda: (worker.thread.start(), worker.orders.append("replayed"), worker.thread.join()))
    assert ('write to "ledger"' in made.error, ledger()) == (True, [])


def test_a_list_that_a_thread_only_reads_or_also_fills_is_no_work(run):
    latencies, window, stop = [], deque(), threading.Event()

    def report():
        while not stop.wait(0.005):
            window.append(len(latencies))
            window.popleft()

    (thread := threading.Thread(target=report)).start()
    made = run(lambda: (latencies.append(1), window.append(1), list.append is APPEND)[-1])
    stop.set()
    thread.join()
    assert made.output == "True"
