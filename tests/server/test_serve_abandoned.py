"""What a server keeps of a request that it did not live to end, and of work that outlives its request."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from apps import chain
from browsing import Reader
from mapl_flow import Team
from mapl_flow.core.records import new_id
from mapl_graphs import single
from serving import http, serving, until


def test_a_request_in_progress_is_noted_until_it_ends_and_an_abandoned_run_is_shown(provider, store, cli):
    go_on = threading.Event()
    provider.answer = lambda _: "Hello." if go_on.wait(60) else ""
    spool, body = store.writer.spool, {"model": "t", "messages": [{"role": "user", "content": "Anyone?"}]}
    with serving(store, single([provider.agent("a")], name="t")) as address, ThreadPoolExecutor() as pool:
        asked = pool.submit(http.post, f"{address}/v1/chat/completions", json=body)
        ((_, noted),) = until(lambda: list(spool.entries()))
        go_on.set()
        assert asked.result().headers["X-Mapl-Flow-Run"] == noted.run
        until(lambda: not list(spool.entries()))
        assert [run.status for run in store.runs()] == ["ok"]

        noted = replace(noted, run=(other := new_id()), record=replace(noted.record, id=other))
        store.writer.submit(noted.record).result()
        assert noted.run[:8] in cli("runs", "list", "--status", "abandoned").out
        assert "abandoned" in cli("runs", "show", noted.run).out
        assert "Anyone?" in Reader(address).get("/ui/runs", status="abandoned").text
        assert "Its process ended" in Reader(address).get(f"/ui/runs/{noted.run}").text
        assert "mapl_flow_runs_spooled 0.0" in http.get(f"{address}/metrics").text


@pytest.mark.parametrize("when", ["across", "after"])
def test_a_team_that_outlives_its_request_is_answered_and_stored_as_a_run_of_its_own(provider, store, when):
    answered = threading.Event()
    provider.answer = lambda _: "Noted." if answered.wait(60) else ""
    notes = single([provider.agent("writer")], name="notes")
    thread = threading.Thread(target=lambda: (when == "across" or answered.wait(60)) and notes.invoke("y"))

    def start(_):
        thread.start()
        until(lambda: when == "after" or provider.requests)
        return {"output": "Hello."}

    body = {"model": "app", "messages": [{"role": "user", "content": "x"}]}
    with serving(store, Team(chain(("start", start)), name="app")) as address:
        reply = http.post(f"{address}/v1/chat/completions", json=body).json()
        answered.set()
        thread.join()
    runs = list(store.runs())
    assert [(run.team, run.status, run.output, [call.status for call in run.calls]) for run in runs] == [
        ("app", "ok", "Hello.", []),
        ("notes", "ok", "Noted.", ["ok"]),
    ]
    assert runs[0].id == reply["id"]


def test_a_call_that_outlives_its_request_keeps_its_answer(provider, store):
    answered = threading.Event()
    provider.answer = lambda _: "Noted." if answered.wait(60) else ""
    thread = threading.Thread(target=provider.agent("writer").invoke, args=("y",))

    def start(_):
        thread.start()
        until(lambda: provider.requests)
        return {"output": "Hello."}

    body = {"model": "app", "messages": [{"role": "user", "content": "x"}]}
    with serving(store, Team(chain(("start", start)), name="app")) as address:
        reply = http.post(f"{address}/v1/chat/completions", json=body).json()
        answered.set()
        thread.join()
    (run,) = store.runs()
    assert [(call.status, call.output) for call in run.calls] == [("abandoned", "Noted.")]
    assert (run.id, run.output) == (reply["id"], "Hello.")
