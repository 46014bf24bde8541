"""What a server leaves of a request that it did not live to end, and how such a run is shown."""

import threading
from concurrent.futures import ThreadPoolExecutor

from browsing import Reader
from mapl_graphs import single
from serving import http, serving, until


def test_a_request_in_progress_is_noted_until_it_ends_and_an_abandoned_run_is_shown(provider, store, cli):
    go_on = threading.Event()
    provider.answer = lambda _: "Hello." if go_on.wait(60) else ""
    spool, body = store._writer.spool, {"model": "t", "messages": [{"role": "user", "content": "Anyone?"}]}
    with serving(store, single([provider.agent("a")], name="t")) as url, ThreadPoolExecutor() as pool:
        asked = pool.submit(http.post, f"{url}/v1/chat/completions", json=body)
        ((_, noted),) = until(lambda: list(spool.entries()))
        go_on.set()
        assert asked.result().headers["X-Mapl-Flow-Run"] == noted.run
        until(lambda: not list(spool.entries()))
        assert [run.status for run in store.runs()] == ["ok"]

        store._writer.submit(noted.record).result()
        assert noted.run[:8] in cli("runs", "list", "--status", "abandoned").out
        assert "abandoned" in cli("runs", "show", noted.run).out
        assert "Anyone?" in Reader(url).get("/ui/runs", status="abandoned").text
        assert "Its process ended" in Reader(url).get(f"/ui/runs/{noted.run}").text
        assert "mapl_flow_runs_spooled 0.0" in http.get(f"{url}/metrics").text
