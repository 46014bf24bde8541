"""An agent alone is asked as the app asked it."""

import json
from dataclasses import replace

import anthropic
import openai
import pytest
from langchain.agents import create_agent
from langchain.agents.structured_output import ProviderStrategy
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from pydantic import BaseModel

from mapl_flow import InputError, Team, evaluate, new_version, record, replay
from mapl_flow.core.costs import quiet_litellm
from wires import in_its_form

ASKED = [{"role": "user", "content": "Refund"}]


class Route(BaseModel):
    desk: str


SCHEMA = Route.model_json_schema()
FORM = {"type": "json_schema", "json_schema": {"name": "Route", "schema": SCHEMA}}


def reach(provider):
    http = openai.DefaultHttpxClient(verify=False)
    return {"base_url": provider.url, "api_key": "k", "max_retries": 0, "http_client": http}


def chat(provider, **more):
    return ChatOpenAI(model="gpt-4o-mini", **reach(provider), **more)


def by_agent(model):
    return create_agent(model, name="triage", response_format=ProviderStrategy(Route)).invoke(
        {"messages": ASKED}
    )


WAYS = {
    "with_structured_output": lambda p: chat(p).with_structured_output(Route).invoke(ASKED),
    "streamed": lambda p: list(chat(p).stream(ASKED, response_format=FORM)),
    "model_kwargs": lambda p: chat(p, model_kwargs={"response_format": FORM}).invoke(ASKED),
    "text format": lambda p: chat(p, use_responses_api=True).invoke(
        ASKED, text={"format": {"type": "json_schema", **FORM["json_schema"]}}
    ),
    "create_agent": lambda p: by_agent(chat(p)),
    "ChatAnthropic": lambda p: (
        ChatAnthropic(model="claude-sonnet-4-5", base_url=p.url, api_key="k")
        .with_structured_output(Route, method="json_schema")
        .invoke(ASKED)
    ),
    "Agent": lambda p: p.agent("triage").invoke(ASKED, response_format=Route),
    "Agent's own": lambda p: p.agent("triage", response_format=FORM).invoke(ASKED),
    "create_agent on an Agent": lambda p: by_agent(p.agent("triage")),
    "openai": lambda p: openai.OpenAI(**reach(p)).chat.completions.parse(
        model="m", messages=ASKED, response_format=Route
    ),
    "responses": lambda p: openai.OpenAI(**reach(p)).responses.parse(
        model="m", input=ASKED, text_format=Route
    ),
    "anthropic": lambda p: anthropic.Anthropic(**reach(p)).messages.parse(
        model="claude-x", messages=ASKED, max_tokens=9, output_format=Route
    ),
    "litellm": lambda p: quiet_litellm().completion("openai/m", ASKED, api_key="k", response_format=Route),
}


@pytest.fixture(autouse=True)
def _shaped_only_if_asked(provider, monkeypatch):
    def answer(request):
        is_shaped = request.keys() & {"response_format", "text", "output_config"}
        return in_its_form(request, '{"desk": "billing"}' if is_shaped else "Try billing.")

    provider.answer = answer
    monkeypatch.setenv("OPENAI_BASE_URL", provider.url)


def logged(store, ask, agents=(), **options):
    graph = StateGraph(MessagesState).add_node("triage", lambda _: ask() and {}).add_edge(START, "triage")
    team = Team(graph.compile(), name="desk", agents=agents, store=store)
    with record(store, **options) as recording:
        team.invoke({"messages": ASKED})
    store.add_reward(recording.run_ids[0], True)
    return team, store.run(recording.run_ids[0])


@pytest.mark.parametrize("way", WAYS)
def test_it_is_given_the_logged_form_of_answer(provider, store, way):
    team, run = logged(store, lambda: WAYS[way](provider))
    version = new_version(team, {"triage": {"model": "openai/other"}})

    assert evaluate(team, agent="triage", version=version, progress=False).mean == 1

    form = run.calls[0].settings["response_format"]
    assert provider.requests[-1]["response_format"] == form == json.loads(json.dumps(form))
    assert list(form["json_schema"]["schema"]["properties"]) == ["desk"]


def test_it_stops_where_the_logged_call_did(provider, store):
    agent = provider.agent("triage")
    team, _ = logged(store, lambda: agent.invoke(ASKED, stop=["Seen:"]), [agent])
    evaluate(team, agent="triage", progress=False)
    assert [request["stop"] for request in provider.requests] == [["Seen:"]] * 2


def test_a_schemas_texts_are_redacted_and_it_stays_a_schema(provider, store):
    def form(said):
        properties = {"description": {"type": "string", "enum": [said], "description": said}}
        schema = {"type": "object", "properties": properties, "required": ["description"]}
        return {"type": "json_schema", "json_schema": {"name": "Route", "schema": schema}}

    def ask():
        return chat(provider).invoke(ASKED, response_format=form("ann@example.com"))

    _, run = logged(store, ask, redact=lambda _: "[text]")
    assert run.calls[0].settings["response_format"] == form("[text]")


def test_a_log_that_lacks_the_form_is_replayed_and_is_not_asked_alone(provider, store):
    agent = provider.agent("triage")
    team, run = logged(store, lambda: agent.invoke(ASKED, response_format=FORM), [agent])
    start = {key: value for key, value in run.start.items() if key != "end"}
    old = replace(run, team="old", id="0" * 32, app_run_ids=(), feedback=(), _start=start)
    old = replace(old, calls=(replace(run.calls[0], id="1" * 32, settings={}),))
    store.writer.submit(old, None).result()
    store.add_reward(old.id, True)
    team = Team(team.plain, name="old", agents=[agent])

    assert (replay(team, old.id, store=store).drift, len(provider.requests)) == ((), 1)
    with pytest.raises(InputError, match="1 answer in JSON"):
        evaluate(team, agent="triage", progress=False)
