"""A worker that polls a list does every live run's work, and none of a run that is not live."""

import copy
import operator
import pickle
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context
from pathlib import Path
from typing import ClassVar

import pytest
from langchain_core.runnables import RunnableLambda
from pydantic import BaseModel

from apps import chain
from mapl_flow import InputError, Task, Team, is_live
from mapl_flow.jobs.rollouts import Rollouts
from mapl_flow.runtime.effects import pollers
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
def payer(monkeypatch):
    monkeypatch.setattr(pollers, "_LIFT_SECONDS", 0.01)
    monkeypatch.setattr(pollers._backlogs, "_unwatched", set())
    made = []
    yield lambda *given: made.append(Payer(*given)) or made[-1]
    for one in made:
        one.goes_on = False
        one.stop.set()
        one.thread.join()
    until(lambda: list.append is APPEND)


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


@pytest.mark.parametrize(("loop", "kind"), LOOPS)
def test_a_worker_that_an_evaluation_started_does_only_live_work(run, payer, loop, kind):
    worker = payer(loop, kind)
    run(lambda: (worker.thread.start(), worker.orders.append("replayed")))
    assert run(lambda: worker.orders.append("again")).status == "blocked"
    run(lambda: worker.orders.append("first"), "live")
    until(lambda: ledger() == ["first"])
    assert run(lambda: worker.orders.append("later")).status == "blocked"
    worker.orders.append("second")
    until(lambda: ledger() == ["first", "second"])


def test_what_a_run_added_before_it_started_the_worker_is_held_back(run, payer):
    worker = payer("unprotected")
    run(lambda: (worker.orders.extend(["a", "b", "c"]), worker.thread.start()))
    run(lambda: worker.orders.append("live"), "live")
    until(lambda: "live" in ledger())
    assert ledger() == ["live"]


@pytest.mark.parametrize(("loop", "kind"), LOOPS)
def test_live_work_that_waits_for_a_worker_is_done_though_an_evaluation_starts_that(run, payer, loop, kind):
    worker = payer(loop, kind)

    def order_while_a_live_one_comes_in():
        worker.orders += [7, "replayed"]
        Context().run(worker.orders.append, "meanwhile")
        worker.thread.start()

    run(lambda: worker.orders.append(7), "live")
    run(lambda: worker.orders.append("earlier"))
    run(order_while_a_live_one_comes_in, safe_nodes=[loop, "timed"])
    until(lambda: len(ledger()) > 1 and not worker.orders)
    assert run(lambda: worker.orders.append("later"), safe_nodes=[loop, "timed"]).status == "blocked"
    assert sorted(ledger()) == ["7", "meanwhile"]


@pytest.mark.parametrize(("loop", "kind"), LOOPS)
@pytest.mark.parametrize("is_meanwhile", [False, True])
def test_a_worker_that_live_code_starts_does_nothing_that_an_evaluation_has_left(
    is_meanwhile, run, payer, loop, kind
):
    worker = payer(loop, kind)

    def serve():
        worker.orders.append(7)
        worker.thread.start()

    def evaluated():
        worker.orders.extend([7, "replayed"])
        if is_meanwhile:
            Context().run(serve)
            worker.orders.append("later")

    worker.orders.append("before")
    assert run(evaluated).status == ("blocked" if is_meanwhile else "ok")
    if not is_meanwhile:
        run(serve, "live")
    until(lambda: len(ledger()) > 1 and not worker.orders)
    assert sorted(ledger()) == ["7", "before"]


def test_what_a_job_has_left_is_there_for_its_reward_and_gone_after_it(run, payer):
    worker = payer("unprotected")
    made = run(lambda: worker.orders.append(7), reward=lambda *_: len(worker.orders))
    assert (made.reward, worker.orders) == (1, [])
    worker.orders.append(7)
    worker.thread.start()
    until(lambda: ledger() == ["7"])


@pytest.mark.parametrize("back", [lambda one: one, lambda one: f"{one} "[:-1]], ids=["itself", "a copy"])
def test_live_work_that_a_job_takes_out_and_puts_back_stays(back, run, payer):
    worker = payer("unprotected")
    worker.orders += ["first", "second"]
    run(lambda: worker.orders.append(back(worker.orders.pop(0))), safe_nodes=["unprotected", "timed"])
    worker.thread.start()
    until(lambda: ledger() == ["second", "first"])


def test_a_list_that_is_no_workers_keeps_what_a_job_adds(run, payer):
    worker, idle = payer("unprotected"), []
    run(lambda: (idle.append(idle.pop() if idle else "connection"), worker.thread.start()))
    assert idle == ["connection"]


class Batcher:
    def __init__(self, *settings):
        self.batch, self.busy, self.settings = [], threading.Lock(), settings

    def drain(self, prefix=""):
        while self.batch:
            with suppress(RuntimeError):
                Payer.pay(self, prefix + self.batch[0])
            self.batch.pop(0)
            time.sleep(0.005)
        self.busy.release()

    def order(self, name):
        self.batch.append(name)
        if len(self.batch) > 1 and self.busy.acquire(blocking=False):
            threading.Thread(target=self.drain, args=self.settings).start()


@pytest.mark.parametrize("settings", [(), (" ",)])
def test_a_worker_that_ends_when_its_list_is_empty_does_all_live_work_whoever_starts_it(settings, run, payer):
    batcher = Batcher(*settings)
    run(lambda: batcher.order("first"), "live")
    run(lambda: batcher.order("replayed"))
    until(lambda: not batcher.busy.locked())
    run(lambda: (batcher.order("second"), batcher.order("third")), "live")
    until(lambda: ledger() == ["first", "second", "third"])


@pytest.mark.parametrize("order", ["replayed", ["replayed"], Path("replayed")])
@pytest.mark.parametrize("given", ["as an argument", "as a default", "in the thread"])
def test_a_thread_that_does_the_backlog_and_then_its_own_order_is_not_started(given, order, run, payer):
    backlog = []

    def send(items, own):
        while items:
            Payer.pay(None, items.pop(0))
            time.sleep(0.005)
        Payer.pay(None, own)

    class Sender(threading.Thread):
        def run(self):
            while self.backlog:
                Payer.pay(None, self.backlog.pop(0))
                time.sleep(0.005)
            Payer.pay(None, self.own)

    def work():
        def with_default(own=order):
            while backlog:
                Payer.pay(None, backlog.pop(0))
                time.sleep(0.005)
            Payer.pay(None, own)

        sender = Sender()
        sender.backlog, sender.own = backlog, order
        threads = {
            "as an argument": threading.Thread(target=send, args=[backlog, order]),
            "as a default": threading.Thread(target=with_default),
        }
        threads.get(given, sender).start()

    run(lambda: backlog.append("live"), "live")
    with pytest.raises(InputError, match="beside work of its own"):
        run(work)
    assert run(work, safe_nodes=["send", "Sender", "with_default"]).status == "blocked"
    assert (backlog, ledger()) == (["live"], [])


def test_a_thread_that_ends_with_its_runs_order_is_not_started_on_live_work(run, payer):
    worker = payer("unprotected")

    def pay_when_first(order):
        while worker.orders.pop(0) != order:
            time.sleep(0.005)
        worker.pay(order)

    def work():
        worker.orders.append("replayed")
        threading.Thread(target=pay_when_first, args=["replayed"]).start()

    run(lambda: worker.orders.append("live"), "live")
    assert "start a thread that would take live work" in run(work, safe_nodes=["pay_when_first"]).error
    worker.thread.start()
    until(lambda: ledger() and not worker.orders)
    assert ledger() == ["live"]


def test_a_worker_with_a_setting_does_the_live_work_in_its_list_and_its_dictionary_and_no_other(run, payer):
    worker, refunds, mail = payer("unprotected"), {}, {"to": "ann"}

    def serve(host):
        while not worker.stop.wait(0.005):
            while len(worker.orders) > 1:
                worker.pay(worker.orders.pop()["to"])
            while worker.orders:
                worker.pay(worker.orders.pop(0)["to"])
            while refunds:
                worker.pay(refunds.popitem()[0])

    worker.thread = threading.Thread(target=serve, args=["localhost"], daemon=True)
    run(lambda: (worker.orders.append(mail), refunds.update(live=1)), "live")
    run(
        lambda: (worker.orders.append({**mail}), refunds.update(replayed=1), worker.thread.start()),
        safe_nodes=["serve"],
    )
    until(lambda: "live" in ledger())
    assert ledger() == ["ann", "live"]


def test_what_live_code_notes_in_a_dictionary_during_an_evaluation_is_not_dropped(run, payer):
    worker, amounts = payer("unprotected"), {}

    def serve():
        while not worker.stop.wait(0.005):
            if worker.orders:
                worker.pay(amounts.pop(worker.orders.pop(0)))

    def order(name, amount):
        amounts[name] = amount
        worker.orders.append(name)

    worker.thread = threading.Thread(target=serve, daemon=True)
    run(
        lambda: (order("replayed", 1), Context().run(order, "live", 2), worker.thread.start(), serve),
        safe_nodes=["serve"],
    )
    until(lambda: ledger() == ["2"])


@pytest.mark.parametrize("how", ["in a new list", "by a late thread", "by another team"])
def test_what_an_earlier_evaluation_has_left_is_not_taken_for_live_work(run, payer, how):
    worker = payer("unprotected")
    orders = worker.orders
    run(lambda: None, "live")
    if how == "in a new list":
        run(lambda: setattr(worker, "orders", ["earlier"]), safe_nodes=["unprotected", "timed"])
    elif how == "by another team":
        run(lambda: orders.append("earlier"))
    else:
        late = threading.Thread(target=lambda: worker.go.wait(30) and orders.append("earlier"), daemon=True)
        run(late.start)
        worker.go.set()
        late.join()
    run(worker.thread.start)
    until(lambda: not worker.orders)
    worker.orders.append("live")
    until(lambda: "live" in ledger())
    assert ledger() == ["live"]


def test_a_new_list_is_not_taken_for_live_work_while_an_earlier_runs_thread_goes_on(run, payer):
    worker = payer("unprotected")
    run(lambda: None, "live")
    late = threading.Thread(target=lambda: worker.go.wait(30), daemon=True)
    run(late.start)
    run(lambda: setattr(worker, "orders", ["earlier"]), safe_nodes=["unprotected", "timed"])
    run(worker.thread.start)
    until(lambda: not worker.orders)
    worker.go.set()
    worker.orders.append("live")
    until(lambda: "live" in ledger())
    assert ledger() == ["live"]


def in_an_attribute():
    return type("Own", (), {"__init__": lambda self: setattr(self, "orders", [])})()


def in_a_slot():
    box = type("Slotted", (), {"__slots__": ["orders"]})()
    box.orders = []
    return box


def in_an_inherited_slot():
    box = type("Inheriting", (type(in_a_slot()),), {})()
    box.orders = []
    return box


class InAModel(BaseModel):
    orders: list = []


def in_a_class():
    return type("Shared", (), {"orders": []})()


def desk_of(make, stop):
    box = make()

    def serve():
        while not stop.wait(0.005):
            if box.orders:
                batch, box.orders = box.orders, []
                for one in batch:
                    Payer.pay(None, one)

    def order(name):
        box.orders.append(name)

    def change(how):
        box.orders = how(box.orders)

    return serve, order, change


def desk_in_a_closure(stop):
    orders = []

    def serve():
        nonlocal orders
        while not stop.wait(0.005):
            if orders:
                batch, orders = orders, []
                for one in batch:
                    Payer.pay(None, one)

    def order(name):
        orders.append(name)

    def change(how):
        nonlocal orders
        orders = how(orders)

    return serve, order, change


@pytest.fixture(params=[in_an_attribute, in_a_slot, in_an_inherited_slot, InAModel, in_a_class, None])
def desk(request, payer):
    """A worker's thread, a function that adds to its list, and one that changes or replaces that."""
    worker = payer("unprotected")
    serve, *others = desk_of(request.param, worker.stop) if request.param else desk_in_a_closure(worker.stop)
    worker.thread = threading.Thread(target=serve, daemon=True)
    return worker.thread, *others


LIVE_CHANGES = {
    "a longer list": (lambda orders: [*orders, "new"], ["new", "old"]),
    "a shorter list": (lambda orders: [one for one in orders if one != "old"], []),
    "in place": (lambda orders: operator.iadd(orders, ["new"]), ["new", "old"]),
}


@pytest.mark.parametrize("how", LIVE_CHANGES)
@pytest.mark.parametrize("starter", ["the run", "a later run", "live code"])
def test_live_code_may_change_a_waiting_list_in_any_way_during_an_evaluation(starter, how, run, desk):
    (thread, order, change), (changed, kept) = desk, LIVE_CHANGES[how]
    begun, done = threading.Event(), threading.Event()

    def evaluated():
        order("before")
        begun.set()
        done.wait(30)
        order("after")
        if starter == "the run":
            thread.start()

    run(lambda: order("old"), "live")
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(run, evaluated)
        begun.wait(30)
        change(changed)
        done.set()
        # With no live work left, the worker is the run's own, and may get to its orders before it ends.
        assert job.result().status in ("ok", *["blocked"] * (starter == "the run" and not kept))
    if starter != "the run":
        run(thread.start, "live" if starter == "live code" else "eval")
    run(lambda: order("last"), "live")
    until(lambda: "last" in ledger())
    assert sorted(ledger()) == ["last", *kept]


class Private:
    def __init__(self, stop):
        self.stop, self.__orders = stop, []

    def order(self, name):
        self.__add(name)

    def __add(self, name):
        self.__orders.append(name)

    def serve(self):
        while not self.stop.wait(0.005):
            while self.__orders:
                Payer.pay(None, self.__orders.pop(0))


class PrivateInAModel(BaseModel):
    _orders: list = []
    _stop: threading.Event

    def __init__(self, stop):
        super().__init__()
        self._stop = stop

    def order(self, name):
        self._orders.append(name)

    def serve(self):
        while not self._stop.wait(0.005):
            while self._orders:
                Payer.pay(None, self._orders.pop(0))


def with_class_methods(stop):
    class Desk:
        orders: ClassVar = deque()

        def __getattribute__(self, name):
            looked_up.append(name)
            return object.__getattribute__(self, name)

        @classmethod
        def order(cls, name):
            cls.orders.append(name)

        @classmethod
        def serve(cls):
            while not stop.wait(0.005):
                while cls.orders:
                    Payer.pay(None, cls.orders.popleft())

    looked_up = deque(maxlen=5)
    return Desk()


@pytest.mark.parametrize("make", [Private, PrivateInAModel, with_class_methods])
@pytest.mark.parametrize("starter", ["the app", "an evaluation", "a later live run"])
def test_a_worker_does_only_live_work_however_its_class_keeps_the_list(starter, make, run, payer):
    worker = payer("unprotected")
    own = make(worker.stop)

    def start():
        worker.thread = threading.Thread(target=own.serve, daemon=True)
        worker.thread.start()

    def work(name, starts):
        own.order(name)
        if starts:
            start()

    if starter == "the app":
        start()
    run(lambda: work("replayed", starter == "an evaluation"))
    run(lambda: work("live", starter == "a later live run"), "live")
    until(lambda: "live" in ledger())
    assert ledger() == ["live"]


class Outbox(list):
    def put(self, text):
        self += text.split()


def enqueue(items, more):
    items += more


@pytest.mark.parametrize("how", ["by a helper", "by an operator", "by its own method"])
def test_an_addition_that_cannot_be_watched_is_refused(how, run, payer):
    worker = payer("unprotected", Outbox if how == "by its own method" else list)
    work = {
        "by a helper": lambda: enqueue(worker.orders, ["replayed"]),
        "by an operator": lambda: operator.iadd(worker.orders, ["replayed"]),
        "by its own method": lambda: worker.orders.put("replayed"),
    }[how]
    worker.thread.start()
    with pytest.raises(InputError, match='which "unprotected" uses'):
        run(work)


def test_no_live_item_is_pushed_out_of_a_bounded_deque(run, payer):
    worker = payer("retrying", lambda: deque(maxlen=1))
    run(lambda: worker.orders.append("live"), "live")
    assert run(lambda: worker.orders.append("replayed")).status == "blocked"
    worker.thread.start()
    until(lambda: ledger() == ["live"])


def test_live_work_that_comes_into_a_dictionary_during_an_evaluation_is_done(run, payer):
    worker = payer("from_a_dictionary", dict)
    run(lambda: None, "live")
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(run, lambda: (worker.dawdle(), worker.thread.start()))
        worker.begun.wait(30)
        worker.orders["live"] = 1
        worker.go.set()
        assert job.result().status == "ok"
    until(lambda: not worker.orders)
    until(lambda: ledger() == ["live"])


def test_a_list_that_its_worker_has_swapped_during_a_job_is_still_watched(run, desk):
    thread, order, _ = desk
    thread.start()

    def evaluated():
        Context().run(order, "live")
        until(ledger)
        order("replayed")

    assert run(evaluated).status == "blocked"
    order("last")
    until(lambda: "last" in ledger())
    assert ledger() == ["live", "last"]


def test_an_app_with_a_stopwatch_and_no_thread_has_no_list_watched(run):
    class Timer:
        pass

    laps = []
    assert run(lambda: (laps.append(Timer()), laps.pop(), list.append is APPEND)[-1]).output == "True"


def test_a_safe_nodes_work_is_not_dropped_for_live_work(run, payer):
    worker = payer("unprotected")
    run(lambda: worker.orders.append("live"), "live")
    run(lambda: (worker.orders.append("vouched"), worker.thread.start()), safe_nodes=["work"])
    until(lambda: ledger() == ["live", "vouched"])


def test_only_what_a_guarded_run_was_seen_to_add_is_dropped(run, payer):
    worker = payer("opening")
    worker.orders.append("before")
    run(lambda: (worker.thread.start(), worker.orders.extend(iter(["replayed"]))))
    worker.orders += ["added"]
    worker.orders[:0] = ["sliced"]
    worker.orders.append("appended")
    until(lambda: len(ledger()) == 4)
    assert sorted(ledger()) == ["added", "appended", "before", "sliced"]


@pytest.mark.parametrize("starter", ["the app", "an evaluation"])
def test_the_methods_of_lists_are_put_back_while_the_worker_goes_on(run, payer, starter):
    worker = payer("retrying", deque)
    worker.thread.start() if starter == "the app" else run(worker.thread.start)
    assert run(lambda: list.append is APPEND).output == "False"
    run(lambda: None, "live")
    until(lambda: list.append is APPEND)
    worker.orders += ["live"]
    until(lambda: ledger() == ["live"])


def test_a_thread_that_outlives_its_run_still_cannot_add_to_a_polled_list(run, payer):
    worker, errors = payer("unprotected"), []

    def late():
        time.sleep(20 * pollers._LIFT_SECONDS)
        try:
            worker.orders.append("replayed")
        except RuntimeError as error:
            errors.append(str(error))

    worker.thread.start()
    run((thread := threading.Thread(target=late)).start)
    thread.join()
    assert ("polls a list" in errors[0], ledger()) == (True, [])


def test_the_replaced_methods_can_be_pickled_copied_and_kept(run, payer):
    payer("unprotected").thread.start()
    items, kept = [], []

    def use():
        kept.extend([items.append, list.append])
        function, method, queue = pickle.loads(pickle.dumps([list.append, items.append, deque([1])]))
        function(method.__self__, 1)
        return method.__self__, copy.deepcopy(queue), function is APPEND

    assert run(use).output == "([1], deque([1]), False)"
    until(lambda: list.append is APPEND)
    kept[0](1)
    kept[1](items, 2)
    assert items == [1, 2]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("catches", [False, True])
def test_a_loop_that_was_given_its_runs_order_is_neither_freed_nor_started_again(run, payer, catches):
    worker = payer("unprotected")

    def remind(order):
        while not worker.stop.wait(0.005):
            worker.begun.set()
            with suppress(RuntimeError if catches else ()):
                worker.pay(order)

    worker.thread = threading.Thread(target=remind, args=["replayed"])
    run(worker.thread.start)
    run(lambda: None, "live")
    for _ in range(2):
        worker.begun.clear()
        until(lambda: worker.begun.is_set() or not worker.thread.is_alive())
    assert ledger() == []


def test_a_worker_that_polls_something_else_is_free_from_the_next_live_run(run, payer):
    table, dictionary = payer("from_a_table"), payer("from_a_dictionary", dict)
    run(
        lambda: (table.thread.start(), dictionary.thread.start(), dictionary.orders.update(replayed=1)),
        safe_nodes=["from_a_dictionary", "timed"],
    )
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


def test_a_list_that_a_thread_only_reads_fetches_or_also_fills_is_no_work(run):
    latencies, window, stop = [], deque(), threading.Event()

    hosts = []

    def report():
        nonlocal hosts
        while not stop.wait(0.005):
            hosts = sorted("ab")
            window.append(len(latencies))
            window.popleft()

    (thread := threading.Thread(target=report)).start()
    made = run(lambda: (latencies.append(1), window.append(1), list.append is APPEND)[-1])
    stop.set()
    thread.join()
    assert made.output == "True"
