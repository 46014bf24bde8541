"""A version's model, in a request that has a provider's own tools, stored turns or limits on tool calls."""

import anthropic
import openai
import pytest
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import convert_to_messages
from langchain_openai import ChatOpenAI
from langgraph.graph import StateGraph

from mapl_flow import Team, cap, evaluate, new_version, promote, record, replay, rollback
from mapl_flow.core.costs import list_price, quiet_litellm
from mapl_flow.core.errors import AccessError
from mapl_flow.core.records import Call
from mapl_flow.runtime.detours import Detour
from provider import error
from wires import in_its_form

USER = [{"role": "user", "content": "hours"}]
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
SONNET = {"model": "claude-sonnet-4-5", "max_tokens": 99}
HAIKU, MINI = "anthropic/claude-haiku-4-5", "openai/gpt-4o-mini"


@pytest.fixture(autouse=True)
def environment(provider, monkeypatch):
    provider.answer = lambda request: in_its_form(request, request["model"])
    for name in ("OPENAI", "ANTHROPIC"):
        monkeypatch.setenv(f"{name}_API_KEY", "k")
        monkeypatch.setenv(f"{name}_BASE_URL", provider.url)


def released(ask, model):
    graph = StateGraph(str).add_node("writer", ask).add_edge("__start__", "writer").compile()
    team = Team(graph, name="desk")
    promote(team, new_version(team, {"writer": {"model": model}}), force=True)
    return team


def responding(way, **options):
    """Its input is the id of the turn before, and its answer that of this one."""

    def ask(before):
        more = {"previous_response_id": before} if before != "first" else {}
        if way == "sdk":
            return openai.OpenAI().responses.create(model="gpt-5", input="hours", **more, **options).id
        llm = ChatOpenAI(model="gpt-5", use_responses_api=True, **options)
        return llm.invoke(USER, **more).response_metadata.get("id", "")

    return ask


@pytest.mark.parametrize("way", ["sdk", "chat model"])
def test_a_conversation_that_the_provider_stores_goes_on_through_a_release_and_a_rollback(provider, way):
    team = released(responding(way), MINI)
    second = team.invoke(team.invoke("first"))
    rollback(team)
    team.invoke(second)

    sent = [(one["model"], one.get("previous_response_id")) for one in provider.requests]
    assert sent == [("gpt-4o-mini", None), ("gpt-4o-mini", "resp_11"), ("gpt-5", "resp_11")]


@pytest.mark.parametrize("way", ["sdk", "chat model"])
def test_a_model_that_cannot_reason_is_not_asked_to(provider, way):
    options = {"reasoning": {"effort": "low"}, "include": ["reasoning.encrypted_content"]}
    released(responding(way, **options), MINI).invoke("first")
    assert not options.keys() & provider.requests[0].keys()


def test_nor_is_one_that_reasons_given_a_temperature(provider):
    released(responding("sdk", temperature=0), "openai/o3").invoke("first")
    assert provider.requests == [{"model": "o3", "input": "hours"}]


SEARCHES = {
    "sdk": lambda _: (
        anthropic.Anthropic().messages.create(**SONNET, messages=USER, tools=[SEARCH]).content[0].text
    ),
    "chat model": lambda _: ChatAnthropic(**SONNET).bind_tools([SEARCH]).invoke(USER).text,
    "stream": lambda _: "".join(one.text for one in ChatAnthropic(**SONNET).stream(USER, tools=[SEARCH])),
    "litellm": lambda _: (
        quiet_litellm().completion(**SONNET, messages=USER, tools=[SEARCH]).choices[0].message.content
    ),
}


@pytest.mark.parametrize("way", SEARCHES)
def test_a_model_of_the_same_provider_gets_that_providers_own_tools(provider, store, way):
    team = released(SEARCHES[way], HAIKU)
    with record(store), cap(cost=1) as spent:
        assert team.invoke("hours") == "claude-haiku-4-5"

    (run,) = store.runs()
    (call,) = run.calls
    assert (call.model, spent.cost) == (HAIKU, list_price(HAIKU, call.input_tokens, 3))
    assert (replay(team, run).drift, [one["tools"] for one in provider.requests]) == ((), [[SEARCH]])
    result = evaluate(
        team, ["a"], against="base", reward=lambda _, run: "haiku" in run.output, progress=False
    )
    assert (result.mean, result.against.mean) == (1, 0)


def test_an_expert_is_offered_no_function_in_place_of_such_a_tool(provider):
    call = Call("writer", "", "1", tools=(SEARCH,))
    Detour(call, model=provider.agent("expert")).ask(convert_to_messages(USER), {})
    assert "tools" not in provider.requests[0]


def test_it_gives_as_many_choices_as_the_app_asks_for(provider):
    released(lambda _: ChatOpenAI(model="gpt-4o", n=3, logprobs=True).invoke(USER).text, MINI).invoke("hours")
    assert [(one["model"], one["n"], one["logprobs"]) for one in provider.requests] == [
        ("gpt-4o-mini", 3, True)
    ]


@pytest.mark.parametrize(
    ("ask", "model", "lacking"),
    [
        (SEARCHES["sdk"], MINI, "web_search"),
        (SEARCHES["chat model"], MINI, "web_search"),
        (responding("sdk"), HAIKU, "previous_response_id"),
        (responding("chat model"), HAIKU, "previous_response_id"),
    ],
)
def test_another_providers_model_does_not_answer_without_them(provider, ask, model, lacking):
    with pytest.raises(AccessError, match=f'its request has "{lacking}'):
        released(ask, model).invoke("resp_1")
    assert not provider.requests


def test_a_client_with_another_address_is_not_asked_for_the_versions_model(provider):
    client = openai.OpenAI(base_url=provider.url.replace("/v1", "/gateway"))
    released(lambda _: client.responses.create(model="app", input="hours").id, MINI).invoke("hours")
    assert provider.paths == ["/v1/chat/completions"]


@pytest.mark.parametrize("model", [HAIKU, MINI])
@pytest.mark.parametrize("way", ["sdk", "chat model"])
def test_the_apps_fallback_still_answers(provider, way, model):
    provider.answer = lambda request: error(400) if "haiku" in request["model"] else request["model"]

    def ask(text):
        try:
            return SEARCHES[way](text)
        except Exception:
            return ChatOpenAI(model="spare").invoke(USER).text

    assert released(ask, model).invoke("hours") == "spare"


LOOK, PAY = ({"name": name, "input_schema": {"type": "object", "properties": {}}} for name in ("look", "pay"))


@pytest.mark.parametrize("way", ["sdk", "chat model"])
def test_another_model_also_calls_one_tool_at_a_time(provider, way):
    def ask(_):
        if way == "chat model":
            return ChatAnthropic(**SONNET).bind_tools([PAY], parallel_tool_calls=False).invoke(USER).text
        choice = {"type": "auto", "disable_parallel_tool_use": True}
        return (
            anthropic.Anthropic().messages.create(**SONNET, messages=USER, tools=[PAY], tool_choice=choice).id
        )

    released(ask, MINI).invoke("hours")
    assert provider.requests[0]["parallel_tool_calls"] is False


@pytest.mark.parametrize("way", ["responses", "chat model"])
def test_it_is_offered_only_the_tools_that_the_app_allows(provider, way):
    def ask(_):
        if way == "chat model":
            allowed = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "look"}}]}
            choice = {"type": "allowed_tools", "allowed_tools": allowed}
            return ChatOpenAI(model="app").bind_tools([LOOK, PAY], tool_choice=choice).invoke(USER).text
        tools = [{"type": "function", "name": name, "parameters": {}} for name in ("look", "pay")]
        choice = {"type": "allowed_tools", "mode": "auto", "tools": tools[:1]}
        asked = {"input": "hours", "tools": tools, "tool_choice": choice, "store": False}
        return openai.OpenAI().responses.create(model="app", **asked).id

    released(ask, MINI).invoke("hours")
    (request,) = provider.requests
    assert ([one["function"]["name"] for one in request["tools"]], request.get("tool_choice")) == (
        ["look"],
        None,
    )
