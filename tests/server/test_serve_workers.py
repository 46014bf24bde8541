"""`serve --workers`, as the real command."""

import os
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

from browsing import Html
from mapl_flow import load_team, new_version, promote
from mapl_flow.core.errors import InputError
from mapl_flow.server.running import listen
from mapl_flow.server.workers import Workers
from serving import is_closed, until

TOKEN = "correct-horse-1"
WHOAMI = """
import os
from langgraph.graph import START, MessagesState, StateGraph

say = lambda _: {"messages": [("assistant", str(os.getpid()))]}
graph = StateGraph(MessagesState).add_node("say", say).add_edge(START, "say").compile()
"""


def ask(client, model, text="Hi", run=""):
    body = {"model": model, "messages": [{"role": "user", "content": text}]}
    return client.post("/v1/chat/completions", json=body, headers={"X-Mapl-Flow-Run": run}).json()


def figure(client, name):
    return sum(map(float, re.findall(rf"^mapl_flow_{name}\S* (\S+)$", client.get("/metrics").text, re.M)))


def test_workers_act_as_one_server_and_a_dead_one_is_replaced(provider, store, monkeypatch):
    go = threading.Event()
    provider.answer = lambda request: "Done." if "Wait" not in str(request) or go.wait(120) else ""
    Path("whoami.py").write_text(WHOAMI)
    Path("whoami.yaml").write_text("graph: whoami.py:graph")
    Path("t.yaml").write_text(f"model: openai/m\napi_base: {provider.url}\nagents:\n  a: {{}}\n")
    new_version(team := load_team("t.yaml", store=store), {"a": {"instructions": "Be brief."}})
    monkeypatch.setenv("MAPL_FLOW_TOKEN", TOKEN)
    command = [sys.executable, "-m", "mapl_flow", "serve", "t.yaml", "whoami.yaml", "--port=0", "--workers=2"]
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        stack.callback(server.kill)
        stack.callback(go.set)
        url, by_worker = server.stdout.readline().split()[-1], {}

        def connect():
            """A connection stays with its worker."""
            options = {"headers": {"Authorization": f"Bearer {TOKEN}"}, "timeout": 120}
            limits = httpx.Limits(keepalive_expiry=60)
            client = stack.enter_context(httpx.Client(base_url=url, limits=limits, verify=False, **options))
            by_worker[int(ask(client, "whoami")["choices"][0]["message"]["content"])] = client
            return len(by_worker)

        until(lambda: connect() == 2)
        (_, first), (doomed, second) = by_worker.items()
        early = pool.submit(ask, first, "t/a", "Wait", "ticket")
        until(lambda: provider.requests)
        promote(team, "v1")
        late, plain = ask(second, "t/a", run="ticket"), ask(second, "t/a")
        go.set()
        replies = [early.result(), late, plain, ask(first, "t")]
        assert [one["system_fingerprint"] for one in replies] == ["base", "base", "v1", "v1"]
        assert first.post("/v1/rewards", json={"run": plain["id"], "value": 1}).status_code == 200
        cookies = first.post("/sign-in", data={"token": TOKEN}).cookies
        second.cookies = cookies
        assert second.get("/v1/models", headers={"Authorization": ""}).status_code == 200

        for client, name in ((first, "Ann"), (second, "Bob")):
            client.headers["Origin"] = url
            client.post("/ui/label/name", data={"name": name})
        tickets = [Html(client.get("/ui/label")).hidden for client in (first, second)]
        assert "ticket" in tickets[0] and tickets[0].get("ticket") != tickets[1].get("ticket")
        # Ann's page came from one worker, and her key goes to the other. She presses it twice.
        second.cookies = first.cookies
        for client in (second, first):
            client.post("/ui/label", data={**tickets[0], "verdict": "left"})
        assert [one.name for one in store.preferences()] == ["Ann"]

        count = len(list(store.runs())) + 1
        assert figure(second, "workers") == 2 and figure(first, "completions_total") == count
        last = ask(second, "t")
        os.kill(doomed, signal.SIGKILL)
        until(lambda: connect() == 3)
        assert figure(first, "workers") == 2 and figure(first, "completions_total") > count

        go.clear()
        asked, going = len(provider.requests), pool.submit(ask, first, "t/a", "Wait")
        until(lambda: len(provider.requests) > asked)
        server.terminate()
        until(lambda: is_closed(url))
        go.set()
        assert server.wait(60) == 0
    assert (len(store.run(late["id"]).calls), store.run(plain["id"]).reward) == (2, 1)
    assert [store.run(one["id"]).output for one in (last, going.result())] == ["Done.", "Done."]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_mistake_that_a_worker_finds_is_raised_once_and_starts_no_other():
    def work(*_):
        with Path("started").open("a") as file:
            file.write("x")
        raise InputError("team.yaml, line 2: no.")

    with listen("127.0.0.1", 0) as listener, pytest.raises(InputError, match="line 2"):
        Workers(3, work, listener).run(print)
    assert Path("started").read_text() == "x"
