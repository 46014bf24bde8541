import asyncio
import threading

import pytest
from langchain_core.tools import ToolException, tool
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command, interrupt

from mapl_flow import InputError, record
from mapl_flow.core.errors import MaplFlowError
from mapl_flow.runtime.replies import tool_call
from mapl_graphs import centralized, discussion, single

SCHEMA = {"name": "outside", "parameters": {"type": "object", "properties": {}}}


@pytest.fixture(params=["invoke", "ainvoke"])
def ask(request):
    return lambda team: team.invoke("x") if request.param == "invoke" else asyncio.run(team.ainvoke("x"))


def calling(*calls):
    return {"content": None, "tool_calls": [tool_call(f"id{i}", *call) for i, call in enumerate(calls)]}


def call_then_report(provider, *calls):
    def answer(request):
        results = [message["content"] for message in request["messages"] if message["role"] == "tool"]
        return " | ".join(results) if results else calling(*calls)

    provider.answer = answer


def add(a: int, b: int) -> int:
    return a + b


def test_functions_coroutines_and_langchain_tools_run_at_once(provider, store, ask):
    together = threading.Barrier(3, timeout=20)

    def plain(x: int) -> int:
        together.wait()
        return x + 1

    async def coroutine(x: int) -> int:
        await asyncio.to_thread(together.wait)
        return x + 2

    @tool
    def decorated(x: int) -> int:
        """Adds three."""
        together.wait()
        return x + 3

    call_then_report(provider, *[(name, {"x": 10}) for name in ("plain", "coroutine", "decorated")])
    with record(store):
        assert (
            ask(single([provider.agent("a", tools=[plain, coroutine, decorated])]))["output"]
            == "11 | 12 | 13"
        )
    (run,) = store.runs()
    assert sorted((call.address, call.output) for call in run.calls if call.kind == "tool") == [
        (f"a#0/(tool)[{i}]#0/{name}[{i}]#0", f"1{i + 1}")
        for i, name in enumerate(("plain", "coroutine", "decorated"))
    ]


def test_a_tool_call_belongs_to_its_agent_in_every_round(provider, store):
    call_then_report(provider, ("add", {"a": 1, "b": 2}))
    with record(store):
        result = discussion([provider.agent(name, tools=[add]) for name in "ab"]).invoke("x")
    (run,) = store.runs()
    assert result["outputs"] == {"a": "3", "b": "3"}
    assert sorted(call.agent for call in run.calls if call.kind == "tool") == list("aabb")


def test_a_centralized_team_runs_its_roles_tools(provider):
    call_then_report(provider, ("add", {"a": 1, "b": 2}))
    centralized([provider.agent(name, tools=[add]) for name in "ab"]).invoke("x")
    assert provider.requests[1]["messages"][-1]["content"] == "3"


@pytest.mark.parametrize(
    ("call", "told"),
    [
        (("subtract", {}), "subtract is not a valid tool"),
        (("add", '{"a": 1,'), 'not a JSON object: {"a": 1,'),
        (("add", {"a": "one", "b": 2}), "valid integer"),
        (("refuse", {}), "Error: out of stock"),
    ],
)
def test_a_mistake_goes_back_to_the_model(provider, ask, call, told):
    def refuse() -> str:
        raise ToolException("out of stock")

    call_then_report(provider, call)
    assert told in ask(single([provider.agent("a", tools=[add, refuse])]))["output"]
    _, made, result = provider.requests[1]["messages"]
    assert [one["id"] for one in made["tool_calls"]] == [result["tool_call_id"]]


@pytest.mark.parametrize("kind", [ZeroDivisionError, MaplFlowError])
def test_any_other_error_in_a_tool_fails_the_run(provider, ask, kind):
    def broken() -> str:
        raise kind("broken")

    call_then_report(provider, ("broken", {}))
    with pytest.raises(kind, match="broken"):
        ask(single([provider.agent("a", tools=[broken])]))


def test_resuming_after_a_tools_interrupt_repeats_no_call(provider):
    ran = []

    def look_up() -> str:
        ran.append("look_up")
        return "found"

    def refund() -> str:
        return interrupt("Refund?")

    call_then_report(provider, ("look_up", {}), ("refund", {}))
    thread = {"configurable": {"thread_id": "1"}}
    with SqliteSaver.from_conn_string("threads.db") as saver:
        team = single([provider.agent("a", tools=[look_up, refund])], checkpointer=saver)
        assert team.invoke("x", thread)["__interrupt__"][0].value == "Refund?"
        assert team.invoke(Command(resume="yes"), thread)["output"] == "found | yes"
        assert (ran, len(provider.requests)) == (["look_up"], 2)

        provider.answer = lambda _: "bye"
        assert team.invoke("y", thread)["output"] == "bye"
        assert [message["content"] for message in provider.requests[2]["messages"]] == [
            "x",
            "found | yes",
            "y",
        ]


@pytest.mark.parametrize("tools", [[SCHEMA], [SCHEMA, add]])
def test_a_call_to_a_bare_schema_is_recorded_and_ends_the_turn(provider, store, tools):
    call_then_report(provider, ("outside", {}))
    with record(store):
        assert single([provider.agent("a", tools=tools)]).invoke("x")["output"] == ""
    (run,) = store.runs()
    assert [call.tool_calls[0]["function"]["name"] for call in run.calls] == ["outside"]


@pytest.mark.parametrize(("obeys", "output"), [(True, "done"), (False, "")])
def test_at_the_limit_the_agent_is_told_once_to_answer(provider, caplog, obeys, output):
    def answer(request):
        told = "Answer now" in request["messages"][-1]["content"]
        return "done" if told and obeys else calling(("add", {"a": 1, "b": 2}))

    provider.answer = answer
    assert single([provider.agent("a", tools=[add])]).invoke("x")["output"] == output
    assert len(provider.requests) == 12
    assert [message["content"] for message in provider.requests[-1]["messages"]].count("3") == 10
    assert 'Agent "a" used 10 rounds of tool calls' in caplog.text


def test_two_tools_with_one_name_are_refused(provider):
    with pytest.raises(InputError, match='two tools named "add"'):
        single([provider.agent("a", tools=[add, {**SCHEMA, "name": "add"}])])
