"""A version's settings in an app that knows nothing of them, as the provider's server sees it."""

import asyncio
import json
import threading
from functools import partial
from pathlib import Path
from queue import Queue
from types import SimpleNamespace

import anthropic
import openai
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import SystemMessage
from langchain_core.output_parsers import StrOutputParser
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.graph import MessagesState, StateGraph
from pydantic import BaseModel

from mapl_flow import InputError, MaplFlowError, Team, cap, evaluate, new_version, promote, record, replay
from mapl_flow.core.costs import list_price, quiet_litellm
from provider import calls_to, error
from wires import in_its_form, last_text

TOLD = "Quote the order number."
ASKED = [{"role": "system", "content": "You bill."}, {"role": "user", "content": "hello there"}]
EXAMPLE = {"input": "Refund?", "output": "Order 7 is refunded."}
SETTINGS = {"instructions": TOLD, "examples": [EXAMPLE], "temperature": 0.25, "max_tokens": 33}
REVISED = [
    {"role": "system", "content": f"You bill.\n\n{TOLD}"},
    {"role": "user", "content": "Refund?"},
    {"role": "assistant", "content": "Order 7 is refunded."},
    ASKED[1],
]


class Verdict(BaseModel):
    said: str


@tool
def look_up(order: int) -> str:
    """Find an order."""
    return "shipped"


@pytest.fixture
def app(provider, monkeypatch):
    def answer(request):
        said = f"{request['model']} on {last_text(request)}"
        return in_its_form(request, json.dumps({"said": said}) if request.get("response_format") else said)

    provider.answer = answer
    monkeypatch.setenv("OPENAI_BASE_URL", provider.url)
    own = {"base_url": provider.url, "api_key": "k", "max_retries": 0}
    http, ahttp = openai.DefaultHttpxClient(verify=False), openai.DefaultAsyncHttpxClient(verify=False)

    def chat(model="gpt-4o-mini", **more):
        return ChatOpenAI(model=model, http_client=http, http_async_client=ahttp, **own, **more)

    return SimpleNamespace(
        chat=chat,
        llm=chat(temperature=0),
        own=own,
        agent=provider.agent("billing"),
        openai=openai.OpenAI(**own, http_client=http),
        anthropic=anthropic.Anthropic(**own, http_client=http),
    )


def graph_of(**nodes):
    def node(work):
        async def wait(_):
            return {"messages": [("ai", await work())]}

        return wait if asyncio.iscoroutinefunction(work) else lambda _: {"messages": [("ai", work())]}

    graph = StateGraph(MessagesState).add_sequence([(name, node(work)) for name, work in nodes.items()])
    return graph.add_edge("__start__", next(iter(nodes))).compile()


def released(graph, **changes):
    team = Team(graph)
    promote(team, new_version(team, changes).name, force=True)
    return team


def run_of(team, store):
    with record(store) as recording:
        asyncio.run(team.ainvoke("hello there"))
    return store.run(recording.run_ids[0])


def in_thread(app):
    said = []
    thread = threading.Thread(target=lambda: said.append((app.llm | StrOutputParser()).invoke(ASKED)))
    thread.start()
    thread.join()
    return said[0]


async def awaited(app):
    return (await app.llm.ainvoke(ASKED)).text


async def astreamed(app):
    return "".join([chunk.text async for chunk in app.llm.astream(ASKED)])


WAYS = {
    "bound": lambda app: app.llm.bind_tools([look_up], temperature=1, max_tokens=9).invoke(ASKED).text,
    "structured": lambda app: app.llm.with_structured_output(Verdict).invoke(ASKED).said,
    "structured stream": lambda app: list(app.llm.with_structured_output(Verdict).stream(ASKED))[-1].said,
    "stream": lambda app: "".join(chunk.text for chunk in app.llm.stream(ASKED)),
    "own callbacks": lambda app: (app.llm | StrOutputParser()).invoke(ASKED, {"callbacks": []}),
    "thread": in_thread,
    "async": awaited,
    "async stream": astreamed,
    "Agent": lambda app: app.agent.invoke(ASKED).text,
    "sdk": lambda app: (
        app.openai.chat.completions.create(model="gpt-4o-mini", messages=ASKED).choices[0].message.content
    ),
    "litellm": lambda app: (
        quiet_litellm().completion("openai/m", ASKED, api_key="k").choices[0].message.content
    ),
}
TAKEN_OVER = ("bound", "structured", "structured stream", "async", "Agent", "sdk")
KEPT = [way for way in WAYS if not way.startswith("structured")]


@pytest.mark.parametrize(
    ("way", "model"), [*((way, None) for way in KEPT), *((way, "openai/gpt-4o") for way in TAKEN_OVER)]
)
def test_settings_reach_one_agent_are_logged_and_replay_for_free(app, provider, store, way, model):
    graph = graph_of(billing=partial(WAYS[way], app), writer=lambda: app.llm.invoke(ASKED).text)
    team = released(graph, billing={**SETTINGS, "model": model})

    unrecorded = asyncio.run(team.ainvoke("hello there"))
    run = run_of(team, store)

    for billing, writer in (provider.requests[:2], provider.requests[2:]):
        assert billing["messages"] == REVISED
        limits = [billing[key] for key in ("max_tokens", "max_completion_tokens") if key in billing]
        assert (billing["temperature"], limits) == (0.25, [33])
        assert (billing["model"] == "gpt-4o") == bool(model)
        assert ("tools" in billing) == (way == "bound")
        assert (writer["messages"], writer["temperature"], writer["model"]) == (ASKED, 0, "gpt-4o-mini")
    assert unrecorded["messages"][1].text == f"{billing['model']} on hello there"
    first, second = run.calls
    assert (run.version, first.version, second.version) == ("v1", "v1", None)
    assert (first.agent, list(first.messages), first.settings["temperature"]) == ("billing", REVISED, 0.25)
    assert first.model.endswith(billing["model"])
    again = replay(team, run)
    assert (again.status, again.drift, again.output, len(provider.requests)) == ("ok", (), run.output, 4)


def test_a_worker_from_before_any_run_answers_at_the_version_of_its_item(app, provider, store):
    asked, answers, ended = Queue(), Queue(), threading.Event()

    def serve():
        for _ in range(3):
            answers.put(app.llm.invoke(asked.get(timeout=30)).text)
        item = asked.get(timeout=30)
        ended.wait(30)
        app.llm.invoke(item)
        app.llm.invoke(asked.get(timeout=30))

    (worker := threading.Thread(target=serve)).start()
    team = released(graph_of(billing=lambda: asked.put(ASKED) or answers.get(timeout=30)), billing=SETTINGS)
    team.invoke("hello there")
    run = run_of(team, store)
    asked.put(ASKED)
    Team(graph_of(billing=lambda: asked.put(ASKED) or "")).invoke("and do not wait")
    ended.set()
    asked.put(ASKED)
    worker.join()

    assert [one["messages"] for one in provider.requests] == [REVISED, REVISED, ASKED, REVISED, ASKED]
    assert (run.version, [(call.agent, call.version) for call in run.calls]) == ("v1", [("billing", "v1")])


def test_a_thread_that_only_reads_a_runs_stream_does_not_keep_its_version(app, provider):
    streams = []
    team = released(graph_of(billing=lambda: streams[0].put("Hi") or ""), billing=SETTINGS)

    def request():
        streams.append(Queue())
        (run := threading.Thread(target=team.invoke, args=["hello"])).start()
        streams[0].get(timeout=30)
        run.join()
        app.llm.invoke(ASKED)

    (reader := threading.Thread(target=request)).start()
    reader.join()

    assert [request["messages"] for request in provider.requests] == [ASKED]


def test_anthropics_cache_marks_stay_and_an_example_with_a_tool_call_is_text(app, provider):
    cached = {"type": "text", "text": "You bill.", "cache_control": {"type": "ephemeral"}}
    claude = ChatAnthropic(model="claude-any", **app.own)
    graph = graph_of(
        billing=lambda: claude.invoke([SystemMessage([cached]), ASKED[1]]).text,
        raw=lambda: (
            app.anthropic.messages.create(
                model="claude-any", max_tokens=5, system=[cached], messages=ASKED[1:]
            )
            .content[0]
            .text
        ),
    )
    acting = {"input": "Where is 7?", "tool_calls": [{"name": "look_up", "args": {"order": 7}}]}
    settings = {**SETTINGS, "examples": [EXAMPLE, acting]}

    released(graph, billing=settings, raw=settings).invoke("hi")

    example = (
        '<example>\nRequest: Where is 7?\nGood answer: (Call the tool look_up with {"order": 7})\n</example>'
    )
    assert len(provider.requests) == 2
    for request in provider.requests:
        assert request["system"] == [cached, {"type": "text", "text": f"\n\n{TOLD}\n\n{example}"}]
        assert (request["messages"], request["max_tokens"]) == (REVISED[1:], 33)


def test_a_request_for_a_response_gets_instructions_and_examples_that_no_later_turn_inherits(app, provider):
    graph = graph_of(billing=lambda: app.openai.responses.create(model="m", input="hello").output_text)

    released(graph, billing=SETTINGS).invoke("hi")

    (request,) = provider.requests
    example = "<example>\nRequest: Refund?\nGood answer: Order 7 is refunded.\n</example>"
    assert request["instructions"] == f"{TOLD}\n\n{example}"
    assert (request["input"], request["max_output_tokens"]) == ("hello", 33)


def test_a_prebuilt_agent_is_changed_at_each_turn_and_its_middleware_is_not(app, provider):
    class Guard(AgentMiddleware):
        def wrap_model_call(self, request, handler):
            app.llm.invoke("Is it safe?")
            return handler(request)

    provider.answer = lambda request: (
        calls_to(("look_up", {"order": 7})) if last_text(request) == "hi" else "done"
    )
    agent = create_agent(app.llm, [look_up], middleware=[Guard()], name="billing")

    state = released(agent, billing={"instructions": TOLD, "model": "openai/gpt-4o"}).invoke("hi")

    firsts = [(request["model"], request["messages"][0]["content"]) for request in provider.requests]
    assert firsts == [("gpt-4o-mini", "Is it safe?"), ("gpt-4o", TOLD)] * 2
    assert [message.text for message in state["messages"]] == ["hi", "", "shipped", "done"]


def test_another_model_streams_to_the_graphs_reader_and_is_capped_at_its_own_price(app, store):
    team = released(graph_of(billing=lambda: app.llm.invoke(ASKED).text), billing={"model": "openai/gpt-4o"})

    pieces = [chunk.text for chunk, _ in team.stream("hi", stream_mode="messages")]
    with cap(cost=1) as meter:
        team.invoke("hi")

    assert pieces[:4] == ["gpt-4o", " on", " hello", " there"]
    assert (meter.calls, meter.cost) == (1, pytest.approx(list_price("gpt-4o", 7, 3)))


def test_the_apps_fallback_still_catches_a_failure_and_is_no_evidence_for_the_version(app, provider, store):
    provider.answer = lambda request: error(400) if request["model"] == "gpt-4o" else "fine"
    model = app.llm.with_fallbacks([app.chat("spare")])
    graph = graph_of(billing=lambda: model.invoke(ASKED).text)
    team = released(graph, billing={"instructions": TOLD, "model": "openai/gpt-4o"})

    assert team.invoke("hi")["messages"][-1].text == "fine"
    assert [(one["model"], one["messages"][0]) for one in provider.requests] == [
        ("gpt-4o", REVISED[0]),
        ("spare", REVISED[0]),
    ]
    with pytest.raises(MaplFlowError, match="the model openai/gpt-4o, and spare gave all"):
        evaluate(team, ["a"], reward=lambda task, run: 1)


def test_an_evaluation_needs_a_call_of_what_the_version_changes(app, store):
    graph = graph_of(billing=lambda: app.llm.invoke(ASKED).text, writer=lambda: "no call")
    team, score = Team(graph), lambda task, run: TOLD in str(run.calls[0].messages)
    idle = new_version(team, {"writer": {"instructions": TOLD}})
    used = new_version(team, {"billing": {"instructions": TOLD}})

    assert evaluate(team.with_version(used), ["a"], reward=score).mean == 1
    with pytest.raises(MaplFlowError, match=r"v1 changes writer, which no run called.*called billing"):
        evaluate(team.with_version(idle), ["a"], reward=score)


def test_a_declared_agent_keeps_its_settings_outside_its_teams_graph(provider, store):
    agent = provider.agent("billing", system="You bill.")
    team = Team(graph_of(billing=lambda: agent.invoke("hello there").text), agents=[agent], store=store)
    taken = team.agents["billing"]
    promote(team, new_version(team, {"billing": {**SETTINGS, "model": "openai/other"}}).name, force=True)

    team.invoke("hi")
    taken.invoke("hello there")
    list(taken.stream("hello there"))

    assert [(one["model"], one["messages"]) for one in provider.requests] == [("other", REVISED)] * 3
    with pytest.raises(InputError, match="Nothing would change"):
        new_version(team, {"billing": {"model": "openai/other"}})


@pytest.mark.parametrize("system", ["You bill.", None])
def test_an_agent_alone_is_asked_its_logged_prompts_without_the_logged_versions_settings(
    provider, store, system
):
    agent = provider.agent("billing", system=system)
    team = Team(graph_of(billing=lambda: agent.invoke("hello there").text), agents=[agent], store=store)
    first = team.with_version(new_version(team, {"billing": SETTINGS}))
    second = new_version(first, {"billing": {"instructions": "Be rude.", "examples": None}})
    with record(store) as recording:
        first.invoke("hi")
    store.add_reward(recording.run_ids[0], 1)
    provider.requests.clear()

    evaluate(team, agent="billing", version=second, against="base", store=store, progress=False)

    told = {"role": "system", "content": "You bill.\n\nBe rude." if system else "Be rude."}
    assert [one["messages"] for one in provider.requests] == [ASKED[not system :], [told, ASKED[1]]]


def anthropic_stream(app, on_piece):
    with app.anthropic.messages.stream(model="claude-any", max_tokens=9, messages=ASKED[1:]) as stream:
        list(map(on_piece, stream.text_stream))
        return stream.get_final_text()


def responses_stream(app, on_piece):
    with app.openai.responses.stream(model="m", input="hello there", store=False) as stream:
        list(map(on_piece, (one.delta for one in stream if one.type == "response.output_text.delta")))
        return stream.get_final_response().output_text


async def chat_stream(app, on_piece):
    client = openai.AsyncOpenAI(**app.own, http_client=openai.DefaultAsyncHttpxClient(verify=False))
    async with client.chat.completions.stream(model="m", messages=ASKED) as stream:
        async for one in stream:
            if one.type == "content.delta":
                on_piece(one.delta)
        message = (await stream.get_final_completion()).choices[0].message
        assert message.role == "assistant"
        return message.content


async def litellm_stream(app, on_piece):
    said = ""
    async for chunk in await quiet_litellm().acompletion("openai/m", ASKED, api_key="k", stream=True):
        if text := chunk.choices[0].delta.content:
            on_piece(text)
            said += text
    return said


@pytest.mark.parametrize("way", [anthropic_stream, responses_stream, chat_stream, litellm_stream])
def test_another_model_streams_through_a_providers_own_client_while_it_writes(app, provider, store, way):
    pieces, read = [], threading.Event()
    provider.after_chunk = lambda choice: (
        choice["delta"].get("content") != " hello" or waits.append(read.wait(20))
    )
    waits, graph = [], graph_of(billing=partial(way, app, lambda text: (pieces.append(text), read.set())))
    team = released(graph, billing={"model": "openai/gpt-4o"})

    run = run_of(team, store)

    assert (waits, pieces, run.output) == (
        [True],
        ["gpt-4o", " on", " hello", " there"],
        "gpt-4o on hello there",
    )
    assert [(call.model, call.status, call.output) for call in run.calls] == [
        ("openai/gpt-4o", "ok", run.output)
    ]
    assert (replay(team, run).drift, pieces[4:], len(provider.requests)) == ((), pieces[:4], 1)


def test_a_version_without_settings_wraps_no_chat_model(app, store, monkeypatch):
    monkeypatch.setattr("mapl_flow.teams.team.revise_chat_models", pytest.fail)

    Team(graph_of(billing=lambda: app.llm.invoke(ASKED).text)).invoke("hi")

    assert not Path(".mapl-flow").exists()
