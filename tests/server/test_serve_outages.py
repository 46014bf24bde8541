"""What a server answers while its database is down or hung, and while its disk is full."""

import errno
import json

import pytest

from mapl_flow import Run, Task, new_version, promote
from mapl_flow.server import app, refusals, served
from mapl_flow.store import outages, writer
from mapl_flow.store.spool import Spool
from mapl_flow.store.spool_entries import Spooled
from mapl_flow.teams import live_version
from mapl_graphs import single
from outages import only_postgresql
from serving import http, serving, until


@pytest.fixture
def impatient(monkeypatch):
    def shorten():
        for module in (app, refusals, served, outages, writer, live_version):
            monkeypatch.setattr(module, "PATIENCE", 0.1)

    return shorten


def ask(url, model="t/a", run="", **more):
    body = {"model": model, "messages": [{"role": "user", "content": "Hi"}], **more}
    return http.post(f"{url}/v1/chat/completions", json=body, headers={"X-Mapl-Flow-Run": run})


@only_postgresql
@pytest.mark.parametrize("how", ["cut", "hang"])
def test_every_way_to_name_a_version_works_without_the_database(provider, fault, impatient, how):
    store = fault.store
    team = single([provider.agent("a")], name="t").with_version("live", store)
    for text in ("One.", "Two.", "Three."):
        new_version(team, {"a": {"instructions": text}})
    with serving(store, team) as url:
        began = ask(url, run="old").json()["id"]
        promote(team, "v2")
        assert ask(url).json()["system_fingerprint"] == "v2"
        store.writer.flush()
        impatient()
        getattr(fault, how)()
        asked = [
            ("t/a", "old"),
            ("t/a", "new"),
            ("t/a", "new"),
            ("t@v1", ""),
            ("t@base", ""),
            ("t@latest", ""),
        ]
        replies = [ask(url, *one).json() for one in asked]
        assert [one["system_fingerprint"] for one in replies] == ["base", "v2", "v2", "v1", "base", "v3"]
        assert ask(url, "t@v4").status_code == 503
        assert "t@v3/a" in [model["id"] for model in http.get(f"{url}/v1/models").json()["data"]]
        assert http.post(f"{url}/v1/rewards", json={"run": began, "value": 1}).status_code == 200
        assert [http.get(f"{url}/healthz{query}").status_code for query in ("", "?database=false")] == [
            503,
            200,
        ]
        fault.restore()
        until(lambda: http.get(f"{url}/healthz").json() == {"status": "ok"})
    old, new = store.run(began), store.run(replies[1]["id"])
    assert (len(old.calls), old.reward, len(new.calls), len(list(store.runs()))) == (2, 1, 2, 6)


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
def test_feedback_is_taken_while_its_run_waits_for_the_store(provider, fault, impatient):
    with serving(fault.store, single([provider.agent("a")], name="t")) as url:
        impatient()
        fault.hang()
        good, bad = (ask(url, "t").json()["id"] for _ in range(2))
        given = {
            "rewards": {"run": good, "value": 1},
            "corrections": {"run": bad, "text": "Better."},
            "preferences": {"winner": good, "loser": bad},
        }
        statuses = [http.post(f"{url}/v1/{kind}", json=one).status_code for kind, one in given.items()]
        assert http.get(f"{url}/healthz").json() == {"status": "spooling"}
        fault.restore()
    assert statuses == [200] * 3
    until(fault.store.preferences)
    assert (fault.store.run(good).reward, len(fault.store.run(bad).corrections)) == (1, 1)


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
def test_no_id_is_given_out_for_a_run_that_is_only_in_memory(provider, fault, impatient, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with serving(fault.store, single([provider.agent("a")], name="t")) as url:
        with monkeypatch.context() as patch:
            patch.setattr(Spool, "add", full)
            patch.setattr(Spool, "note", full)
            events = ask(url, stream=True).text.split("\n\n")
            assert (
                json.loads(events[1].removeprefix("data: "))["choices"][0]["delta"]["content"] == "echo: Hi"
            )
            assert not fault.store.writer.waiting
            impatient()
            fault.hang()
            withheld = ask(url, stream=True)
            until(lambda: fault.store.writer.at_risk)
            refused = ask(url)
            assert [(one.status_code, "X-Mapl-Flow-Run" in one.headers) for one in (withheld, refused)] == [
                (503, False)
            ] * 2
            assert len(provider.requests) == 2
            assert http.get(f"{url}/healthz?database=false").status_code == 503
        fault.restore()
        until(lambda: http.get(f"{url}/healthz").json() == {"status": "ok"})
        monkeypatch.setattr(app, "TemporaryFile", lambda **_: full())
        assert http.get(f"{url}/healthz").status_code == 503


def test_a_server_that_starts_stores_what_the_last_one_left(provider, store, monkeypatch):
    monkeypatch.setattr(writer, "_LEFT_SECONDS", 0)
    store.writer.spool.add(Spooled("run", "a" * 32, run := Run("a" * 32, "t", Task("x"))))
    with serving(store, single([provider.agent("a")], name="t")):
        until(lambda: not store.writer.spool.waiting())
    assert list(store.runs()) == [run]
