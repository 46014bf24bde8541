"""An `Agent` as the model of `create_agent` and deepagents, with their middleware."""

import json

import pytest
from deepagents import create_deep_agent
from langchain.agents import create_agent
from langchain.agents import middleware as mw
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from langchain_core.exceptions import ContextOverflowError, ModelRefusalError
from langchain_core.messages import HumanMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from apps import Verdict, look_up, refund
from mapl_flow import Agent
from mapl_flow.core.errors import AccessError
from mapl_flow.models import agent as agent_module
from provider import calls_to, error

ASKED = {"messages": [("user", "hi")]}
LONG = {"messages": [("user", "word " * 100), ("ai", "word " * 100), ("user", "hi")]}
LOOK = ("look_up", {"order": 7})


@pytest.fixture
def agent(provider):
    def scripted(*answers, **settings):
        left = list(answers)
        provider.answer = lambda _: left.pop(0)
        return provider.agent("helper", **{"model": "openai/gpt-4o-mini", "max_retries": 0, **settings})

    return scripted


def said(app, asked=ASKED, config=None):
    return [message.text for message in app.invoke(asked, config)["messages"]]


def test_a_profile_is_looked_up_only_when_it_is_asked_for(agent, monkeypatch):
    assert agent().profile["max_input_tokens"] == 128_000
    assert (agent(model="openai/mine").profile, agent(profile={"name": "a"}).profile) == (None, {"name": "a"})
    monkeypatch.delattr(agent_module, "profile_of")
    assert said(create_agent(agent("done"))) == ["hi", "done"]


def test_a_local_model_knows_its_context_and_counts_its_own_tokens(model):
    local = Agent("helper", model, max_tokens=1)
    counted = local.get_num_tokens_from_messages([HumanMessage("hi")])
    assert counted == local.invoke("hi").usage_metadata["input_tokens"]
    with pytest.raises(ContextOverflowError):
        local.invoke("a b " * local.profile["max_input_tokens"])


def test_a_conversation_is_summarized_at_a_share_of_the_context(agent):
    one = agent("short", "done")
    summaries = mw.SummarizationMiddleware(one, trigger=("fraction", 0.001), keep=("messages", 1))
    summary, *rest = said(create_agent(one, middleware=[summaries]), LONG)
    assert (summary.endswith("short"), rest) == (True, ["hi", "done"])


def test_summarization_goes_by_the_tokens_that_the_provider_counted(agent):
    one = agent("first", "short", "done")
    options = {"trigger": ("tokens", 10), "keep": ("messages", 1), "token_counter": len}
    app = create_agent(one, middleware=[mw.SummarizationMiddleware(one, **options)])
    assert said(app, {"messages": [*app.invoke(ASKED)["messages"], "more"]})[1:] == ["more", "done"]


def test_a_deep_agent_summarizes_when_the_provider_finds_the_prompt_too_long(agent):
    too_long = error(400, "This model's maximum context length is 128000 tokens.")
    turns = [("user", "word " * 9000), ("ai", "word " * 9000)] * 2
    app = create_deep_agent(agent(too_long, "short", "done"))
    assert said(app, {"messages": [*turns, ("user", "hi")]})[-1] == "done"


def test_context_editing_counts_tokens_with_no_download(agent, provider):
    edit = mw.ClearToolUsesEdit(trigger=20, keep=0)
    editing = mw.ContextEditingMiddleware(edits=[edit], token_count_method="model")
    one = agent(calls_to(LOOK), "done")
    said(create_agent(one, [look_up], middleware=[editing]))
    assert (provider.requests[1]["messages"][-1]["content"], one.get_num_tokens("a b c")) == ("[cleared]", 3)


def test_the_tool_selector_narrows_the_tools(agent, provider):
    one = agent(calls_to(("ToolSelectionResponse", {"tools": ["refund"]})), "done")
    said(create_agent(one, [look_up, refund], middleware=[mw.LLMToolSelectorMiddleware()]))
    assert [tool["function"]["name"] for tool in provider.requests[1]["tools"]] == ["refund"]


def test_a_fallback_answers_for_a_model_that_fails(agent, provider):
    fallback = mw.ModelFallbackMiddleware(provider.agent("spare"))
    assert said(create_agent(agent(error(500), "done"), middleware=[fallback])) == ["hi", "done"]
    assert [request["model"] for request in provider.requests] == ["gpt-4o-mini", "test-model"]


def test_a_busy_provider_is_retried_and_a_wrong_key_is_not(agent):
    retry = [mw.ModelRetryMiddleware(initial_delay=0)]
    assert said(create_agent(agent(error(429), "done"), middleware=retry)) == ["hi", "done"]
    with pytest.raises(AccessError):
        said(create_agent(agent(error(401)), middleware=retry))


def test_a_refusal_is_told_from_an_answer(agent):
    one = agent("done", {"content": None, "refusal": "I cannot."})
    app = create_agent(one, middleware=[mw.ModelRefusalMiddleware()])
    assert said(app) == ["hi", "done"]
    with pytest.raises(ModelRefusalError, match="I cannot"):
        said(app)


def test_a_tool_is_offered_once_a_search_has_found_it(agent, provider):
    search = mw.ToolSearchMiddleware(searchable_tools=["refund"])
    one = agent(calls_to((search.tools[0].name, {"query": "refund"})), "done")
    said(create_agent(one, [look_up, refund], middleware=[search]))
    offered = [{tool["function"]["name"] for tool in request["tools"]} for request in provider.requests]
    assert offered[1] - offered[0] == {"refund"}


def test_a_person_approves_a_tool_among_other_middleware(agent):
    middleware = [
        mw.TodoListMiddleware(),
        mw.HumanInTheLoopMiddleware({"look_up": True}),
        mw.ModelCallLimitMiddleware(thread_limit=2),
        mw.ToolCallLimitMiddleware(run_limit=5),
        mw.PIIMiddleware("email"),
        mw.LLMToolEmulator(tools=["look_up"], model=(one := agent())),
    ]
    todos = [{"content": "Look", "status": "pending"}]
    agent(calls_to(("write_todos", {"todos": todos})), calls_to(LOOK), "late")
    app = create_agent(one, [look_up], middleware=middleware, checkpointer=InMemorySaver())
    thread = {"configurable": {"thread_id": "1"}}
    assert app.invoke(ASKED, thread)["todos"] == todos
    *_, result, end = said(app, Command(resume={"decisions": [{"type": "approve"}]}), thread)
    assert (result, "limit" in end) == ("late", True)


@pytest.mark.parametrize("form", [Verdict, ProviderStrategy(Verdict), ToolStrategy(Verdict)])
def test_each_strategy_gives_structured_output(agent, provider, form):
    by_tool = isinstance(form, ToolStrategy)
    one = agent(calls_to(("Verdict", {"reason": "so"})) if by_tool else json.dumps({"reason": "so"}))
    assert create_agent(one, response_format=form).invoke(ASKED)["structured_response"].reason == "so"
    assert ("tools" in provider.requests[0], "response_format" in provider.requests[0]) == (
        by_tool,
        not by_tool,
    )


def test_model_settings_take_the_place_of_the_agents_own(agent, provider):
    @mw.wrap_model_call
    def settings(request, handler):
        own = {"temperature": 0.5, "max_completion_tokens": 9, "strict": True, "parallel_tool_calls": False}
        return handler(request.override(model_settings=own))

    said(create_agent(agent("done", temperature=1, max_tokens=5), [look_up], middleware=[settings]))
    sent = provider.requests[0]
    assert [sent.get(key) for key in ("temperature", "max_completion_tokens", "max_tokens")] == [0.5, 9, None]
    assert (sent["tools"][0]["function"]["strict"], sent["parallel_tool_calls"]) == (True, False)


def test_a_prompt_is_cached_at_anthropic_by_the_agents_own_setting(agent, provider):
    usage, text = {"input_tokens": 1, "output_tokens": 1}, [{"type": "text", "text": "done"}]
    reply = {"id": "1", "model": "m", "content": text, "stop_reason": "end_turn", "usage": usage}
    points = [{"location": "message", "index": -1}]
    one = agent((200, {}, reply), model="anthropic/claude-sonnet-4-5", cache_control_injection_points=points)
    assert said(create_agent(one)) == ["hi", "done"]
    assert provider.requests[0]["messages"][0]["content"][0]["cache_control"] == {"type": "ephemeral"}
