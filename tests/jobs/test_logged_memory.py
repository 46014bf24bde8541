"""A run that is not live finds LangGraph's long-term store as the logged run found it."""

import asyncio
import time
from dataclasses import replace
from typing import TypedDict

import pytest
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.config import get_config, get_store
from langgraph.graph import START, StateGraph
from langgraph.store.base import Item
from langgraph.store.base.batch import AsyncBatchedBaseStore
from langgraph.store.memory import InMemoryStore

from mapl_flow import MaplFlowError, Team, evaluate, read_tasks, record, replay
from mapl_flow.core.tally import Tally
from mapl_flow.jobs.rollouts import Rollouts
from mapl_flow.runtime.sandbox import memory as sandbox_memory

ANN = ("ann",)
TURNS = ("Send it", "at Oak 1", "Send more", "at Elm 2", "Forget it", "Send again")


class State(TypedDict, total=False):
    input: str
    output: str


def graph_of(node, memory):
    builder = StateGraph(State).add_node("node", node).add_edge(START, "node")
    return builder.compile(name="desk", store=memory)


def got(store, place=ANN):
    return [item.value["is"] for item in [store.get(place, "address")] if item]


def searched(store, place=ANN, **options):
    return [item.value["is"] for item in store.search(place, **options)]


def desk(memory, read=got, store=get_store, place=lambda: ANN):
    def node(state):
        before = read(store(), place())
        if state["input"].startswith("at "):
            store().put(place(), "address", {"is": state["input"]})
        if state["input"] == "Forget it":
            store().delete(place(), "address")
        return {"output": f"{before} {read(store(), place())}"}

    return graph_of(node, memory)


def log(store, graph, turns=TURNS, **options):
    with record(store, **options):
        for text in turns:
            graph.invoke({"input": text}, {"configurable": {"thread_id": "t-7"}})
    return [store.run(run.id) for run in store.runs()]


def again(store, graph, **options):
    return list(Rollouts(Team(graph, **options), read_tasks("logged", team="desk"), store, "eval"))


def outputs(runs):
    return [run.output or run.error for run in runs]


@pytest.mark.parametrize("read", [got, searched])
def test_what_was_written_overwritten_or_deleted_since_is_as_it_was(store, read):
    graph = desk(memory := InMemoryStore(), read)
    live = log(store, graph)
    memory.put(ANN, "address", {"is": "at Ash 3"})
    assert outputs(live)[3] == "['at Oak 1'] ['at Elm 2']"
    evaluated = again(store, graph)
    assert outputs(evaluated) == outputs(live)
    assert outputs(replay(graph, run) for run in (*live, *evaluated)) == outputs(live) * 2
    assert got(memory) == ["at Ash 3"]


def test_that_holds_for_the_apps_own_variable_and_for_a_namespace_named_after_the_thread(store):
    memory = InMemoryStore()
    graph = desk(memory, store=lambda: memory, place=lambda: (get_config()["configurable"]["thread_id"],))
    live = log(store, graph, TURNS[:4])
    assert outputs(again(store, graph, safe_nodes=["node"])) == outputs(live)


def test_that_holds_for_a_store_that_works_in_a_task_of_its_own(store):
    class Batched(AsyncBatchedBaseStore):
        async def abatch(self, ops):
            return memory.batch(ops)

    async def node(state):
        item = await get_store().aget(ANN, "last")
        await get_store().aput(ANN, "last", {"is": state["input"]})
        return {"output": item.value["is"] if item else "none"}

    async def live():
        graph = graph_of(node, Batched())
        for text in "ab":
            await graph.ainvoke({"input": text})

    memory = InMemoryStore()
    with record(store):
        asyncio.run(live())
    assert outputs(again(store, graph_of(node, memory))) == ["none", "a"]


def test_another_search_finds_what_the_logged_one_shows_was_there(store):
    live = log(store, desk(memory := InMemoryStore(), searched), TURNS[:4])
    graph = desk(memory, lambda store, place: searched(store, place, query="address"))
    assert outputs(again(store, graph)) == outputs(live)


def test_a_run_that_reads_a_later_value_which_the_log_lacks_is_not_scored(store):
    (memory := InMemoryStore()).put(("bob",), "address", {"is": "at Fir 0"})
    for run in log(store, graph := desk(memory), TURNS[:3]):
        # As release 0.1 stored it.
        store.writer.submit(
            replace(run, _start={k: v for k, v in run.start.items() if k != "memory"})
        ).result()
    runs = again(store, graph)
    assert [run.status for run in runs] == ["cancelled", "cancelled", "ok"]
    assert runs[0].error.startswith('It read "address" from the long-term store.')
    with pytest.raises(MaplFlowError, match="2 of its 3 runs were left out"):
        evaluate(Team(graph), "logged", reward=lambda task, run: 1, progress=False)
    assert {run.status for run in again(store, desk(memory, place=lambda: ("bob",)))} == {"ok"}


class Lasting(InMemoryStore):
    pass


@pytest.mark.parametrize("kind", [InMemoryStore, Lasting])
def test_what_an_app_puts_in_memory_as_it_starts_is_no_later_write(store, monkeypatch, kind):
    (run,) = log(store, graph_of(lambda _: {"output": "x"}, None), ["Hi"])
    monkeypatch.setattr(sandbox_memory, "_LOADED", run.started_at.timestamp() + 1)
    (memory := kind()).put(ANN, "address", {"is": "here"})
    assert outputs(again(store, desk(memory))) == ["['here'] ['here']"]


def test_what_a_run_read_is_redacted(store):
    graph = desk(InMemoryStore(), searched)
    live = log(store, graph, TURNS[:3], redact=lambda text: text.replace("Oak", "[street]"))
    assert "Oak" not in str([run.start for run in live])
    assert outputs(again(store, graph)) == outputs(live)


@pytest.mark.parametrize("within", ["itself", "a chain", "a graph"])
def test_a_tool_that_gets_its_logged_result_repeats_its_writes_for_that_run(store, within):
    def put(state):
        get_store().put(ANN, "address", None if state["input"] == "Forget it" else {"is": state["input"]})

    ways = {"itself": put, "a chain": RunnableLambda(put).invoke, "a graph": graph_of(put, None).invoke}

    @tool
    def save(text: str) -> str:
        """Remember it."""
        ways[within]({"input": text})
        return "Saved"

    def node(state):
        before = searched(get_store())
        save.invoke({"text": state["input"]})
        return {"output": f"{before} {searched(get_store())} {got(get_store())}"}

    live = log(store, graph := graph_of(node, memory := InMemoryStore()))
    assert outputs(again(store, graph)) == outputs(live) == outputs(replay(graph, run) for run in live)
    assert got(memory) == [TURNS[-1]]


@pytest.mark.parametrize("time", ["2020-01-02 03:04:05", "2020-01-02 03:04:05.678901+02:00"])
def test_an_item_prints_as_it_did(store, time):
    class Dated(InMemoryStore):
        def batch(self, ops):
            return [Item(value={}, key="a", namespace=ANN, created_at=time, updated_at=time) for _ in ops]

    live = log(store, graph := graph_of(lambda _: {"output": repr(get_store().get(ANN, "a"))}, Dated()), "x")
    assert outputs(again(store, graph)) == outputs(live)


def test_what_an_earlier_process_wrote_later_is_one_and_no_tool_is_blamed_for_it(store, monkeypatch):
    @tool
    def look() -> str:
        """Read it."""
        return str(got(get_store()))

    log(store, graph_of(lambda _: {"output": "x"}, None), ["Hi"])
    (memory := Lasting()).put(ANN, "address", {"is": "later"})
    for name in ("_LOADED", "_BEGAN"):
        monkeypatch.setattr(sandbox_memory, name, time.time() + 1)
    runs = again(store, graph_of(lambda _: {"output": look.invoke({})}, memory), safe_tools=["look"])
    (problem,) = Tally(runs).problems()
    assert 'It read "address"' in problem


def test_a_logged_tools_write_does_not_wait_for_an_async_stores_loop(store):
    class Batched(AsyncBatchedBaseStore):
        async def abatch(self, ops):
            return [None for _ in ops]

    @tool
    async def save() -> str:
        """Remember it."""
        await get_store().aput(ANN, "address", {"is": "here"})
        return "Saved"

    async def node(state):
        return {"output": await save.ainvoke({})}

    async def live():
        await (graph := graph_of(node, Batched())).ainvoke({"input": "x"})
        return graph

    with record(store) as recording:
        graph = asyncio.run(live())
    assert outputs([replay(graph, store.run(recording.run_ids[0])), *again(store, graph)]) == ["Saved"] * 2


def test_a_secret_is_not_logged_and_is_read_as_it_is_today(store):
    def fill(secret, word):
        memory.put(ANN, "crm", {"cookie": f"a={secret}; b=1", "all": [{"api_key": secret}], "header": word})
        memory.put(ANN, "api_key", {"value": secret})
        memory.put((*ANN, "secrets"), "mail", {"value": secret})
        memory.put(ANN, "favourite_cookie", {"value": word})
        return [item.value for item in memory.search(ANN)]

    @tool
    def save() -> str:
        """Log in."""
        get_store().put(ANN, "api_key", {"value": "first1111"})
        return "Saved"

    def node(state):
        seen.append([item.value for item in get_store().search(ANN)])
        return {"output": save.invoke({})}

    memory, seen = InMemoryStore(), []
    fill("first1111", "Oat and raisin")
    (run,) = log(store, graph := graph_of(node, memory), "x")
    assert "first1111" not in str([run.start, [call.raw for call in run.calls]])
    expected = fill("second2222", "Oat and raisin")
    fill("second2222", "Ginger")
    assert outputs(again(store, graph)) == ["Saved"]
    assert seen[-1] == expected
