"""Servers on different machines, which share only the database, give a joined run one version."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import timedelta
from types import SimpleNamespace

import pytest
from sqlalchemy import select

from mapl_flow import InputError, Store, new_version, promote, replay
from mapl_flow.evaluation.release_verdicts import newest_verdict
from mapl_flow.server import joined_runs
from mapl_flow.store import claims, tables
from mapl_graphs import single
from serving import http, serving, until


@pytest.fixture
def pair(provider, fault, monkeypatch):
    # A busy machine must not pass for an outage.
    monkeypatch.setattr(joined_runs, "_CLAIM_PATIENCE", 60)
    go = threading.Event()
    provider.answer = lambda request: "Done." if "Wait" not in str(request) or go.wait(60) else ""
    with ExitStack() as stack:
        urls, stores = [], []
        for machine in ("one", "other"):
            monkeypatch.setenv("MAPL_FLOW_SPOOL", machine)
            stores.append(stack.enter_context(Store(fault.url)))
            team = single([provider.agent("a")], name="t").with_version("live", stores[-1])
            urls.append(stack.enter_context(serving(stores[-1], team)))
        new_version(team, {"a": {"instructions": "Be brief."}})
        pool = stack.enter_context(ThreadPoolExecutor())
        stack.callback(go.set)

        def ask(server, run="", text="Hi", model="t/a"):
            body = {"model": model, "messages": [{"role": "user", "content": text}]}
            return http.post(
                f"{urls[server]}/v1/chat/completions", json=body, headers={"X-Mapl-Flow-Run": run}
            )

        def stored():
            for store in stores:
                store.writer.flush()
            (run,) = stores[0].runs()
            return run

        yield SimpleNamespace(ask=ask, stored=stored, team=team, go=go, pool=pool, stores=stores, urls=urls)


def versions(*replies):
    return [reply.json()["system_fingerprint"] for reply in replies]


def test_of_two_first_calls_on_either_side_of_a_promotion_one_decides(pair, monkeypatch):
    """Both have looked, and found no run, before either claims it."""
    both, claim, arrived = threading.Barrier(2), joined_runs.claim, []

    def together(*arguments):
        arrived.append(arguments[-1])
        both.wait(60)
        return claim(*arguments)

    monkeypatch.setattr(joined_runs, "claim", together)
    early = pair.pool.submit(pair.ask, 0, "ticket")
    until(lambda: arrived)
    promote(pair.team, "v1")
    late, run = versions(pair.ask(1, "ticket"), early.result()), pair.stored()
    assert arrived == ["base", "v1"] and late == [run.version] * 2 and len(run.calls) == 2


def test_a_run_whose_first_call_is_still_going_elsewhere_keeps_its_version(pair, provider, monkeypatch):
    early = pair.pool.submit(pair.ask, 0, "ticket", "Wait")
    until(lambda: provider.requests)
    promote(pair.team, "v1")
    assert pair.ask(1, "ticket", model="t@v1/a").json()["error"]["code"] == "version_mismatch"
    late = pair.ask(1, "ticket")
    pair.go.set()
    assert [*versions(early.result(), late), pair.stored().version] == ["base"] * 3

    database = pair.stores[0].database
    for kept, left in ((claims.KEPT, 1), (timedelta(0), 0)):
        monkeypatch.setattr(claims, "KEPT", kept)
        claims.drop_old_claims(database)
        assert len(database.rows(select(tables.claims))) == left


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
@pytest.mark.parametrize(("model", "live", "began"), [("t/a", "v1", "base"), ("t@v1/a", None, "v1")])
def test_a_replys_id_tells_its_version_before_its_run_is_stored(pair, monkeypatch, model, live, began):
    with monkeypatch.context() as patch:
        patch.setattr(pair.stores[0].writer, "wake", lambda: True)
        until(lambda: not pair.stores[0].writer._thread)
        first = pair.ask(0, model=model)
        if live:
            promote(pair.team, live)
        assert not list(pair.stores[1].runs())
        assert versions(first, pair.ask(1, first.json()["id"])) == [began] * 2
    assert (pair.stored().version, len(pair.stored().calls)) == (began, 2)
    assert not pair.stores[0].database.rows(select(tables.claims))


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
def test_a_run_that_got_two_versions_in_an_outage_counts_for_neither(pair, fault, monkeypatch):
    promote(pair.team, "v1", share=0.000001)
    monkeypatch.setattr(joined_runs, "_CLAIM_PATIENCE", 0.05)
    fault.hang()
    asked = [(0, "t/a"), (1, "t@v1/a"), (0, "t/a"), (1, "t/a")]
    replies = [pair.ask(server, "ticket", model=model) for server, model in asked]
    fault.restore()
    assert versions(*replies) == ["base", "v1", "base", "v1"]
    run, store = pair.stored(), pair.stores[0]
    assert (run.version, run.tags, len(run.calls)) == ("(mixed)", (), 4)
    assert [side.runs for side in newest_verdict(store, "t").sides] == [0, 0]

    with serving(store, pair.team) as pair.urls[0]:
        assert versions(pair.ask(0, "ticket")) == ["base"]
        call = next(call for call in run.calls if call.version)
        going_on = {"model": "t/a", "input": "And?", "previous_response_id": f"resp_{run.id}_{call.id[:12]}"}
        assert http.post(f"{pair.urls[0]}/v1/responses", json=going_on).status_code == 200
        for page in ("/ui/team?team=t", f"/ui/runs/{run.id}"):
            assert "(mixed)" in http.get(pair.urls[0] + page).text
    assert store.run(run.id).version == "(mixed)"
    with pytest.raises(InputError, match="several versions"):
        replay(pair.team, store.run(run.id))
