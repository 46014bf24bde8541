"""`mapl-flow serve` itself, and how it stops."""

import re
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from apps import chain
from mapl_flow import Team
from mapl_flow.core.process import extras
from mapl_graphs import single
from serving import http, is_closed, serving, until

TOKEN = "correct-horse-1"


@pytest.fixture
def team_file(provider):
    text = f"name: t\nstructure: single\nmodel: openai/m\napi_base: {provider.url}\nagents:\n  a: {{}}\n"
    Path("team.yaml").write_text(text)
    return "team.yaml"


def ask(url, **options):
    body = {"model": "t", "messages": [{"role": "user", "content": "Hi"}], **options}
    headers = {"Authorization": f"Bearer {TOKEN}"}
    return http.post(f"{url}/v1/chat/completions", json=body, headers=headers)


def test_sigterm_finishes_the_requests_in_flight_and_stores_them(team_file, provider, store, monkeypatch):
    go = threading.Event()
    provider.answer = lambda _: go.wait(120) and "in time"
    monkeypatch.setenv("MAPL_FLOW_TOKEN", TOKEN)
    command = [sys.executable, "-m", "mapl_flow", "serve", team_file, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            (url,) = re.findall(r"http://127.0.0.1:\d+", server.stdout.readline())
            assert http.get(f"{url}/v1/models").status_code == 401
            with ThreadPoolExecutor() as pool:
                whole, streamed = pool.submit(ask, url), pool.submit(ask, url, stream=True)
                until(lambda: len(provider.requests) == 2)
                server.terminate()
                until(lambda: is_closed(url))
                go.set()
            said = server.communicate(timeout=60)[1]
        finally:
            server.kill()
    assert server.returncode == 0 and "curl" in said and TOKEN not in said
    assert streamed.result().text.endswith("data: [DONE]\n\n")
    ids = [reply.result().headers["X-Mapl-Flow-Run"] for reply in (whole, streamed)]
    assert {run.id: run.output for run in store.runs()} == dict.fromkeys(ids, "in time")


def test_a_request_that_outlasts_the_grace_period_is_stored_as_cancelled(provider, store):
    go = threading.Event()
    provider.answer = lambda _: go.wait(60) and "late"
    with (
        ThreadPoolExecutor() as pool,
        serving(store, single([provider.agent("a")], name="t"), grace=0) as url,
    ):
        reply = pool.submit(ask, url)
        until(lambda: provider.requests)
    go.set()
    (run,) = store.runs()
    assert (reply.result().status_code, run.status, run.error) == (
        503,
        "cancelled",
        "The server was stopped.",
    )
    assert "X-Should-Retry" not in reply.result().headers


def test_a_client_is_told_not_to_repeat_a_stopped_run_of_a_users_graph(store):
    began, go = threading.Event(), threading.Event()
    team = Team(chain(("pay", lambda _: (began.set(), go.wait(60), {})[-1])), name="t")
    with ThreadPoolExecutor() as pool, serving(store, team, grace=0) as url:
        reply = pool.submit(ask, url)
        until(began.is_set)
        threading.Thread(target=lambda: (reply.exception(), go.set())).start()
    assert (reply.result().status_code, reply.result().headers["X-Should-Retry"]) == (503, "false")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--host", "0.0.0.0"], "needs a token"),
        (["--token", "short"], "8 or more"),
        (["--allow-host", "https://agents.test"], "--allow-host takes a name"),
        (["team.yaml", "team.yaml"], 'Two teams are named "t"'),
        (["missing.yaml"], "missing.yaml"),
    ],
)
def test_a_mistake_gets_one_message(cli, team_file, arguments, message):
    result = cli("serve", *arguments, "--port", 0)
    assert result.code == 2 and message in result.err and result.err.count("\n") == 1


def test_a_busy_port_and_a_missing_extra_are_named(cli, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert (
            cli("serve", "--port", port).err == f"Error: Port {port} is in use. Choose another with --port.\n"
        )
        monkeypatch.setitem(extras.EXTRAS, "serve", ("no_such_module",))
        assert 'pip install "mapl-flow[serve]"' in cli("serve", "--port", port).err
