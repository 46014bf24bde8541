"""The version that a run is logged under is the one that answers it."""

import asyncio
from dataclasses import replace
from functools import partial
from itertools import chain as joined
from queue import Queue
from types import SimpleNamespace

import anthropic
import openai
import pytest
from langchain.agents import create_agent
from langchain_core.caches import InMemoryCache
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import ConfigurableField, RunnableLambda
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.cache.sqlite import SqliteCache
from langgraph.config import get_stream_writer
from langgraph.func import entrypoint, task
from langgraph.graph import StateGraph
from langgraph.types import CachePolicy, Command
from typing_extensions import TypedDict

from mapl_flow import (
    MaplFlowError,
    Store,
    Team,
    evaluate,
    is_live,
    new_version,
    promote,
    record,
    replay,
    rollback,
)
from mapl_flow.core.costs import quiet_litellm
from mapl_flow.core.errors import BlockedError
from mapl_flow.core.versions import AgentSettings
from mapl_flow.runtime import node_cache
from provider import error
from wires import in_its_form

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


def around_a_team(how, chat, provider, store):
    """An inner team whose v1 is not yet live, and the app that calls it."""
    agent = provider.agent("writer")
    options = {"agents": [agent], "store": store} if how == "its agent" else {}
    inner = Team(graph_of(asking(agent if options else chat())), name="inner", **options)
    new_version(inner, GUESS, store=store)
    work = (lambda state: asking(inner.agents["writer"])(state)) if options else inner
    graph = graph_of(work, "outer")
    return inner, graph if how == "a graph" else Team(graph, name="desk")


@pytest.mark.parametrize("logged", ["base", "v1"])
@pytest.mark.parametrize("how", ["a team", "a graph", "its agent"])
def test_a_replay_has_an_inner_team_at_the_version_that_answered(chat, provider, how, logged):
    with Store("sqlite:///other.db") as store:
        inner, app = around_a_team(how, chat, provider, store)
        if logged == "v1":
            promote(inner, "v1", share=0.999, force=True, store=store)
        with record(store) as recording:
            app.invoke(ASKED, {"configurable": {"thread_id": "1"}})
        if logged == "v1":
            rollback(inner, store=store)
        else:
            promote(inner, "v1", force=True, store=store)
        # As in a new process, in which nothing has told the inner team of its store.
        if how != "its agent":
            app = graph_of(Team(inner.plain, name="inner"), "outer")

        again = replay(app, recording.run_ids[0], resample=["writer"], store=store)

    assert (again.output, again.drift) == (f"by {logged}", ())


def test_a_log_that_names_no_inner_team_has_it_at_the_version_that_was_live(chat, provider, store):
    inner, app = around_a_team("a team", chat, provider, store)
    promote(inner, "v1", force=True)
    with record(store):
        app.invoke(ASKED)
    rollback(inner)
    run = store.run(next(store.runs()).id)
    old = replace(run, _start={key: one for key, one in run.start.items() if key != "inner_versions"})
    assert replay(app, old, resample=["writer"]).output == "by v1"


@pytest.mark.parametrize("how", ["a team", "its agent"])
def test_an_evaluation_keeps_an_inner_teams_version_through_a_promotion(chat, provider, store, how):
    inner, app = around_a_team(how, chat, provider, store)
    version = new_version(app, {"writer": {"temperature": 0.5}})

    def promoting(task, run):
        if store.releases.live("inner") == "base":
            promote(inner, "v1", force=True)
        return run.output == "by base"

    options = {"reward": promoting, "concurrency": 1, "progress": False}
    result = evaluate(app, ["a", "b"], version=version, against="base", **options)
    assert (result.mean, result.against.mean, app.invoke(ASKED)["output"]) == (1, 1, "by v1")


def test_scores_from_before_an_inner_teams_promotion_are_not_compared(chat, provider, store):
    inner, app = around_a_team("a team", chat, provider, store)
    app = Team(graph_of(lambda state: asking(chat())(state) and inner.invoke(state), "outer"), name="desk")
    version = new_version(app, {"outer": {"temperature": 0.5}})
    options = {"reward": lambda _, run: run.output == "by v1", "progress": False}
    evaluate(app, ["a", "b"], version="base", **options)
    promote(inner, "v1", force=True)
    assert evaluate(app, ["a", "b"], version=version, **options).mean == 1
    with pytest.raises(MaplFlowError, match="edited between their evaluations"):
        promote(app, version)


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
    "configurable": lambda llm: llm.configurable_alternatives(ConfigurableField("llm")).stream("hours"),
    "transform": lambda llm: (llm | StrOutputParser()).transform(iter(["hours"])),
    "events": lambda llm: (
        one["data"]["chunk"] async for one in llm.astream_events("hours") if "chunk" in one["data"]
    ),
    "by hand": by_hand,
    "client": by_client,
}
OWN_GENERATORS = ("by hand", "client")


def text_of(stream):
    async def read():
        return [chunk async for chunk in stream]

    chunks = asyncio.run(read()) if hasattr(stream, "__aiter__") else stream
    return "".join(getattr(chunk, "text", chunk) for chunk in chunks)


def handing_out(make, by):
    """A team, and what runs it and gives the stream."""
    kept, queue = [], asyncio.Queue() if by == "an async queue" else Queue()

    def writer(_):
        if by == "the state":
            return {"output": make()}
        ways = {"a closure": kept.append, "a queue": queue.put_nowait, "an async queue": queue.put_nowait}
        ways.get(by, get_stream_writer())({"tokens": make()})
        return {"output": "sent"}

    async def awritten():
        return [one async for one in team.astream(ASKED, stream_mode="custom")]

    def run():
        if "writer" in by:
            written = asyncio.run(awritten()) if "async" in by else team.stream(ASKED, stream_mode="custom")
            (only,) = written
            return only["tokens"]
        state = team.invoke(ASKED)
        return (
            state["output"] if by == "the state" else (kept.pop() if kept else queue.get_nowait())["tokens"]
        )

    team = released(graph_of(writer))
    return team, run


@pytest.mark.parametrize(
    ("way", "by"),
    [
        *((way, "the state") for way in STREAMS),
        *((way, "a closure") for way in STREAMS if way not in OWN_GENERATORS),
        *(("by hand", by) for by in ("a queue", "an async queue", "the writer", "the async writer")),
    ],
)
def test_a_stream_that_is_read_after_its_run_has_that_runs_version_and_is_stored_with_it(
    chat, store, way, by
):
    team, stream_of_a_run = handing_out(partial(STREAMS[way], chat()), by)

    assert text_of(stream_of_a_run()) == "by v1"
    with record(store) as recording:
        stream = stream_of_a_run()
        rollback(team)
        assert text_of(stream) == "by v1"

    (run,) = store.runs()
    output = "by v1" if by == "the state" else "sent"
    assert (run.version, run.status, run.output, run.outputs) == ("v1", "ok", output, {"writer": "by v1"})
    assert [(one.agent, one.version, one.status, one.output) for one in run.calls] == [
        ("writer", "v1", "ok", "by v1")
    ]
    assert not recording.handler._traces


@pytest.mark.parametrize("is_async", [False, True])
def test_so_has_a_models_stream_of_events(chat, store, is_async):
    llm = chat()

    async def writer(_):
        make = llm.astream_events if is_async else llm.stream_events
        stream = make(USER, version="v3")
        return {"output": await stream if is_async else stream}

    async def read():
        stream = (await team.ainvoke(ASKED))["output"]
        rollback(team)
        return (await stream).text if is_async else "".join(stream.text)

    team = released(graph_of(writer))
    with record(store) as recording:
        assert asyncio.run(read()) == "by v1"

    (run,) = store.runs()
    assert (run.version, run.output, [one.status for one in run.calls]) == ("v1", "by v1", ["ok"])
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


@pytest.mark.parametrize("way", ["chat", "async chat", "responses", "anthropic"])
def test_so_has_a_clients_stream_that_is_entered_later(chat, provider, store, way):
    provider.answer = lambda request: in_its_form(request, "by v1" if "Guess." in str(request) else "by base")
    llm, claude = chat(), anthropic.Anthropic(base_url=provider.url, api_key="k")
    make = {
        "chat": lambda: llm.root_client.chat.completions.stream(model="app", messages=USER),
        "async chat": lambda: llm.root_async_client.chat.completions.stream(model="app", messages=USER),
        "responses": lambda: llm.root_client.responses.stream(model="app", input=USER),
        "anthropic": lambda: claude.messages.stream(model="claude-x", messages=USER, max_tokens=9),
    }[way]

    async def read(manager):
        if way == "async chat":
            async with manager as stream:
                return [one async for one in stream]
        with manager as stream:
            return list(stream)

    with record(store):
        asyncio.run(read(released(graph_of(lambda _: {"output": make()})).invoke(ASKED)["output"]))
    (run,) = store.runs()
    assert (run.output, [(call.status, call.output) for call in run.calls]) == ("by v1", [("ok", "by v1")])


def test_so_has_one_that_a_later_node_passes_on(chat, store):
    llm = chat()
    steps = {"writer": lambda _: llm.stream("hours"), "relay": lambda one: (part for part in one["output"])}
    graph = StateGraph(State).add_edge("__start__", "writer")
    graph.add_sequence([(name, lambda state, own=own: {"output": own(state)}) for name, own in steps.items()])
    with record(store):
        assert text_of(released(graph.compile()).invoke(ASKED)["output"]) == "by v1"
    (run,) = store.runs()
    assert (run.output, [call.agent for call in run.calls]) == ("by v1", ["writer"])


def test_so_has_an_agents(chat, provider, store):
    agent, kept = provider.agent("writer"), []
    graph = graph_of(lambda _: kept.extend([agent.stream("hours"), agent.astream("hours")]))
    released(graph, agents=[agent], store=store).invoke(ASKED)
    assert list(map(text_of, kept)) == ["by v1"] * 2


def test_a_stream_that_its_node_reads_is_part_of_the_graphs_stream(chat, store):
    llm = chat()
    team = released(graph_of(lambda _: {"output": text_of((PROMPT | llm).stream(ASKED))}))
    assert text_of(chunk for chunk, _ in team.stream(ASKED, stream_mode="messages")) == "by v1"


def test_a_stream_from_an_evaluation_stays_under_its_guard(chat, store):
    paid, kept = [], []

    @tool
    def refund(order: str) -> str:
        """Pay it back."""
        paid.append(order)
        return "paid"

    def writer(_):
        kept.extend(
            [RunnableLambda(lambda _: str(is_live())).stream(""), (refund | StrOutputParser()).stream("7")]
        )

    evaluate(Team(graph_of(writer)), ["a"], reward=lambda task, run: 1, progress=False)
    assert (text_of(kept[0]), is_live()) == ("False", True)
    with pytest.raises(BlockedError):
        text_of(kept[1])
    assert not paid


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


async def by_events(llm):
    return await (await llm.astream_events(USER, version="v3")).text


ASKS = {
    "invoke": lambda llm: llm.invoke(USER).text,
    "stream": lambda llm: text_of(llm.stream(USER)),
    "events": lambda llm: str(llm.stream_events(USER, version="v3").text),
    "async events": by_events,
}


def falling_back(way, app, spare):
    async def writer(_):
        try:
            return {"output": await by_events(app)}
        except Exception:
            return {"output": await by_events(spare)}

    attempts = [partial(ASKS[way], one) for one in (app, spare)]
    return graph_of(writer if way == "async events" else lambda _: {"output": in_turn(*attempts)})


@pytest.mark.parametrize("way", ASKS)
def test_a_versions_model_that_is_down_leaves_the_fallback_to_answer(chat, provider, store, way):
    provider.answer = lambda request: error(401) if request["model"] == "dead" else request["model"]
    team = released(falling_back(way, chat(), chat(model="spare")), {"writer": {"model": "openai/dead"}})
    with record(store):
        assert asyncio.run(team.ainvoke(ASKED))["output"] == "spare"
    assert [call.status for call in next(store.runs()).calls] == ["failed", "ok"]


@pytest.mark.parametrize("way", [*ASKS, "the graph's events"])
def test_an_outage_that_a_fallback_hides_leaves_no_verdict(chat, provider, store, way):
    provider.answer = lambda request: error(503) if request["model"] == "app" else "fine"
    graph = inner = falling_back(way if way in ASKS else "invoke", chat(), chat(model="spare"))
    if way not in ASKS:
        graph = graph_of(lambda state: inner.stream_events(state, version="v3").output, "outer")
    with pytest.raises(MaplFlowError, match=r"no verdict on base.*Calls failed in runs that went on"):
        evaluate(Team(graph), ["a"], reward=lambda _, run: run.output == "fine", progress=False)


@pytest.mark.parametrize("way", ASKS)
def test_an_agent_outside_its_team_has_the_live_versions_instructions(chat, provider, store, way):
    agent = provider.agent("writer")
    said = ASKS[way](released(graph_of(asking(agent)), agents=[agent], store=store).agents["writer"])
    assert (said if isinstance(said, str) else asyncio.run(said)) == "by v1"
