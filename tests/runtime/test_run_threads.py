"""A thread belongs to the run that started it, and a pool's work to the run that submitted it."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from multiprocessing.pool import ThreadPool
from queue import Queue

import pytest
from langchain_core.language_models import FakeListChatModel
from langchain_core.tools import tool

from apps import chain
from mapl_flow import Task, Team, cap, is_live, record, replay
from mapl_flow.core.errors import BlockedError
from mapl_flow.jobs.rollouts import Rollouts

LLM = FakeListChatModel(responses=["An answer."])
PAID = []


@tool
def refund(order: int) -> str:
    """Pay back."""
    PAID.append(order)
    return "done"


def try_refund(order=7):
    try:
        return refund.invoke({"order": order})
    except BlockedError:
        return "blocked"


def in_thread(work, make=lambda body: threading.Thread(target=body)):
    results = []
    thread = make(lambda: results.append(work()))
    thread.start()
    thread.join()
    return results[0]


def in_subclass(work):
    return in_thread(work, lambda body: type("Own", (threading.Thread,), {"run": lambda _: body()})())


def in_executor(work):
    with ThreadPoolExecutor() as pool:
        return pool.submit(work).result()


def in_callback(work):
    results, go = Queue(), threading.Event()
    with ThreadPoolExecutor() as pool:
        pool.submit(go.wait, 30).add_done_callback(lambda _: results.put(work()))
        go.set()
    return results.get(timeout=30)


def in_loop(work):
    async def main():
        return await asyncio.get_running_loop().run_in_executor(None, work)

    return asyncio.run(main())


def in_pool(work):
    with ThreadPool(1) as pool:
        return pool.map(lambda _: work(), [0])[0]


WAYS = [
    in_thread,
    in_subclass,
    in_executor,
    in_callback,
    in_loop,
    in_pool,
    lambda work: in_thread(work, lambda body: threading.Timer(0, body)),
    lambda work: in_thread(lambda: in_executor(work)),
]


@pytest.fixture(autouse=True)
def _unpaid():
    PAID.clear()


def team_of(work):
    return Team(chain(("work", lambda state: {"output": str(work())})), name="app")


def evaluated(store, team):
    (run,) = Rollouts(team, [Task("x")], store, "eval")
    return run


@pytest.mark.parametrize("way", WAYS)
def test_a_thread_is_recorded_replayed_and_guarded_with_its_run(store, way):
    seen = []
    team = team_of(lambda: way(lambda: (seen.append(is_live()), LLM.invoke("x").text, try_refund())[1:]))
    assert evaluated(store, team).status == "blocked"
    with record(store):
        team.invoke("x")
    (run,) = store.runs(origin="live")
    assert [(call.agent, call.output) for call in run.calls] == [("work", "An answer."), ("work", "done")]
    assert [call.answered_by for call in replay(team, run).calls] == ["log", "log"]
    assert (seen, PAID) == ([False, True, False], [7])


@pytest.mark.parametrize("way", [in_thread, in_executor, in_pool])
def test_a_thread_counts_against_its_runs_cap(way):
    with cap(calls=5) as spent:
        team_of(lambda: way(lambda: LLM.invoke("x"))).invoke("x")
    assert spent.calls == 1


def test_a_shared_pool_that_an_evaluation_started_serves_each_caller_as_its_own(store):
    with ThreadPoolExecutor(1) as pool:
        team = team_of(lambda: pool.submit(is_live).result())
        assert evaluated(store, team).output == "False"
        assert (team.invoke("x")["output"], pool.submit(try_refund).result()) == ("True", "done")
        assert evaluated(store, team).output == "False"


def test_a_thread_that_outlives_an_evaluation_does_not_pay_even_on_a_reply_from_outside(store):
    replies, results = Queue(), Queue()
    late = lambda: results.put((replies.get(timeout=30), is_live(), try_refund()))  # noqa: E731
    assert evaluated(store, team_of(lambda: threading.Thread(target=late).start())).status == "ok"
    replies.put("go")
    assert (results.get(timeout=30), PAID) == (("go", False, "blocked"), [])


@pytest.mark.parametrize("first", ["eval", "live"])
def test_a_queues_worker_serves_each_item_in_the_run_that_sent_it(store, first):
    orders, results = Queue(), Queue()
    worker = threading.Thread(target=lambda: [results.put(try_refund(n)) for n in iter(orders.get, None)])

    def send(order):
        orders.put(order)
        if not worker.ident:
            worker.start()
        return results.get(timeout=30)

    try:
        list(Rollouts(team_of(lambda: send(1)), [Task("x")], store, first))
        with record(store) as recording:
            team_of(lambda: send(2)).invoke("y")
        assert evaluated(store, team_of(lambda: send(3))).status == "blocked"
        assert send(4) == "done"
    finally:
        orders.put(None)
    assert {"eval": [2, 4], "live": [1, 2, 4]}[first] == PAID
    assert [call.tool for call in store.run(recording.run_ids[0]).calls] == ["refund"]


def test_a_thread_that_outlives_a_live_run_starts_runs_of_its_own(store):
    go, other = threading.Event(), Team(chain(("work", lambda _: {"output": "ok"})), name="other")
    thread = threading.Thread(target=lambda: go.wait(30) and other.invoke("later"))
    recording = record(store).start()
    try:
        list(Rollouts(team_of(thread.start), [Task("x")], store, "live"))
        go.set()
        thread.join()
    finally:
        recording.stop()
    assert [(run.team, run.input) for run in store.runs()] == [("app", "x"), ("other", "later")]


def test_a_tracing_librarys_uploader_belongs_to_no_run(store):
    seen = []

    def upload():
        seen.append(is_live())

    upload.__module__ = "langsmith._internal._background_thread"
    thread = threading.Thread(target=upload)
    evaluated(store, team_of(lambda: (thread.start(), thread.join())))
    assert seen == [True]


def test_a_thread_gets_nothing_of_the_apps_own(store):
    own = ContextVar("own", default="unset")
    own.set("set")
    team = team_of(lambda: in_thread(lambda: (own.get(), LLM.invoke("x").text)))
    chunks = list(team.stream("x", stream_mode=["messages", "updates"]))
    assert chunks == [("updates", {"work": {"output": "('unset', 'An answer.')"}})]
    with record(store) as recording:
        in_thread(lambda: team.invoke("x"))
    assert recording.run_ids == []
