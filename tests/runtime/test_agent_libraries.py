"""Apps that are built from other people's libraries, and the middleware of their agents."""

import asyncio
import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import openai
import pytest
from langchain.agents import create_agent
from langchain.agents import middleware as kinds
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.prebuilt import create_react_agent

import library_apps
from apps import EFFECTS, QUESTION, THREAD, chat, look_up
from library_apps import BUILDERS
from mapl_flow import credit, export_logs, record, replay
from mapl_flow.core.lineage import descendants
from provider import calls_to, error

pytestmark = pytest.mark.filterwarnings("ignore:create_react_agent")


@pytest.fixture
def llm(provider):
    provider.answer = library_apps.brain()
    return chat(provider.url)


def logged(store, graph, turns=1, sync=True):
    with record(store) as recording:
        for _ in range(turns):
            graph.invoke(QUESTION, THREAD) if sync else asyncio.run(graph.ainvoke(QUESTION, THREAD))
    return store.run(recording.run_ids[-1])


def speakers(run, ids=None):
    return [call.agent for call in run.calls if call.kind == "model" and (ids is None or call.id in ids)]


@pytest.mark.parametrize(
    ("name", "agents", "address", "dependents"),
    [
        ("supervisor", ["billing", "legal", "supervisor"], "legal#0/model#0:0", ["supervisor"]),
        ("swarm", ["billing", "desk"], "desk#0/model#0:0", ["billing", "billing"]),
        ("deep", ["assistant", "researcher"], "tools[1]#0/task[1]#0/model#0:0", ["researcher", "assistant"]),
    ],
)
def test_a_librarys_agents_are_named_and_only_its_own_branch_follows_from_a_call(
    store, llm, name, agents, address, dependents
):
    if name not in BUILDERS:
        pytest.skip("deepagents is not installed.")
    run = logged(store, BUILDERS[name](llm))
    assert sorted({call.agent for call in run.calls}) == sorted(run.outputs) == agents
    (call,) = (call for call in run.calls if call.address == address)
    assert speakers(run, descendants(run.calls, [call.id])) == dependents
    first, *others = run.calls
    assert descendants(run.calls, [first.id]) == {call.id for call in others}


@pytest.mark.skipif("deep" not in BUILDERS, reason="deepagents is not installed.")
def test_a_sub_agent_is_credited_for_one_call_of_its_lead(store, provider, llm):
    answer = provider.answer
    provider.answer = lambda r: last["content"] if "says" in str(last := r["messages"][-1]) else answer(r)
    run = logged(store, graph := library_apps.deep(llm))
    provider.requests.clear()
    credits = credit(
        graph, [run], agents=["researcher"], reward=lambda _, run: "researcher" in run.output, progress=False
    )
    assert (dict(credits), len(provider.requests)) == ({"researcher": 1}, 1)


def test_a_process_with_another_hash_seed_replays_them_all_for_nothing(store, provider, llm):
    runs = {name: logged(store, build(llm)) for name, build in BUILDERS.items()}
    assert len(provider.requests) == sum(len(speakers(run)) for run in runs.values())
    provider.requests.clear()
    arguments = [library_apps.__file__, provider.url, *(f"{name} {run.id}" for name, run in runs.items())]
    seed = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
    done = subprocess.run(
        [sys.executable, *arguments],
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONHASHSEED": seed},
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [[], {name: ["ok", run.output, []] for name, run in runs.items()}]
    assert provider.requests == []


def test_a_prebuilt_agent_has_its_own_name_or_else_is_the_assistant(store, llm):
    def trim(state):
        return {"llm_input_messages": [llm.invoke("Shorten this.")]}

    assert speakers(logged(store, create_agent(llm))) == ["assistant"]
    run = logged(store, create_react_agent(llm, [], name="clerk", pre_model_hook=trim))
    assert (speakers(run), list(run.outputs)) == (["clerk.pre_model_hook", "clerk"], ["clerk"])


def test_a_run_that_was_logged_as_the_agent_model_is_still_changed_by_that_name(store, llm):
    run = logged(store, graph := create_agent(llm))
    old = replace(run, calls=(replace(run.calls[0], agent="model"),), outputs={"model": run.output})
    again = replay(graph, old, replace={"model": "changed"})
    assert (speakers(again), again.outputs) == (["model"], {"model": "changed"})


def test_a_deep_agent_that_summarises_and_reads_its_history_replays_for_nothing(store, provider, llm):
    deepagents = pytest.importorskip("deepagents")

    def answer(request):
        path = re.search(r"/conversation_history/\w+.md", str(request["messages"]))
        is_asked = path and request["messages"][-1]["role"] == "user" and "tools" in request
        return calls_to(("read_file", {"file_path": path[0]})) if is_asked else "reply"

    provider.answer = answer
    limits = {"trigger": ("messages", 5), "keep": ("messages", 1)}
    short = deepagents.middleware.SummarizationMiddleware(
        llm, backend=deepagents.backends.StateBackend(), **limits
    )
    run = logged(
        store,
        graph := deepagents.create_deep_agent(llm, middleware=[short], checkpointer=InMemorySaver()),
        turns=3,
    )
    assert speakers(run) == ["assistant.summarization", "assistant", "assistant"]
    provider.requests.clear()
    assert (replay(graph, run).drift, provider.requests) == ((), [])


def test_a_summary_is_not_among_an_agents_training_data_though_its_own_model_wrote_it(store, provider, llm):
    provider.answer = lambda request: "SUMMARY" if "<messages>" in str(request) else "reply"
    billing = provider.agent("billing")
    short = kinds.SummarizationMiddleware(billing, trigger=("messages", 3), keep=("messages", 1))
    run = logged(store, create_agent(billing, middleware=[short], checkpointer=InMemorySaver()), turns=2)
    assert (speakers(run), run.outputs) == (["billing.summarization", "billing"], {"billing": "reply"})
    store.add_reward(run.id, 1)
    export_logs("openai", "rows.jsonl", agent="billing", store=store)
    rows = Path("rows.jsonl").read_text().splitlines()
    assert [json.loads(row)["messages"][-1]["content"] for row in rows] == ["reply"]


@pytest.mark.parametrize("sync", [True, False])
def test_a_middlewares_calls_are_its_own_and_a_fallback_is_the_agents(store, provider, llm, sync):
    class SafetyCheck(kinds.AgentMiddleware):
        def wrap_model_call(self, request, handler):
            answer = handler(request)
            llm.invoke(request.messages)
            return answer

        async def awrap_model_call(self, request, handler):
            answer = await handler(request)
            await (llm | str).ainvoke(request.messages)
            return answer

    @kinds.after_agent
    def title(state, runtime):
        llm.invoke("Give it a title.")

    def answer(request, rest=provider.answer):
        if request["model"] == "broken":
            return error(400)
        return '{"tools": ["look_up"]}' if "response_format" in request else rest(request)

    provider.answer = answer
    middleware = [title, SafetyCheck(), kinds.LLMToolSelectorMiddleware(model=llm)]
    middleware += [kinds.LLMToolEmulator(model=llm), kinds.ModelFallbackMiddleware(llm)]
    broken = llm.model_copy(update={"model_name": "broken"})
    graph = create_agent(broken, [look_up], name="billing", system_prompt="billing", middleware=middleware)
    EFFECTS.clear()
    run = logged(store, graph, sync=sync)
    turn = ["billing.tool_selection", "billing", "billing", "billing.safety_check"]
    assert speakers(run) == [*turn, "billing.tool_emulation", *turn, "billing.title"]
    assert (run.outputs, EFFECTS) == ({"billing": run.output}, [])
    provider.requests.clear()
    assert (replay(graph, run).drift, provider.requests) == ((), [])


def test_a_fallback_that_a_middleware_asks_by_hand_is_the_agents(store, provider, llm):
    @kinds.wrap_model_call
    def backup(request, handler):
        try:
            return handler(request)
        except openai.BadRequestError:
            return llm.invoke(request.messages)

    provider.answer = lambda request: "reply" if provider.requests[1:] else error(400)
    run = logged(store, create_agent(llm, name="billing", middleware=[backup]))
    assert (speakers(run), run.outputs) == (["billing", "billing"], {"billing": "reply"})
