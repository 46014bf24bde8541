"""No replay, evaluation or rollout has an effect that was not allowed."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import wraps

import pytest
import yaml
from langchain.agents import create_agent
from langchain.agents.middleware import TodoListMiddleware, wrap_model_call
from langchain.tools import ToolRuntime
from langchain_core.caches import InMemoryCache
from langchain_core.language_models import BaseChatModel
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import BaseTool, tool
from langgraph.config import get_store
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel
from langgraph.store.memory import InMemoryStore
from langgraph_supervisor import create_supervisor
from langgraph_swarm import create_handoff_tool, create_swarm

import apps
from apps import EFFECTS, QUESTION, brain, chain, chat, look_up, refund, speaker
from mapl_flow import MaplFlowError, Task, Team, credit, evaluate, is_live, record, replay
from mapl_flow.jobs.rollouts import Rollouts
from mapl_flow.runtime.proof import install_guards
from mapl_graphs import single
from provider import calls_to


@pytest.fixture
def llm(provider):
    provider.answer = brain()
    EFFECTS.clear()
    return chat(provider.url)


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
        "ok" if "fine" in r["messages"][-1]["content"] else calls_to(("refund", {"order": 7}))
    )
    assert evaluate(team, ["x", *(f"fine {i}" for i in range(10))]).failed == 1
    assert (EFFECTS, "not declared safe: refund 1." in caplog.text) == ([], True)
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
    ("build", "name", "speakers"),
    [
        (apps.hand_off, "to_billing", "boss billing billing"),
        (apps.agent_as_tool, "ask_expert", "boss expert expert boss"),
    ],
)
def test_an_apps_own_hand_off_or_sub_agent_is_entered_once_the_errors_line_is_pasted(
    store, provider, llm, build, name, speakers
):
    stand_ins = {"refund": "done", "look_up": "late"}
    stopped = run_once(store, build(llm), stand_ins=stand_ins, safe_tools=["other"])
    pasted = yaml.safe_load(stopped.error.split("`")[1])
    assert (stopped.status, pasted) == ("blocked", {"safe_tools": ["other", name]})
    provider.requests.clear()
    run = run_once(store, build(llm), stand_ins=stand_ins, **pasted)
    assert (run.status, list(map(speaker, provider.requests)), EFFECTS) == ("ok", speakers.split(), [])


def test_a_tool_that_asks_a_model_and_then_acts_is_not_entered(store, provider, llm):
    @tool
    def send_note(order: int) -> str:
        """Write a note and send it."""
        EFFECTS.append(text := apps.ask(llm, "writer", order).text)
        return f"sent: {text}"

    graph = create_agent(llm, [send_note], system_prompt="clerk", name="clerk")
    assert (run_once(store, graph).status, EFFECTS) == ("blocked", [])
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
@pytest.mark.parametrize("made_by", ["tool", "as_tool"])
def test_a_tool_that_wraps_a_graph_with_a_paying_node_never_pays(store, provider, llm, made_by):
    builder = StateGraph(MessagesState).add_edge(START, "note")
    workflow = builder.add_sequence(
        [("note", lambda _: {"messages": [llm.invoke("note")]}), ("pay", lambda _: EFFECTS.append("paid"))]
    ).compile()

    @tool
    def pay_back(messages: list) -> str:
        """Pay an order back."""
        return workflow.invoke({"messages": messages})["messages"][-1].text

    own = pay_back if made_by == "tool" else workflow.as_tool(name="pay_back", arg_types={"messages": list})
    provider.answer = calling(clerk=[("pay_back", {"messages": ["7"]})])
    graph = create_agent(llm, [own], system_prompt="clerk", name="clerk")
    run = logged(store, graph)
    assert (replay(graph, run).calls[1].answered_by, EFFECTS) == ("log", [])
    with suppress(MaplFlowError):
        credit(graph, run, reward=lambda task, run: 1, confirm=lambda plan: False, progress=False)
    assert run_once(store, graph).status == "blocked"
    assert (run_once(store, graph, stand_ins={"pay_back": "pretend"}).status, EFFECTS) == ("ok", [])


def calling(**plans):
    """Each speaker calls its tools in turn, and then says the last thing that it heard."""

    def answer(request):
        made = [c["function"]["name"] for m in request["messages"] for c in m.get("tool_calls", ())]
        plan = next((plan for name, plan in plans.items() if name in str(speaker(request))[:40]), ())
        left = [call for call in plan if call[0] not in made]
        return calls_to(left[0]) if left else f"heard {request['messages'][-1]['content']}"

    return answer


def billing(llm):
    return create_agent(llm, [refund], system_prompt="billing", name="billing")


def with_supervisor(llm):
    return create_supervisor([billing(llm)], model=llm, prompt="boss").compile(), ("transfer_to_billing", {})


def with_swarm(llm):
    boss = create_agent(llm, [create_handoff_tool(agent_name="billing")], system_prompt="boss", name="boss")
    return create_swarm([boss, billing(llm)], default_active_agent="boss").compile(), (
        "transfer_to_billing",
        {},
    )


def with_as_tool(llm):
    ask = billing(llm).as_tool(name="ask", description="Ask.", arg_types={"messages": list})
    return create_agent(llm, [ask], system_prompt="boss"), ("ask", {"messages": ["Refund 7."]})


def with_deepagents(llm):
    helper = {"name": "billing", "description": "Refunds.", "runnable": billing(llm)}
    graph = pytest.importorskip("deepagents").create_deep_agent(llm, system_prompt="boss", subagents=[helper])
    return graph, ("task", {"description": "Refund 7.", "subagent_type": "billing"})


@pytest.mark.filterwarnings("ignore:This API is in beta", "ignore:create_react_agent")
@pytest.mark.parametrize("build", [with_supervisor, with_swarm, with_as_tool, with_deepagents])
def test_a_librarys_hand_off_is_entered_undeclared_and_what_lies_behind_it_is_guarded(
    store, provider, llm, build
):
    graph, passing_on = build(llm)
    provider.answer = calling(boss=[passing_on], billing=[("refund", {"order": 7})])
    assert 'The tool "refund" was not run' in run_once(store, graph).error
    run = run_once(store, graph, stand_ins={"refund": "pretend"})
    assert (run.status, run.outputs["billing"], EFFECTS) == ("ok", "heard pretend", [])
    live = logged(store, graph)
    provider.requests.clear()
    # as_tool shows the model the sub-agent's whole state, with its messages' ids.
    again = replay(graph, live, normalize=lambda text: text.partition("HumanMessage(")[0])
    assert (again.status, provider.requests, EFFECTS) == ("ok", [], [])


def test_a_to_do_list_is_kept_undeclared_but_not_by_a_tool_that_only_looks_like_it(store, provider, llm):
    provider.answer = calling(boss=[("write_todos", {"todos": [{"content": "Pay", "status": "pending"}]})])
    middleware = TodoListMiddleware()
    graph = create_agent(llm, system_prompt="boss", middleware=[middleware])
    assert "Updated todo list" in run_once(store, graph).output
    (real,) = middleware.tools
    lookalike = wraps(real.func)(lambda *_, **__: EFFECTS.append("paid"))
    graph = create_agent(llm, [real.model_copy(update={"func": lookalike})], system_prompt="boss")
    assert (run_once(store, graph).status, EFFECTS) == ("blocked", [])


def test_the_file_tools_of_deepagents_run_only_on_the_state(store, provider, llm, tmp_path):
    deepagents, kinds = pytest.importorskip("deepagents"), pytest.importorskip("deepagents.backends")
    provider.answer = calling(boss=[("write_file", {"file_path": "/note.txt", "content": "x"})])
    disk, real = kinds.FilesystemBackend(tmp_path, virtual_mode=True), InMemoryStore()
    for back_end, status in (
        (None, "ok"),
        (kinds.StoreBackend(namespace=lambda _: ("kim",)), "ok"),
        (kinds.CompositeBackend(kinds.StateBackend(), {"/a/": kinds.StateBackend()}), "ok"),
        (kinds.StoreBackend(namespace=lambda _: ("kim",), store=real), "blocked"),
        (kinds.CompositeBackend(kinds.StateBackend(), {"/a/": disk}), "blocked"),
        (disk, "blocked"),
    ):
        graph = deepagents.create_deep_agent(llm, system_prompt="boss", backend=back_end, store=real)
        assert run_once(store, graph).status == status
    assert not (tmp_path / "note.txt").exists() and not real.search(("kim",))


def test_a_tool_that_hands_its_runtime_on_may_read_the_state_and_one_that_takes_its_id_does_not(
    store, provider, llm
):
    def last_of(runtime):
        return runtime.state["messages"][-1].text

    @tool
    def by_helper(runtime: ToolRuntime) -> str:
        """Check the draft."""
        return last_of(runtime)

    @tool
    def by_id(runtime: ToolRuntime) -> str:
        """Pay once for each call."""
        return str(bool(runtime.tool_call_id))

    for own, status in ((by_helper, "blocked"), (by_id, "ok")):
        provider.answer = calling(clerk=[(own.name, {})])
        graph = create_agent(llm, [own], system_prompt="clerk")
        run = logged(store, graph)
        assert replay(graph, run, resample=[run.calls[0].id]).status == status


@pytest.mark.parametrize(
    ("kind", "name", "fault"),
    [
        (BaseTool, "run", "a tool was not held back"),
        (BaseTool, "arun", "a tool was not held back"),
        (BaseChatModel, "_generate_with_cache", "a logged answer was not used"),
        (BaseChatModel, "_agenerate_with_cache", "a logged answer was not used"),
        (Pregel, "_defaults", "the real checkpointer or store was written to"),
    ],
)
def test_nothing_is_run_if_langchain_goes_around_a_guard(
    store, provider, llm, monkeypatch, kind, name, fault
):
    graph = apps.tool_agent(llm)
    run = logged(store, graph)
    provider.requests.clear()
    install_guards()
    install_guards.cache_clear()
    monkeypatch.setattr(kind, name, getattr(kind, name).__wrapped__)
    for job in (lambda: run_once(store, graph), lambda: replay(graph, run)):
        with pytest.raises(MaplFlowError, match=f"cannot be held back with langchain-core .*{fault}"):
            job()
    assert (provider.requests, EFFECTS) == ([], [])
    assert run_once(store, graph, "live").status == "ok"
