import asyncio
import operator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, TypedDict

import pytest
from langchain_core.language_models import FakeListChatModel
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import Send

from mapl_flow import Store, Task, Team, evaluate, record
from mapl_flow.core.errors import CallError
from mapl_graphs import parallel, sequential, single
from provider import error


def parents(run):
    addresses = {call.id: call.address for call in run.calls}
    return {call.address: sorted(addresses[parent] for parent in call.parents) for call in run.calls}


def test_a_run_is_durable_when_the_block_ends(store, provider):
    team = sequential([provider.agent("a"), provider.agent("b", prompt="{a}")], name="notes")
    with record(store) as recording:
        team.invoke({"input": "x", "fields": {"n": 1}})
    team.invoke("outside the block")

    (run,) = Store().runs()
    assert (run.id, run.team, run.version, run.origin) == (recording.run_ids[0], "notes", "base", "live")
    assert (run.task, run.status, run.reward) == (Task("x", {"n": 1}), "ok", None)
    assert (run.output, run.outputs) == ("echo: echo: x", {"a": "echo: x", "b": "echo: echo: x"})
    assert parents(run) == {"a#0:0": [], "b#0:0": ["a#0:0"]}


def test_an_update_of_the_state_is_no_run_and_a_graph_of_such_a_name_is(store):
    builder = StateGraph(MessagesState).add_node("a", lambda _: {}).add_edge(START, "a")
    graph = builder.add_conditional_edges("a", lambda _: END).compile(InMemorySaver(), name="MyUpdateState")
    config = {"configurable": {"thread_id": "1"}}
    with record(store) as recording:
        graph.invoke({"messages": ["Hi"]}, config)
        graph.update_state(config, {"messages": ["More"]})
        asyncio.run(graph.aupdate_state(config, {"messages": ["Yet more"]}))
    assert [(run.id, run.team) for run in store.runs()] == [(*recording.run_ids, "MyUpdateState")]


def test_a_models_stream_is_still_a_generator_function_to_langchain(store):
    model = FakeListChatModel(responses=["abc"])
    with record(store):
        assert [chunk.text for chunk in RunnableLambda(model.stream).stream("x")] == ["a", "b", "c"]
        assert asyncio.run(RunnableLambda(model.astream).ainvoke("x")).text == "abc"


def test_overlapping_coroutines_and_threads_mix_no_calls(store, provider):
    team = parallel([provider.agent("a"), provider.agent("b")])

    async def many():
        async with record(store) as recording:
            await asyncio.gather(*(team.ainvoke(str(i)) for i in range(200)))
        return recording

    config = {"callbacks": [asyncio.run(many()).handler]}
    with ThreadPoolExecutor(40) as pool:
        list(pool.map(lambda i: team.invoke(str(i), config), range(200, 240)))
    runs = list(store.runs())
    assert sorted(int(run.input) for run in runs) == list(range(240))
    assert all([call.output for call in run.calls] == [f"echo: {run.input}"] * 2 for run in runs)


def test_a_failed_run_keeps_the_calls_that_it_made(store, provider):
    provider.answer = lambda _: "ok" if len(provider.requests) == 1 else error(400, "refused")
    with pytest.raises(CallError), record(store):
        sequential([provider.agent("a"), provider.agent("b")]).invoke("x")
    (run,) = store.runs()
    assert (run.status, run.outputs, [call.status for call in run.calls]) == (
        "failed",
        {"a": "ok"},
        ["ok", "failed"],
    )
    assert "refused" in run.error


def test_a_graph_of_the_users_own_is_recorded_with_its_tools(store):
    chat = FakeListChatModel(responses=["first", "second"])

    @tool
    def look_up(order: int) -> str:
        """Find an order."""
        return f"order {order} is late"

    def support(state):
        chat.invoke(state["messages"])
        return {"messages": [chat.invoke(look_up.invoke({"order": 7}))]}

    graph = StateGraph(MessagesState).add_node(support).add_edge(START, "support").compile(name="app")
    with record(store):
        graph.invoke({"messages": [("user", "Hello"), ("assistant", "Yes?"), ("user", "Where is 7?")]})
    (run,) = store.runs(team="app")
    assert (run.input, len(run.task.messages), run.output) == ("Where is 7?", 2, "second")
    assert [(call.kind, call.agent, call.output) for call in run.calls] == [
        ("model", "support", "first"),
        ("tool", "support", "order 7 is late"),
        ("model", "support", "second"),
    ]


def test_loops_and_sends_have_addresses_of_their_own(store):
    class State(TypedDict):
        done: Annotated[list, operator.add]

    def speak(_):
        return {"done": [FakeListChatModel(responses=["x"]).invoke("go").content]}

    graph = StateGraph(State).add_node("work", speak).add_node("check", speak).add_edge("work", "check")
    graph.add_conditional_edges(START, lambda _: [Send("work", {}), Send("work", {})])
    graph.add_conditional_edges("check", lambda state: "check" if len(state["done"]) < 4 else END)
    with record(store):
        graph.compile().invoke({"done": []})
    assert parents(next(store.runs())) == {
        "work[0]#0:0": [],
        "work[1]#0:0": [],
        "check#0:0": ["work[0]#0:0", "work[1]#0:0"],
        "check#1:0": ["check#0:0"],
    }


def test_a_file_that_is_no_store_does_not_break_the_app_and_its_runs_wait(provider, caplog):
    Path("runs.db").write_text("This is not a database. " * 100)
    with record(Store("runs.db")) as recording:
        assert single([provider.agent("a")]).invoke("x")["output"] == "echo: x"
    assert "cannot hold a store" in caplog.text and "Runs wait in" in caplog.text
    Path("runs.db").unlink()
    assert [run.id for run in Store("runs.db").runs()] == recording.run_ids


def test_the_recorder_holds_nothing_once_runs_have_ended(store, provider):
    with record(store) as recording:
        parallel([provider.agent("a"), provider.agent("b")]).batch(["x", "y"])
    assert (len(recording.run_ids), recording.handler._traces) == (2, {})


def chat_graph(agent, checkpointer=None):
    def chat(state):
        return {"messages": [agent.invoke(state["messages"])]}

    return StateGraph(MessagesState).add_node(chat).add_edge(START, "chat").compile(checkpointer)


def test_equal_turns_of_different_conversations_are_different_tasks(store, provider):
    graph = chat_graph(provider.agent("a"), InMemorySaver())
    with record(store):
        for opening in ("Delete my account?", "Want a joke?"):
            for text in (opening, "yes"):
                graph.invoke({"messages": [("user", text)]}, {"configurable": {"thread_id": opening}})
    runs = list(store.runs())
    assert [(run.input, len(run.task.messages)) for run in runs[:2]] == [
        ("Delete my account?", 0),
        ("yes", 2),
    ]
    assert len({run.task.id for run in runs}) == 4


def test_a_team_whose_graph_takes_messages_is_given_its_task(provider):
    agent = provider.agent("a")
    team = Team(chat_graph(agent, InMemorySaver()), name="chat", agents=[agent], reward=lambda task, run: 1)
    assert [run.output for run in evaluate(team, ["x", "y"]).runs] == ["echo: x", "echo: y"]


@pytest.mark.parametrize("wrap", [lambda team: team.with_retry(), lambda team: str.strip | team | len])
def test_a_wrapped_team_is_recorded_as_itself(store, provider, wrap):
    with record(store) as recording:
        wrap(single([provider.agent("a")], name="mine")).invoke("x")
    assert [(run.id, run.team, run.output) for run in store.runs()] == [
        (*recording.run_ids, "mine", "echo: x")
    ]


def test_overlapping_blocks_of_one_recording_each_end_by_themselves(store):
    recording, model = record(store), FakeListChatModel(responses=["ok"])

    async def request(name, steps):
        with recording:
            for _ in range(steps):
                await asyncio.sleep(0)
            model.invoke(f"within {name}")
        model.invoke(f"after {name}")

    async def both():
        await asyncio.gather(request("a", 1), request("b", 2))

    asyncio.run(both())
    assert [run.input for run in store.runs()] == ["within a", "within b"]
