"""In a run that is not live, a node's own code may compute and read, and nothing more."""

import asyncio
import multiprocessing
import os
import platform
import smtplib
import subprocess
import sys
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import aiohttp
import anthropic
import httpx
import openai
import pytest
import requests
import urllib3
import yaml
from google.auth.transport.requests import AuthorizedSession
from google.oauth2.credentials import Credentials
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.embeddings import Embeddings
from langchain_core.retrievers import BaseRetriever
from langchain_core.tools import tool
from langsmith import traceable
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

from apps import chain, chat
from mapl_flow import InputError, Task, Team, credit, record, replay
from mapl_flow.jobs.rollouts import Rollouts


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append(self.command)
        self.send_response(200)
        body = b'{"access_token": "t"}' if self.path.endswith("/token") else b""
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def shop():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}/hook-secret"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def swallowing(act):
    """A graph whose node "notify" does this, and hides any error."""

    def notify(state):
        with suppress(Exception):
            act()
        return {"output": "done"}

    return chain(("notify", notify))


def run_once(store, graph, origin="eval", **settings):
    (run,) = Rollouts(Team(graph, name="app", **settings), [Task("x")], store, origin)
    return run


async def by_async_httpx(method, url):
    async with httpx.AsyncClient() as client:
        await client.request(method, url)


async def by_aiohttp(method, url):
    async with aiohttp.ClientSession() as session, session.request(method, url):
        pass


def in_a_thread(method, url):
    thread = threading.Thread(target=quietly, args=(method, url))
    thread.start()
    thread.join()


def quietly(method, url):
    with suppress(Exception):
        requests.request(method, url)


CLIENTS = {
    "httpx": httpx.request,
    "async httpx": lambda method, url: asyncio.run(by_async_httpx(method, url)),
    "aiohttp": lambda method, url: asyncio.run(by_aiohttp(method, url)),
    "requests": requests.request,
    "urllib3": urllib3.request,
    "urllib": lambda method, url: urllib.request.urlopen(urllib.request.Request(url, method=method)).close(),
    "thread": in_a_thread,
    "pool": lambda method, url: ThreadPoolExecutor(1).submit(requests.request, method, url).result(),
    "traced": traceable(lambda method, url: requests.request(method, url)),
}


@pytest.mark.parametrize("client", CLIENTS)
def test_a_request_that_writes_is_blocked_even_if_the_node_hides_the_error(store, shop, client):
    send = CLIENTS[client]
    run = run_once(store, swallowing(lambda: [send(method, shop.url) for method in ("GET", "HEAD", "POST")]))
    assert (run.status, run.output, shop.seen) == ("blocked", "", ["GET", "HEAD"])
    assert 'The node "notify" tried to send a POST request to 127.0.0.1' in run.error
    assert "hook-secret" not in run.error
    pasted = yaml.safe_load(run.error.split("`")[1])
    assert run_once(store, swallowing(lambda: send("DELETE", shop.url)), **pasted).status == "ok"
    assert run_once(store, swallowing(lambda: send("PUT", shop.url)), "live").status == "ok"
    assert shop.seen[2:] == ["DELETE", "PUT"]


async def by_asyncio():
    await (await asyncio.create_subprocess_exec("touch", "paid")).wait()


def by_multiprocessing():
    process = multiprocessing.get_context("spawn").Process(target=Path("paid").touch)
    process.start()
    process.join()


@pytest.mark.parametrize(
    "start",
    [
        lambda: subprocess.run(["touch", "paid"]),
        lambda: os.system("touch paid"),
        lambda: asyncio.run(by_asyncio()),
        by_multiprocessing,
    ],
)
def test_a_child_process_is_blocked(store, start):
    run = run_once(store, swallowing(start))
    assert (run.status, "tried to start a process" in run.error, Path("paid").exists()) == (
        "blocked",
        True,
        False,
    )


def test_a_clouds_access_token_may_be_fetched_for_a_read_and_lets_no_write_through(store, shop):
    def send(method):
        keys = {"refresh_token": "r", "client_id": "i", "client_secret": "s"}
        with AuthorizedSession(Credentials(None, token_uri=f"{shop.url}/token", **keys)) as session:
            session.request(method, shop.url)

    statuses = [run_once(store, swallowing(partial(send, method))).status for method in ("GET", "PUT")]
    assert (statuses, shop.seen) == (["ok", "blocked"], ["POST", "GET", "POST"])


def test_a_mail_is_blocked(store, shop):
    run = run_once(store, swallowing(lambda: smtplib.SMTP("127.0.0.1", shop.server_port, "me", timeout=1)))
    assert (run.status, "tried to send a mail" in run.error) == ("blocked", True)


def test_a_process_that_a_library_starts_to_learn_about_the_machine_is_no_effect(store, monkeypatch):
    Path("probing.py").write_text("import subprocess\nsubprocess.run(['touch', 'probed'])\n")
    monkeypatch.syspath_prepend(".")
    monkeypatch.setattr(platform, "_uname_cache", None)
    run = run_once(store, swallowing(lambda: (platform.processor(), __import__("probing"))))
    assert (run.status, Path("probed").exists(), bool(sys.modules.pop("probing"))) == ("ok", True, True)


def test_models_embeddings_retrievers_and_tracers_may_post(store, shop, provider):
    class Remote(Embeddings):
        def embed_documents(self, texts):
            return [[httpx.post(shop.url).status_code]]

        def embed_query(self, text):
            return self.embed_documents([text])[0]

    class Search(BaseRetriever):
        def _get_relevant_documents(self, query, **_):
            ThreadPoolExecutor(1).submit(httpx.post, shop.url).result()
            return []

    tracing = TracerProvider(shutdown_on_exit=False)
    tracing.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter(shop.url)))
    model, raw = chat(provider.url), openai.OpenAI(base_url=provider.url, api_key="none", max_retries=0)

    def work():
        model.invoke("x")
        list(model.stream("x"))
        raw.chat.completions.create(model="m", messages=[{"role": "user", "content": "x"}])
        asyncio.run(Remote().aembed_query("x"))
        Search().invoke("x")
        tracing.get_tracer("app").start_span("work").end()

    assert (run_once(store, swallowing(work)).status, len(provider.requests), len(shop.seen)) == ("ok", 3, 3)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_neither_a_providers_client_nor_an_open_stream_lets_other_requests_through(store, shop, provider):
    raw = openai.OpenAI(base_url=shop.url, api_key="none", max_retries=0)
    for act in (
        lambda: raw.files.delete("file-1"),
        lambda: raw.beta.threads.messages.create("thread-1", role="user", content="x"),
        lambda: raw.post("/rooms/7/chat", cast_to=object),
        lambda: httpx.post(f"{shop.url}/v1/messages"),
        lambda: [httpx.post(shop.url) for _ in chat(provider.url).stream("x")],
    ):
        assert (run_once(store, swallowing(act)).status, shop.seen) == ("blocked", [])


@pytest.mark.parametrize("sync", [True, False])
def test_a_safe_tool_a_stand_in_and_the_reward_may_post_and_the_node_around_them_may_not(store, shop, sync):
    @tool
    def search(query: str) -> str:
        """Search."""
        return str(httpx.post(shop.url).status_code)

    def use():
        return search.invoke("x") if sync else asyncio.run(search.ainvoke("x"))

    graph = swallowing(use)
    run = run_once(store, graph, safe_tools=[search], reward=lambda *_: httpx.post(shop.url).status_code)
    assert (run.reward, run_once(store, graph, stand_ins={"search": search}).status) == (200, "ok")
    after = run_once(store, swallowing(lambda: (use(), httpx.put(shop.url))), safe_tools=[search])
    assert (after.status, shop.seen) == ("blocked", ["POST"] * 4)


def test_replay_and_credit_take_safe_nodes_which_cover_a_subgraph(store, shop, provider):
    model = chat(provider.url)
    inner = swallowing(lambda: httpx.post(shop.url))
    graph = chain(("desk", inner), ("write", lambda _: {"output": model.invoke("x").text}))
    with record(store) as recording:
        graph.invoke({"input": "x"})
    run, reward = store.run(recording.run_ids[0]), lambda task, run: float(bool(run.output))
    assert (replay(graph, run).status, shop.seen) == ("blocked", ["POST"])
    assert (replay(graph, run, safe_nodes=["desk"]).status, len(shop.seen)) == ("ok", 2)
    assert credit(graph, run, reward=reward, safe_nodes=["notify"], progress=False) == {"write": 1}
    with pytest.raises(InputError, match="safe_nodes must be a list"):
        replay(graph, run, safe_nodes=[7])


def test_the_commands_block_a_node_until_the_team_file_lists_it(store, shop, cli):
    Path("app.py").write_text(
        "import httpx\nfrom apps import chain\n\n\ndef build():\n"
        f"    return chain(('notify', lambda _: {{'output': httpx.post('{shop.url}').reason_phrase}}))\n"
    )
    Path("team.yaml").write_text("name: app\ngraph: app.py:build\n")
    Path("tasks.txt").write_text("x\n")
    (live,) = cli("run", "team.yaml", "--tasks", "tasks.txt", "--json").lines
    refused = cli("replay", "team.yaml", live["id"])
    assert (refused.code, "`safe_nodes: [notify]`" in refused.err, shop.seen) == (1, True, ["POST"])
    Path("team.yaml").write_text("name: app\ngraph: app.py:build\nsafe_nodes: [notify]\n")
    assert (cli("replay", "team.yaml", live["id"]).code, shop.seen) == (0, ["POST"] * 2)


def test_anthropics_client_may_ask_its_model(store, shop):
    raw = anthropic.Anthropic(base_url=shop.url, api_key="none", max_retries=0)
    ask = swallowing(lambda: raw.messages.create(model="m", max_tokens=1, messages=[]))
    assert (run_once(store, ask).status, shop.seen) == ("ok", ["POST"])


@pytest.mark.parametrize("sync", [True, False])
@pytest.mark.parametrize("event", ["on_llm_end", "on_llm_new_token", "on_retriever_end", "on_tool_end"])
def test_an_apps_callback_may_not_post_whatever_it_listens_to(store, shop, provider, event, sync):
    class Search(BaseRetriever):
        def _get_relevant_documents(self, query, **_):
            return []

    @tool
    def search(query: str) -> str:
        """Search."""
        return ""

    billing = type("Billing", (BaseCallbackHandler,), {event: lambda *_, **__: httpx.post(shop.url)})()
    model = chat(provider.url).bind(stream=True) if "token" in event else chat(provider.url)
    used = {"on_retriever_end": Search(), "on_tool_end": search}.get(event, model)
    used = used.with_config(callbacks=[billing])
    graph = swallowing(lambda: used.invoke("x") if sync else asyncio.run(used.ainvoke("x")))
    assert (run_once(store, graph, safe_tools=[search]).status, shop.seen) == ("blocked", [])
    assert run_once(store, graph, "live").status == "ok" and shop.seen
