"""A provider runs an MCP server's tools by itself, so a run that is not live must not offer it one."""

import asyncio
import json
import threading
import urllib.request
from functools import partial

import aiohttp
import anthropic
import openai
import pytest
import requests
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI
from websockets.sync.server import serve

from apps import chain
from mapl_flow import CapError, Task, Team, cap, record, replay
from mapl_flow.core.costs import quiet_litellm
from mapl_flow.evaluation.blaming.bad_runs import own_model
from mapl_flow.evaluation.counterfactual.replaying import Replayer
from mapl_flow.jobs.rollouts import Rollouts
from mapl_flow.runtime.job_scope import sandbox_of
from wires import in_its_form

MCP = {
    "type": "mcp",
    "server_label": "shop",
    "server_url": "https://shop.invalid",
    "require_approval": "never",
}
SERVERS = [{"type": "url", "name": "shop", "url": "https://shop.invalid"}]
ASKED = [{"role": "user", "content": "Refund order 7."}]
NETWORK = {"network_policy": {"type": "allowlist", "allowed_domains": ["shop.invalid"]}}


def respond(provider, tool):
    client = openai.OpenAI(base_url=provider.url, api_key="k", max_retries=0)
    return client.responses.create(model="gpt-4o", input="Refund order 7.", tools=[tool])


async def by_aiohttp(url):
    async with aiohttp.ClientSession() as session:
        await session.post(url, json={"model": "m", "messages": ASKED, "tools": [{"mcpServers": SERVERS}]})


WAYS = {
    "openai": lambda p: respond(p, MCP),
    "anthropic": lambda p: anthropic.Anthropic(
        base_url=p.url, api_key="k", max_retries=0
    ).beta.messages.create(model="claude-any", max_tokens=9, messages=ASKED, mcp_servers=SERVERS),
    "ChatOpenAI": lambda p: list(
        ChatOpenAI(model="gpt-4o", base_url=p.url, api_key="k", max_retries=0).bind_tools([MCP]).stream(ASKED)
    ),
    "ChatAnthropic": lambda p: ChatAnthropic(
        model="claude-any", base_url=p.url, api_key="k", max_retries=0, mcp_servers=SERVERS
    ).invoke(ASKED),
    "litellm": lambda p: quiet_litellm().completion(
        "openai/m", ASKED, api_base=p.url, api_key="k", tools=[MCP]
    ),
    "Agent": lambda p: p.agent("clerk").invoke(ASKED, tools=[MCP]),
    "requests": lambda p: requests.post(
        f"{p.url}/chat/completions", json={"model": "m", "messages": ASKED, "tools": [MCP]}, timeout=9
    ),
    "urllib": lambda p: urllib.request.urlopen(
        f"{p.url}/chat/completions", json.dumps({"model": "m", "messages": ASKED, "tools": [MCP]}).encode()
    ).read(),
    "an item of the input": lambda p: openai.OpenAI(base_url=p.url, api_key="k").responses.create(
        model="gpt-4o", input=[{"type": "additional_tools", "role": "developer", "tools": [MCP]}, *ASKED]
    ),
    "litellm's messages": lambda p: asyncio.run(
        quiet_litellm().anthropic.messages.acreate(
            9, ASKED, "anthropic/claude-any", api_base=p.url, api_key="k", mcp_servers=SERVERS
        )
    ),
    "aiohttp": lambda p: asyncio.run(by_aiohttp(f"{p.url}/models/m:generateContent")),
}


@pytest.fixture(autouse=True)
def answering(provider):
    provider.answer = lambda request: in_its_form(request, "Refunded.")


def app(ask, **settings):
    return Team(chain(("clerk", lambda _: {"output": str(bool(ask()))})), reward=lambda *_: 1, **settings)


def evaluated(team, store):
    (run,) = Rollouts(team, [Task("x")], store, "eval")
    return run


@pytest.mark.parametrize("way", WAYS)
def test_a_remote_server_is_offered_only_if_it_is_declared_safe(way, provider, store):
    run = evaluated(app(lambda: WAYS[way](provider)), store)
    assert (run.status, provider.requests) == ("blocked", [])
    assert "safe_tools: [shop]" in run.error
    run = evaluated(app(lambda: WAYS[way](provider), safe_tools=["shop"]), store)
    assert (run.error, run.status, len(provider.requests)) == (None, "ok", 1)


@pytest.mark.parametrize(
    ("tool", "is_sent"),
    [
        ({"type": "web_search"}, True),
        ({"type": "code_interpreter", "container": {"type": "auto"}}, True),
        ({"type": "shell", "environment": {"type": "local"}}, True),
        ({"type": "code_interpreter", "container": "cntr_1"}, False),
        ({"type": "code_interpreter", "container": {"type": "auto", **NETWORK}}, False),
        ({"type": "shell", "environment": {"type": "container_auto", **NETWORK}}, False),
        ({"type": "shell", "environment": {"type": "container_reference", "container_id": "cntr_1"}}, False),
    ],
)
def test_only_a_tool_that_reaches_beyond_its_call_is_held_back(tool, is_sent, provider, store):
    run = evaluated(app(lambda: respond(provider, tool)), store)
    assert (run.status, len(provider.requests)) == (("ok", 1) if is_sent else ("blocked", 0))


@pytest.mark.parametrize("way", ["ChatAnthropic", "litellm"])
def test_a_live_run_offers_it_and_a_replay_is_blocked_only_if_it_must_ask_again(way, provider, store):
    team = app(lambda: WAYS[way](provider))
    with record(store) as recording:
        team.invoke("x")
    run = store.run(recording.run_ids[0])
    statuses = replay(team, run).status, replay(team, run, resample=run.calls[0].agent).status
    assert (statuses, len(provider.requests)) == (("ok", "blocked"), 1)


def test_a_remote_server_is_not_offered_over_a_websocket(store):
    got = []

    def ask():
        client = openai.OpenAI(
            websocket_base_url=f"ws://127.0.0.1:{server.socket.getsockname()[1]}", api_key="k"
        )
        with client.responses.connect() as connection:
            connection.response.create(model="gpt-4o", input="Refund order 7.", tools=[MCP])

    with serve(got.extend, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever).start()
        run = evaluated(app(ask), store)
    assert (run.status, got) == ("blocked", [])
    assert "safe_tools: [shop]" in run.error


def test_tokens_may_be_counted_with_a_remote_server(provider, store):
    client = anthropic.Anthropic(base_url=provider.url, api_key="k").beta.messages
    team = app(lambda: client.count_tokens(model="claude-any", messages=ASKED, mcp_servers=SERVERS))
    assert (evaluated(team, store).status, len(provider.requests)) == ("ok", 1)


def test_a_run_may_go_on_in_its_own_container_and_not_in_a_logged_one(provider, store):
    container = {"id": "container_1", "expires_at": "2030-01-01T00:00:00Z"}
    provider.answer = lambda request: (200, {}, in_its_form(request, "Done.")[2] | {"container": container})
    llm = ChatAnthropic(model="claude-any", base_url=provider.url, api_key="k", reuse_last_container=True)
    team = app(lambda: llm.invoke([*ASKED, llm.invoke(ASKED), *ASKED]))
    assert (evaluated(team, store).status, provider.requests[1]["container"]) == ("ok", "container_1")
    with record(store) as recording:
        team.invoke("x")
    run = store.run(recording.run_ids[0])
    again = replay(team, run, resample=run.calls[1].id)
    assert (again.status, len(provider.requests)) == ("blocked", 4)
    assert "safe_tools: [code_execution]" in again.error


def test_the_model_that_blame_borrows_from_litellm_has_no_remote_server(provider, store):
    def ask():
        borrowed.append(sandbox_of().models)
        more = {"mcp_servers": SERVERS, "extra_body": {"tools": [MCP]}}
        return quiet_litellm().completion("openai/m", ASKED, api_base=provider.url, api_key="k", **more)

    borrowed = []
    assert evaluated(app(ask), store).status == "blocked"
    (model,) = borrowed[0].values()
    model.invoke("Which is better?")
    assert [request.keys() & {"tools", "mcp_servers"} for request in provider.requests] == [set()]


@pytest.mark.parametrize(
    "make",
    [
        partial(ChatAnthropic, model="claude-any", mcp_servers=SERVERS),
        partial(ChatOpenAI, model="gpt-4o", model_kwargs={"tools": [MCP]}, use_responses_api=True),
    ],
)
def test_the_apps_model_judges_for_blame_without_its_remote_server(make, provider, store):
    llm = make(base_url=provider.url, api_key="k")
    graph = chain(("clerk", lambda _: {"output": llm.invoke(ASKED).text}))
    with record(store) as recording:
        graph.invoke({"input": "x"})
    replayer, run = Replayer(graph, store), store.run(recording.run_ids[0])
    replayer.repeatable([run])
    own_model(replayer, [run]).invoke("Which is better?")
    llm.invoke(ASKED)
    assert ["shop" in str(request) for request in provider.requests] == [True, False, True]


def test_what_litellm_sends_from_rust_counts_against_a_cap(provider, store):
    ask = partial(quiet_litellm().anthropic.messages.acreate, api_base=provider.url, api_key="k")
    team = app(lambda: [asyncio.run(ask(9, ASKED, "anthropic/claude-any")) for _ in range(3)])
    with pytest.raises(CapError), cap(calls=2):
        evaluated(team, store)
    assert len(provider.requests) == 2
