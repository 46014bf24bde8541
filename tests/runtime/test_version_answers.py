"""The version that a run is logged under is the one that answers it."""

import asyncio
from itertools import chain as joined
from types import SimpleNamespace

import openai
import pytest
from langchain.agents import create_agent
from langchain_core.caches import InMemoryCache
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_openai import ChatOpenAI
from langgraph.cache.sqlite import SqliteCache
from langgraph.func import entrypoint, task
from langgraph.graph import StateGraph
from langgraph.types import CachePolicy, Command
from typing_extensions import TypedDict

from mapl_flow import Team, evaluate, new_version, promote, record, replay, rollback
from mapl_flow.core.costs import quiet_litellm
from mapl_flow.core.versions import AgentSettings
from mapl_flow.runtime import node_cache
from provider import error

ASKED = {"input": "hours"}
USER = [{"role": "user", "content": "hours"}]
GUESS = {"writer": {"instructions": "Guess."}}
PROMPT = ChatPromptTemplate([("user", "{input}")])


class State(TypedDict, total=False):
    input: str
    output: object


@pytest.fixture
def chat(provider, monkeypatch):
    provider.answer = lambda request: "by v1" if "Guess." in str(request["messages"]) else "by base"
    monkeypatch.setenv("OPENAI_BASE_URL", provider.url)
    monkeypatch.setattr(node_cache, "_called", {})
    http, ahttp = openai.DefaultHttpxClient(verify=False), openai.DefaultAsyncHttpxClient(verify=False)
    own = {"model": "app", "api_key": "k", "max_retries": 0, "http_client": http, "http_async_client": ahttp}
    return lambda **more: ChatOpenAI(**own | more)


def graph_of(work, name="writer", cache=None):
    graph = StateGraph(State).add_node(name, work, cache_policy=CachePolicy() if cache else None)
    return graph.add_edge("__start__", name).compile(cache=cache)


def asking(model):
    return lambda state: {"output": model.invoke(state["input"]).text}


def released(graph, changes=GUESS, **options):
    team = Team(graph, name="desk", **options)
    promote(team, new_version(team, changes), force=True)
    return team


def cached_app(way, llm, provider, store):
    """The team, what the app calls, and what clears the cache."""
    cache = SqliteCache(path="cache.db")
    if way == "task":
        writer = task(name="writer", cache_policy=CachePolicy())(lambda state: asking(llm)(state))
        team = Team(entrypoint(cache=cache)(lambda state: writer(state).result()), name="desk")
        return team, team, lambda: writer.clear_cache(cache)
    if way == "around an agent":
        agent = provider.agent("writer")
        team = Team(graph_of(asking(agent)), name="desk", agents=[agent], store=store)
        graph = graph_of(asking(team.agents["writer"]), cache=cache)
        return team, graph, graph.clear_cache
    if way == "around a team":
        team = Team(graph_of(asking(llm)), name="desk")
        graph = graph_of(team, "outer", cache)
        return team, graph, graph.clear_cache
    graph = graph_of(asking(llm), cache=cache)
    team = Team(graph_of(graph, "outer") if way == "subgraph" else graph, name="desk")
    return team, team, graph.clear_cache


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("way", ["node", "subgraph", "task", "around a team", "around an agent"])
def test_each_version_has_its_own_cached_answers_and_all_are_cleared(chat, provider, store, way, is_async):
    team, app, clear = cached_app(way, chat(), provider, store)

    def ask():
        with record(store) as recording:
            said = (asyncio.run(app.ainvoke(ASKED)) if is_async else app.invoke(ASKED))["output"]
        assert said == f"by {store.run(recording.run_ids[0]).version}"
        return said, len(provider.requests)

    assert [ask(), ask()] == [("by base", 1)] * 2
    promote(team, new_version(team, GUESS), force=True)
    assert [ask(), ask()] == [("by v1", 2)] * 2
    rollback(team)
    assert ask() == ("by base", 2)
    promote(team, "v1", force=True)
    clear()
    assert ask() == ("by v1", 3)
    rollback(team)
    assert ask() == ("by base", 4)
    promote(team, "v1", force=True)
    # As in a new process.
    node_cache._called.clear()
    assert ask()[0] == "by v1"
    rollback(team)
    assert app.invoke(ASKED)["output"] == "by base"


def test_base_finds_what_the_bare_graph_has_cached(chat, provider, store):
    graph = graph_of(asking(chat()), cache=SqliteCache(path="cache.db"))
    assert graph.invoke(ASKED) == Team(graph).invoke(ASKED)
    assert len(provider.requests) == 1


def test_a_chat_models_cache_keeps_another_temperatures_answer_apart(chat, provider, store):
    provider.answer = lambda request: f"at {request['temperature']}"
    graph = graph_of(asking(chat(temperature=0, cache=InMemoryCache())))
    graph.invoke(ASKED)
    team = released(graph, {"writer": {"temperature": 0.5}})
    assert [app.invoke(ASKED)["output"] for app in (team, team, graph)] == ["at 0.5", "at 0.5", "at 0.0"]
    assert len(provider.requests) == 2


def test_a_team_within_a_run_of_its_own_name_is_at_that_runs_version(chat, store):
    inner = Team(graph_of(asking(chat())), name="desk")
    outer = released(graph_of(lambda state: inner.invoke(state), "outer"))

    result = evaluate(
        outer, ["a"], against="base", reward=lambda _, run: run.output == "by v1", progress=False
    )

    assert (result.mean, result.against.mean) == (1, 0)
    assert outer.with_settings("draft", {"other": AgentSettings("Hm.")}).invoke(ASKED)["output"] == "by base"
    assert inner.invoke(ASKED)["output"] == "by v1"


def test_both_teams_of_one_name_are_on_one_side_of_a_release(chat, store):
    inner = Team(graph_of(asking(chat())), name="desk")
    outer = Team(graph_of(inner, "outer"), name="desk")
    promote(outer, new_version(outer, GUESS), share=0.5, force=True)
    with record(store):
        for _ in range(20):
            outer.invoke(ASKED)
    sides = {(run.version, run.output, len(run.tags)) for run in store.runs()}
    assert sides == {("base", "by base", 1), ("v1", "by v1", 1)}


def test_a_run_in_a_task_that_an_earlier_run_left_going_has_its_own_version(chat, store):
    llm, tasks, go = chat(), [], asyncio.Event()

    async def later():
        await go.wait()
        return await team.ainvoke(ASKED)

    async def writer(state):
        tasks[:] = tasks or [asyncio.create_task(later())]
        return {"output": (await llm.ainvoke(state["input"])).text}

    async def both():
        first = await team.ainvoke(ASKED)
        rollback(team)
        go.set()
        return first["output"], (await tasks[0])["output"]

    team = released(graph_of(writer))
    assert asyncio.run(both()) == ("by v1", "by base")


def by_hand(llm):
    yield ""
    for chunk in llm.stream("hours"):
        yield chunk.text


def by_client(llm):
    for chunk in llm.root_client.chat.completions.create(model="app", messages=USER, stream=True):
        yield "".join(one.delta.content or "" for one in chunk.choices)


STREAMS = {
    "model": lambda llm: llm.stream("hours"),
    "async": lambda llm: llm.astream("hours"),
    "chain": lambda llm: (PROMPT | llm).stream(ASKED),
    "async chain": lambda llm: (PROMPT | llm.bind(stop=["x"]) | StrOutputParser()).astream(ASKED),
    "fallbacks": lambda llm: llm.with_fallbacks([llm]).stream("hours"),
    "agent": lambda llm: (
        chunk
        for chunk, _ in create_agent(llm, name="writer").stream({"messages": USER}, stream_mode="messages")
    ),
    "by hand": by_hand,
    "client": by_client,
}


def text_of(stream):
    async def read():
        return [chunk async for chunk in stream]

    chunks = asyncio.run(read()) if hasattr(stream, "__aiter__") else stream
    return "".join(getattr(chunk, "text", chunk) for chunk in chunks)


@pytest.mark.parametrize("way", STREAMS)
def test_a_stream_that_is_read_after_its_run_has_that_runs_version_and_is_stored_with_it(chat, store, way):
    llm = chat()
    team = released(graph_of(lambda _: {"output": STREAMS[way](llm)}))

    assert text_of(team.invoke(ASKED)["output"]) == "by v1"
    with record(store) as recording:
        stream = team.invoke(ASKED)["output"]
        rollback(team)
        assert text_of(stream) == "by v1"

    (run,) = store.runs()
    assert (run.version, run.status, run.output, run.outputs) == ("v1", "ok", "by v1", {"writer": "by v1"})
    assert [(one.agent, one.version, one.status, one.output) for one in run.calls] == [
        ("writer", "v1", "ok", "by v1")
    ]
    assert not recording.handler._traces


@pytest.mark.parametrize(
    ("packed", "unpacked"),
    [
        (lambda stream: {"tokens": stream}, lambda value: value["tokens"]),
        (lambda stream: (stream, []), lambda value: value[0]),
        (lambda stream: SimpleNamespace(tokens=stream), lambda value: value.tokens),
        (lambda stream: joined([""], stream), iter),
    ],
)
def test_so_has_one_that_comes_with_something_else(chat, store, packed, unpacked):
    team = released(graph_of(lambda _: Command(update={"output": packed(chat().stream("hours"))})))
    assert text_of(unpacked(team.invoke(ASKED)["output"])) == "by v1"


@pytest.mark.parametrize("when", ["during", "across", "in part"])
def test_a_returned_stream_is_stored_as_far_as_it_was_read_and_its_reader_stays_outside(chat, store, when):
    llm = chat()
    team = released(graph_of(lambda _: {"output": llm.stream("hours")}))
    with record(store) as recording:
        for update in team.stream(ASKED):
            stream = update["writer"]["output"]
            first = text_of(stream) if when == "during" else next(stream).text
        assert llm.invoke("hours").text == "by base"
        if when == "in part":
            stream.close()
        else:
            assert first + text_of(stream) == "by v1"

    run, other = map(store.run, recording.run_ids)
    (call,) = run.calls
    assert (call.status, call.output) == (("cancelled", first) if when == "in part" else ("ok", "by v1"))
    assert (run.output == "by v1", other.version) == (when != "in part", "base")


def test_a_stream_that_a_later_run_reads_is_that_runs(chat, store):
    llm = chat()

    def writer(state):
        return {"output": text_of(state["output"]) if "output" in state else llm.stream("hours")}

    team = released(graph_of(writer))
    state = team.invoke(ASKED)
    rollback(team)
    assert team.invoke(state)["output"] == "by base"


def in_turn(*attempts):
    for attempt in attempts[:-1]:
        try:
            return attempt()
        except Exception:
            continue
    return attempts[-1]()


@pytest.mark.parametrize("way", ["chat model", "Agent", "sdk", "litellm"])
def test_a_fallback_to_the_same_model_by_another_key_answers_and_a_retry_is_the_versions(
    chat, provider, store, way
):
    provider.answer = lambda request: error(400) if request["model"] == "dead" else "fine"
    ask = {
        "chat model": lambda key: chat(api_key=key).invoke(USER),
        "Agent": lambda key: provider.agent("writer", api_key=key).invoke(USER),
        "sdk": lambda key: chat(api_key=key).root_client.chat.completions.create(model="app", messages=USER),
        "litellm": lambda key: quiet_litellm().completion("openai/app", USER, api_key=key),
    }[way]
    graph = graph_of(lambda _: in_turn(lambda: ask("a"), lambda: ask("a"), lambda: ask("b")) and {})
    agents = [provider.agent("writer")] if way == "Agent" else []

    released(graph, {"writer": {"model": "openai/dead"}}, agents=agents, store=store).invoke(ASKED)

    assert [request["model"] == "dead" for request in provider.requests] == [True, True, False]


@pytest.mark.parametrize("way", ["router", "fallbacks"])
def test_so_does_one_that_litellm_makes_itself_and_it_is_replayed(chat, provider, store, way):
    provider.answer = lambda request: error(400) if request["model"] == "dead" else "fine"
    litellm, first = quiet_litellm(), {"model": "openai/app", "api_key": "a"}
    router = litellm.Router([{"model_name": "app", "litellm_params": first | {"api_key": k}} for k in "ab"])

    def writer(_):
        if way == "router":
            return {"output": router.completion("app", USER).choices[0].message.content}
        reply = litellm.completion(**first, messages=USER, fallbacks=["openai/spare"])
        return {"output": reply.choices[0].message.content}

    team = released(graph_of(writer), {"writer": {"model": "openai/dead"}})
    with record(store):
        assert team.invoke(ASKED)["output"] == "fine"

    (run,) = store.runs()
    assert ([call.status for call in run.calls], replay(team, run).output) == (["failed", "ok"], "fine")
    assert [request["model"] for request in provider.requests] == ["dead", "app"]
