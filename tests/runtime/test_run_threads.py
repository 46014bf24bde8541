"""A thread belongs to the run that started it, and a pool's work to the run that submitted it."""

import asyncio
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from multiprocessing.pool import ThreadPool
from pathlib import Path
from queue import PriorityQueue, Queue, SimpleQueue
from typing import Any

import pytest
from langchain_core.language_models import FakeListChatModel
from langchain_core.tools import tool
from langgraph.config import get_config, get_stream_writer

from apps import chain
from mapl_flow import CapError, Task, Team, cap, is_live, record, replay
from mapl_flow.core.errors import BlockedError
from mapl_flow.jobs.rollouts import Rollouts
from outages import until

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


@pytest.mark.parametrize("way", WAYS)
def test_a_thread_outside_any_run_counts_against_the_cap_around_it(way):
    team = team_of(lambda: LLM.invoke("x"))

    def twice():
        team.invoke("x")
        with suppress(CapError):
            return LLM.invoke("x")

    with cap(calls=1) as spent:
        assert (way(twice), spent.calls) == (None, 1)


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


def test_a_cap_ends_with_its_block_also_for_a_thread_that_was_started_within_it():
    go, answers = threading.Event(), []
    thread = threading.Thread(target=lambda: go.wait(30) and answers.extend(LLM.batch(["x"] * 3)))
    with cap(calls=10) as outer:
        with cap(calls=1) as inner:
            team_of(lambda: (thread.start(), LLM.invoke("x"))).invoke("x")
        go.set()
        thread.join()
    assert (len(answers), inner.calls, outer.calls) == (3, 1, 4)


@pytest.mark.parametrize("is_team", [True, False])
@pytest.mark.parametrize("when", ["within", "across", "after"])
def test_a_graph_in_the_background_is_stored_whole_and_once(store, when, is_team):
    begun, go = threading.Event(), threading.Event()

    def slow(_):
        first = LLM.invoke("first").text
        begun.set()
        return {"output": go.wait(30) and first}

    graph = chain(("slow", slow), ("last", lambda _: {"output": LLM.invoke("last").text}))
    graph.name = "other"
    other = Team(graph, name="other") if is_team else graph
    thread = threading.Thread(
        target=lambda: (when != "after" or go.wait(30)) and other.invoke({"input": "y"})
    )

    def work():
        thread.start()
        if when == "within":
            go.set()
            thread.join()
        assert when == "after" or begun.wait(30)
        return LLM.invoke("own").text

    with record(store) as recording:
        team_of(work).invoke("x")
        go.set()
        thread.join()
    runs = [store.run(run) for run in recording.run_ids]
    found = [(run.team, run.input, run.status, [call.agent for call in run.calls]) for run in runs]
    if when == "within":
        assert found == [("app", "x", "ok", ["slow", "last", "work"])]
    else:
        assert found == [("app", "x", "ok", ["work"]), ("other", "y", "ok", ["slow", "last"])]
        assert [call.answered_by for call in replay(other, runs[1]).calls] == ["log", "log"]
    assert ({call.status for run in runs for call in run.calls}, recording.handler._traces) == ({"ok"}, {})


def test_a_call_that_its_run_did_not_wait_for_keeps_its_answer_and_is_late_in_a_replay_too(store):
    model = held()

    def hedge():
        asked = pool.submit(model.invoke, "x")
        assert model.begun.wait(30)
        try:
            return asked.result(0 if is_live() else 30).text
        except TimeoutError:
            return "Too slow."

    team = team_of(hedge)
    with record(store) as recording, ThreadPoolExecutor() as pool:
        team.invoke("x")
        store.add_reward(recording.run_ids[0], 0.5)
        model.go.set()
    (run,) = map(store.run, recording.run_ids)
    assert [(call.status, call.output) for call in run.calls] == [("abandoned", "A late answer.")]
    assert (run.output, run.reward, recording.handler._traces) == ("Too slow.", 0.5, {})
    with ThreadPoolExecutor() as pool:
        again = replay(team, run)
    assert (again.output, again.calls[0].answered_by, list(again.drift)) == ("Too slow.", "log", [])


class Held(FakeListChatModel):
    begun: Any
    go: Any

    def _call(self, *_, **__):
        self.begun.set()
        return self.go.wait(30) and "A late answer."


def held():
    return Held(responses=[], begun=threading.Event(), go=threading.Event())


def test_a_redact_may_wait_for_the_thread_of_a_late_call_whose_answer_is_then_stored_first(store):
    model, waited = held(), []
    thread = threading.Thread(target=model.invoke, args=("x",))

    def redact(text):
        if text == "Too slow." and not model.go.is_set():
            model.go.set()
            # It has reported its call, and now waits its turn to be redacted.
            waited.append(until(lambda: not recording.handler._late))
        return text

    with record(store, redact=redact) as recording:
        team_of(lambda: thread.start() or (model.begun.wait(30) and "Too slow.")).invoke("x")
        thread.join()
    (run,) = store.runs()
    assert waited and [(call.status, call.output) for call in run.calls] == [("abandoned", "A late answer.")]


def test_a_runs_first_form_does_not_replace_the_one_with_a_late_answer(store, monkeypatch):
    model, forms, offer = held(), [], store.writer.offer
    thread = threading.Thread(target=model.invoke, args=("x",))
    monkeypatch.setattr(store.writer, "offer", lambda run, _: forms.append(run))
    with record(store):
        team_of(lambda: thread.start() or model.begun.wait(30)).invoke("x")
        model.go.set()
        thread.join()
    for form in reversed(forms):
        offer(form)
    (run,) = store.runs()
    assert (len(forms), run.calls[0].output) == (2, "A late answer.")


@pytest.mark.parametrize("when", ["as its answer is read", "as it is redacted"])
def test_a_dropped_stream_may_be_collected_while_its_run_ends(store, when):
    streams = []

    def peek(_):
        streams.append(LLM.stream("x"))
        return {"output": next(streams[0]).text}

    def collect(now, text):
        if now == when:
            streams.clear()
        return text

    team = Team(chain(("peek", peek)), output=lambda state: collect("as its answer is read", state["output"]))
    recording = record(store, redact=lambda text: collect("as it is redacted", text) if streams else text)
    app = threading.Thread(target=team.invoke, args=("x", {"callbacks": [recording.handler]}), daemon=True)
    app.start()
    app.join(30)
    assert not app.is_alive()
    (run,) = store.runs()
    assert (run.status, run.output, [call.output for call in run.calls], streams) == ("ok", "A", ["A"], [])


def test_a_call_in_a_task_that_outlives_its_run_keeps_its_answer(store):
    model, tasks = held(), []

    async def start(_):
        tasks.append(asyncio.create_task(model.ainvoke("x")))
        return {"output": str(await asyncio.to_thread(model.begun.wait, 30))}

    async def main():
        await chain(("start", start)).ainvoke({"input": "x"})
        model.go.set()
        await tasks[0]

    with record(store) as recording:
        asyncio.run(main())
    (run,) = store.runs()
    assert [(call.status, call.output) for call in run.calls] == [("abandoned", "A late answer.")]
    assert (recording.handler._traces, recording.handler._late) == ({}, {})


def test_a_call_that_never_tells_of_its_end_is_let_go(store, monkeypatch):
    monkeypatch.setattr("mapl_flow.runtime.recording.recorder.LONGEST_RUN_SECONDS", 0)
    model = held()

    async def give_up(_):
        asked = asyncio.create_task(model.ainvoke("x"))
        await asyncio.to_thread(model.begun.wait, 30)
        asked.cancel()
        await asyncio.wait([asked])
        return {"output": str(model.go.set())}

    with record(store) as recording:
        asyncio.run(chain(("give_up", give_up)).ainvoke({"input": "x"}))
    assert [call.status for call in store.run(recording.run_ids[0]).calls] == ["cancelled"]
    assert recording.handler._traces == {}


def test_a_call_that_outlives_a_jobs_live_run_keeps_its_answer_and_the_run_its_score(store):
    model = held()
    thread = threading.Thread(target=model.invoke, args=("x",))
    team = team_of(lambda: thread.start() or model.begun.wait(30))
    team.reward = lambda *_: 0.5

    for made in Rollouts(team, [Task("x")], store, "live"):
        model.go.set()
        thread.join()
        assert made.calls[0].status == "cancelled"
    store.writer.secure()
    (run,) = store.runs()
    assert [(call.status, call.output) for call in run.calls] == [("abandoned", "A late answer.")]
    assert (run.reward, len(run.feedback), run.seed) == (0.5, 1, made.seed)


@pytest.mark.parametrize("kind", [Queue, SimpleQueue])
@pytest.mark.parametrize("first", [["blocked"], []], ids=["given work", "given none"])
def test_a_worker_that_an_evaluation_started_does_the_work_of_later_live_runs(store, kind, first):
    work, results = kind(), []

    def serve():
        while order := work.get():
            results.append(try_refund(order))

    def hand_over():
        done = len(results)
        if not worker.ident:
            worker.start()
        if first or is_live():
            work.put(8)
            until(lambda: len(results) > done)

    worker = threading.Thread(target=serve, daemon=True)
    evaluated(store, team := team_of(hand_over))
    team.invoke("x")
    work.put(None)
    assert results == [*first, "done"]


def test_a_request_that_takes_a_connection_which_an_evaluation_added_to_a_pool_stays_live(store):
    pool = Queue()
    evaluated(store, team_of(lambda: pool.put(sqlite3.connect(":memory:", check_same_thread=False))))
    assert in_thread(lambda: (pool.get().close(), is_live())) == (None, True)


def test_a_team_in_a_background_task_is_stored_whole(store):
    begun, go, tasks = asyncio.Event(), asyncio.Event(), []

    async def slow(_):
        begun.set()
        await go.wait()
        return {"output": (await LLM.ainvoke("x")).text}

    async def start(_):
        tasks.append(asyncio.create_task(Team(chain(("slow", slow)), name="other").ainvoke("y")))
        return {"output": str(await begun.wait())}

    async def main():
        await Team(chain(("start", start)), name="app").ainvoke("x")
        go.set()
        await tasks[0]

    with record(store):
        asyncio.run(main())
    found = [(run.team, run.status, len(run.calls)) for run in store.runs()]
    assert found == [("app", "ok", 0), ("other", "ok", 1)]


def test_a_thread_has_no_config_of_its_run_and_gives_none_to_a_graph(store):
    inner = chain(("inner", lambda _: {"output": get_config()["metadata"].get("thread_id", "none")}))

    def work():
        with pytest.raises(RuntimeError, match="outside of a runnable context"):
            get_stream_writer()
        return inner.invoke({"input": "x"}, {"tags": ["own"]})["output"], LLM.invoke(
            "x", {"tags": ["own"]}
        ).text

    with record(store):
        state = team_of(lambda: in_thread(work)).invoke("x", {"configurable": {"thread_id": "outer"}})
    assert state["output"] == "('none', 'An answer.')"
    assert [[call.agent for call in run.calls] for run in store.runs()] == [["work"]]


@pytest.mark.parametrize("kind", [Queue, PriorityQueue])
def test_a_worker_from_before_any_run_pays_only_for_live_runs(store, kind):
    orders, results = kind(), Queue()
    worker = threading.Thread(target=lambda: [results.put(try_refund(n)) for n in iter(orders.get, 0)])
    worker.start()

    def send(order):
        orders.put(order)
        return results.get(timeout=30)

    try:
        assert evaluated(store, team_of(lambda: send(1))).status == "blocked"
        assert (team_of(lambda: send(2)).invoke("x")["output"], send(3)) == ("done", "done")
        assert evaluated(store, team_of(lambda: send(4))).status == "blocked"
    finally:
        orders.put(0)
    assert PAID == [2, 3]


@pytest.mark.parametrize("starter", ["the app", "an evaluation"])
def test_a_worker_that_catches_no_error_outlives_what_is_held_back(store, starter):
    orders = Queue()

    def serve():
        while order := orders.get():
            try:
                refund.invoke({"order": order})
            finally:
                orders.task_done()

    worker = threading.Thread(target=serve, daemon=True)
    worker.start() if starter == "the app" else evaluated(store, team_of(worker.start))
    for order in (1, 2):
        team = team_of(lambda order=order: orders.put(order) or orders.join())
        assert evaluated(store, team).status == "blocked"
        # More than Python's stack would hold, if each start were within the one before.
        evaluated(store, team_of(lambda: [orders.put(9) for _ in range(400)] and orders.join()))
        team.invoke("x")
    orders.put(0)
    worker.join()
    assert PAID == [1, 2]


def test_a_worker_that_was_waiting_before_the_guards_were_installed_is_guarded():
    program = """
import queue, threading
orders, seen = queue.Queue(), queue.Queue()
threading.Thread(target=lambda: [seen.put(is_live()) for _ in iter(orders.get, None)], daemon=True).start()

from langgraph.graph import START, StateGraph
from mapl_flow import Team, evaluate, is_live

def send(state):
    orders.put("order")
    print(seen.get(timeout=30))
    return {"output": ""}

graph = StateGraph(dict).add_node(send).add_edge(START, "send").compile()
team = Team(graph, name="app", input=lambda task: {}, reward=lambda task, run: 1)
evaluate(team, ["x"])
team.invoke({})
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "False\nTrue\n", done.stderr


def test_a_caller_that_reads_what_an_evaluation_has_sent_stays_live(store):
    progress = Queue()
    evaluated(store, team_of(lambda: [progress.put(step) for step in "abc"]))
    assert (progress.get(), progress.get(), is_live()) == ("a", "b", True)
    assert (
        in_thread(lambda: team_of(lambda: (progress.get(), is_live())).invoke("x"))["output"] == "('c', True)"
    )


def test_a_thread_of_a_safe_node_may_start_a_process_also_within_a_graph(store):
    inner = chain(("inner", lambda _: {"output": str(subprocess.run(["true"]).returncode)}))
    team = team_of(lambda: in_thread(lambda: inner.invoke({"input": "x"})["output"]))
    assert evaluated(store, Team(team.graph, name="app", safe_nodes=["work"])).output == "0"


def test_a_live_job_lets_the_call_of_a_thread_that_outlives_its_run_finish(provider, store):
    run_ended, answers = threading.Event(), []
    # Long enough for a job that did not wait to have ended.
    provider.answer = lambda _: run_ended.wait(30) and not threading.Event().wait(0.5) and "Noted."
    writer = provider.agent("writer")
    thread = threading.Thread(target=lambda: answers.append(writer.invoke("x").text))
    team = team_of(lambda: (thread.start(), until(lambda: provider.requests), "done")[-1])
    (run,) = Rollouts(team, [Task("x")], store, "live", on_run=lambda _: run_ended.set())
    thread.join()
    assert (run.status, answers) == ("ok", ["Noted."])


LATE_APP = """
import asyncio, threading, time
from concurrent.futures import ThreadPoolExecutor
from langchain_core.language_models import FakeListChatModel
from apps import chain
from mapl_flow import Team

slow = FakeListChatModel(responses=["Noted."], sleep=0.2)
other = Team(chain(("note", lambda _: {"output": slow.invoke("x").text})), name="other")
pool, tasks = ThreadPoolExecutor(), []

def later(text):
    time.sleep(0.4)
    other.invoke(text)

async def work(state):
    threading.Thread(target=other.invoke, args=["across"]).start()
    threading.Thread(target=later, args=["after"]).start()
    threading.Thread(target=threading.Event().wait, args=[25], daemon=True).start()
    pool.submit(later, "in a pool")
    tasks.append(asyncio.create_task(other.ainvoke("in a task")))
    await asyncio.sleep(0.05)
    return {"output": "done"}

build = lambda: chain(("work", work))
"""


@pytest.mark.timeout(20)
def test_the_command_run_stores_what_its_runs_leave_going_and_waits_for_no_daemon(store, cli):
    Path("app.py").write_text(LATE_APP)
    Path("team.yaml").write_text("name: app\ngraph: app.py:build\n")
    assert [run["output"] for run in cli("run", "team.yaml", "--input", "x", "--json").lines] == ["done"]
    found = {run.input: (run.team, run.status, [call.status for call in run.calls]) for run in store.runs()}
    assert found.pop("x")[:2] == ("app", "ok")
    assert found == dict.fromkeys(("across", "after", "in a pool", "in a task"), ("other", "ok", ["ok"]))
