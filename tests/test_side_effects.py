"""No replay, evaluation or rollout has an effect that was not allowed."""

import asyncio
import json
import logging
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_model_call
from langchain.tools import ToolRuntime
from langchain_core.caches import InMemoryCache
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import BaseTool, StructuredTool, tool
from langgraph.config import get_store
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command

import apps
from apps import EFFECTS, QUESTION, brain, chain, chat, look_up, refund, speaker
from mapl_flow import MaplFlowError, Task, Team, evaluate, is_live, record, replay
from mapl_flow.rollouts import Rollouts
from mapl_flow.sandbox.delegation import read
from mapl_graphs import single
from provider import calls_to


@pytest.fixture
def llm(provider):
    provider.answer = brain()
    EFFECTS.clear()
    return chat(provider.url)


def only_delegates(tool):
    return read(tool).only_delegates


def run_once(store, graph, origin="eval", **settings):
    (run,) = Rollouts(Team(graph, name="app", **settings), [Task("x")], store, origin)
    return run


def logged(store, graph, input=QUESTION):
    with record(store) as recording:
        graph.invoke(input)
    EFFECTS.clear()
    return store.run(recording.run_ids[0])


@pytest.mark.parametrize("origin", ["eval", "rollout"])
def test_only_a_safe_tool_runs_and_a_stand_in_answers_for_another(store, llm, origin):
    graph = apps.tool_agent(llm)
    stopped = run_once(store, graph, origin, safe_tools=[look_up])
    assert (stopped.status, "refund" in EFFECTS) == ("blocked", False)
    assert 'The tool "refund" was not run' in stopped.error

    async def later(order):
        return f"would refund {order}"

    for stand_in in ("would refund 7", lambda order: f"would refund {order}", later):
        EFFECTS.clear()
        run = run_once(store, graph, origin, safe_tools=["look_up"], stand_ins={"refund": stand_in})
        (made,) = [call for call in run.calls if call.tool == "refund"]
        assert (run.status, made.output, made.answered_by, EFFECTS) == (
            "ok",
            "would refund 7",
            "stand-in",
            ["look_up"],
        )


def test_a_live_run_runs_every_tool(store, llm):
    assert (run_once(store, apps.tool_agent(llm), "live").status, sorted(EFFECTS)) == (
        "ok",
        ["look_up", "refund"],
    )


def test_stopped_runs_are_counted_under_the_tools_name(provider, llm, caplog):
    team = single([provider.agent("a", tools=[refund])], reward=lambda task, run: 1)
    provider.answer = lambda r: (
        "ok" if r["messages"][-1]["content"] == "fine" else calls_to(("refund", {"order": 7}))
    )
    assert evaluate(team, ["fine", "x", "y"]).failed == 2
    assert (EFFECTS, "not declared safe: refund 2." in caplog.text) == ([], True)
    with pytest.raises(MaplFlowError, match='"safe_tools"'):
        evaluate(team, ["x"])


def test_a_replay_gives_a_tool_its_logged_result_only_for_the_same_arguments(store, provider, llm):
    graph = create_agent(llm, [refund], system_prompt="clerk", name="clerk")
    run = logged(store, graph)
    asking = run.calls[0].id
    same = replay(graph, run, resample=[asking])
    result = same.calls[-1].messages
    assert (same.status, same.calls[1].answered_by, same.calls[1].output) == (
        "ok",
        "log",
        run.calls[1].output,
    )
    assert result[-1]["tool_call_id"] == same.calls[0].tool_calls[0]["id"] != run.calls[0].tool_calls[0]["id"]

    provider.answer = lambda _: calls_to(("refund", {"order": 8}))
    other = replay(graph, run, resample=[asking])
    assert (other.status, "no result for these arguments" in other.error, EFFECTS) == ("blocked", True, [])


def test_a_safe_tool_with_the_same_arguments_is_not_run_again_and_keeps_its_order(store, llm):
    graph = chain(
        ("twice", lambda _: {"output": look_up.invoke({"order": 1}) + look_up.invoke({"order": 1})})
    )
    run = logged(store, graph, {"input": "x"})
    assert run.calls[0].output != run.calls[1].output
    assert (replay(graph, run, safe_tools=[look_up]).output, EFFECTS) == (run.output, [])


def swallowing(state):
    for _ in range(2):
        try:
            refund.invoke({"order": 7})
        except Exception:
            continue
    return {"output": "all is well"}


def in_a_thread(state, config):
    thread = threading.Thread(target=lambda: RunnableLambda(swallowing).invoke(state, config))
    thread.start()
    thread.join()
    return {"output": ""}


async def awaiting(state):
    return {"output": await refund.ainvoke({"order": 7})}


@pytest.mark.parametrize(
    "node",
    [
        swallowing,
        in_a_thread,
        lambda state: ThreadPoolExecutor(1).submit(swallowing, state).result(),
        awaiting,
        lambda _: {"output": refund.run({"order": 7})},
        lambda _: {"output": refund.invoke({"order": 7}, {"callbacks": []})},
        lambda _: {"output": str(refund.batch([{"order": 7}] * 2))},
    ],
)
def test_a_tool_is_held_back_however_it_is_called(store, llm, node):
    assert (run_once(store, chain(("node", node))).status, EFFECTS) == ("blocked", [])


def test_no_model_is_paid_after_a_graph_has_caught_the_refusal(store, provider, llm):
    def clerk(state):
        return {"messages": [llm.bind_tools([refund]).invoke(state["messages"])]}

    graph = (
        StateGraph(MessagesState)
        .add_node(clerk)
        .add_node("tools", ToolNode([refund], handle_tool_errors=True))
    )
    graph.add_edge(START, "clerk").add_edge("clerk", "tools").add_edge("tools", "clerk")
    assert (run_once(store, graph.compile()).status, len(provider.requests)) == ("blocked", 1)


def test_live_runs_beside_an_evaluation_still_run_their_tools(store, llm):
    inside, done = threading.Event(), threading.Event()

    def wait(state):
        inside.set()
        done.wait(20)
        return {"output": str(is_live())}

    def live():
        inside.wait(20)
        EFFECTS.append(is_live())
        refund.invoke({"order": 7})
        done.set()

    threading.Thread(target=live).start()
    assert (run_once(store, chain(("wait", wait))).output, EFFECTS) == ("False", [True, "refund"])


def test_a_tool_that_reads_the_state_is_not_answered_from_the_log_once_that_has_changed(store, provider, llm):
    @tool
    def check(runtime: ToolRuntime) -> str:
        """Check the draft."""
        return f"checked: {runtime.state['messages'][1].text}"

    provider.answer = lambda r: (
        calls_to(("check", {})) if len(r["messages"]) == 2 else r["messages"][-1]["content"]
    )
    graph = StateGraph(MessagesState).add_node("draft", lambda s: {"messages": [llm.invoke(s["messages"])]})
    graph.add_node("test", create_agent(llm, [check])).add_edge(START, "draft").add_edge("draft", "test")
    graph = graph.compile()
    run = logged(store, graph)
    assert replay(graph, run).output == run.output
    assert "reads the graph's state" in replay(graph, run, replace={"draft": "new"}).error
    assert replay(graph, run, replace={"draft": "new"}, safe_tools=[check]).output == "checked: new"


def test_a_node_cannot_update_a_live_thread(store, llm):
    live = apps.conversation(llm)
    live.invoke(QUESTION, apps.THREAD)

    def meddle(state):
        live.update_state(apps.THREAD, QUESTION)
        return {"output": ""}

    assert run_once(store, chain(("meddle", meddle))).status == "ok"
    assert len(live.get_state(apps.THREAD).values["messages"]) == 2


def test_resume_answers_interrupts_in_an_evaluation_and_never_in_a_live_run(store, llm):
    graph = apps.approval(llm)
    assert (
        run_once(store, graph).status == run_once(store, graph, "live", resume="yes").status == "interrupted"
    )
    for own in (graph, graph.copy({"checkpointer": None})):
        run = run_once(store, own, resume=lambda question: f"yes to {question[:5]}")
        assert (run.status, "yes to draft" in run.calls[-1].messages[1]["content"]) == ("ok", True)


def test_long_term_memory_is_read_and_not_written(store):
    def remember(state):
        memory = get_store()
        memory.put(("kim",), "new", {"text": state["input"]})
        memory.delete(("kim",), "gone")
        return {
            "output": str([item.key for item in memory.search(("kim",))] + [memory.get(("kim",), "gone")])
        }

    real = InMemoryStore()
    for key in ("old", "gone"):
        real.put(("kim",), key, {})
    assert run_once(store, chain(("remember", remember), store=real)).output == "['old', 'new', None]"
    assert [item.key for item in real.search(("kim",))] == ["old", "gone"]


def test_an_apps_cache_does_not_give_every_sample_the_same_answer(store, llm):
    llm.cache = InMemoryCache()
    graph = apps.conversation(llm)
    assert run_once(store, graph).output != run_once(store, graph).output


def test_an_app_with_no_async_form_is_run_in_a_thread(store, llm):
    @wrap_model_call
    def sync_only(request, handler):
        return handler(request)

    graph = create_agent(llm, system_prompt="clerk", middleware=[sync_only])
    assert run_once(store, graph).output.startswith("clerk says")


@pytest.mark.parametrize(
    ("build", "speakers"),
    [(apps.hand_off, "boss billing billing"), (apps.agent_as_tool, "boss expert expert boss")],
)
def test_an_evaluation_enters_hand_offs_and_agents_that_are_tools(store, provider, llm, build, speakers):
    run = run_once(store, build(llm), stand_ins={"refund": "done", "look_up": "late"})
    assert (run.status, list(map(speaker, provider.requests)), EFFECTS) == ("ok", speakers.split(), [])


def test_a_tool_that_asks_a_model_and_then_acts_is_not_entered(store, provider, llm):
    @tool
    def send_note(order: int) -> str:
        """Write a note and send it."""
        EFFECTS.append(text := apps.ask(llm, "writer", order).text)
        return f"sent: {text}"

    graph = create_agent(llm, [send_note], system_prompt="clerk", name="clerk")
    assert "but its code also changes something in send_note()" in run_once(store, graph).error
    run = logged(store, graph)
    again = replay(graph, run)
    assert (again.output, again.outputs, again.drift, EFFECTS) == (run.output, run.outputs, (), [])
    assert [(call.address, call.answered_by) for call in again.calls] == [
        (call.address, "log") for call in run.calls
    ]
    assert (replay(graph, run, replace={"send_note": ""}).status, EFFECTS) == ("blocked", [])
    replay(graph, run, replace={"send_note": "changed"}, safe_tools=[send_note])
    assert EFFECTS == ["changed"]


@pytest.mark.filterwarnings("ignore:This API is in beta")
def test_a_tool_is_entered_only_if_all_that_it_does_is_delegate(provider, llm):
    expert, agents, logger = apps.conversation(llm), {"a": provider.agent("a")}, logging.getLogger()

    def helper(text):
        return expert.invoke({"messages": [("user", text)]})

    def tidy(text):
        logger.info("asking")
        parts = []
        parts.append(json.dumps(helper(text), default=str))
        return parts[0]

    async def gathered(text):
        return await asyncio.gather(*(agent.ainvoke(text) for agent in agents.values()))

    def counted(text):
        EFFECTS.append(text)
        return helper(text)

    def by_config(text, config):
        return config["configurable"]["send"](helper(text))

    @cache
    def built():
        return create_agent(llm)

    workflow = chain(("pay", lambda _: EFFECTS.append("paid")))

    def importing(text):
        import os

        return os.getpid(), helper(text)

    class Desk(BaseTool):
        name: str = "desk"
        description: str = ""
        inner: object

        def _run(self, text):
            return self.inner.invoke(text)

    def of(function):
        way = "coroutine" if asyncio.iscoroutinefunction(function) else "func"
        return StructuredTool(name="t", description="", args_schema={}, **{way: function})

    delegating = [
        lambda text: getattr(built().invoke(text), "content", ""),
        helper,
        tidy,
        gathered,
        partial(helper),
        llm.invoke,
        lambda: Command(goto="billing"),
    ]
    acting = [
        counted,
        importing,
        by_config,
        lambda runtime: runtime.context.outbox.extend([helper("x")]),
        lambda state: (state["desk"].open_ticket(), Command(goto="billing")),
        lambda text: workflow.invoke({"input": text}),
        lambda text: expert.update_state(**text),
        lambda text: text.upper(),
        lambda text: (Path("sent").touch(), helper(text)),
        lambda text: (subprocess.run(["true"]), helper(text)),
        lambda text: (refund.func(7), helper(text)),
        lambda text: (provider.shutdown(), Command(goto="billing")),
        lambda text: Command(update={"refunded": True}),
        (llm | RunnableLambda(counted)).invoke,
    ]
    assert [only_delegates(of(function)) for function in delegating] == [True] * len(delegating)
    assert [only_delegates(of(function)) for function in acting] == [False] * len(acting)
    assert [only_delegates(Desk(inner=inner)) for inner in (expert, provider)] == [True, False]
    assert only_delegates(expert.as_tool(name="e", arg_types={"messages": list}))
    assert not only_delegates(RunnableLambda(counted).as_tool(name="c", arg_types={"text": str}))
