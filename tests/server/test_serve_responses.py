"""/v1/responses, through the real SDK and LangChain, against a provider on loopback."""

import threading
from types import SimpleNamespace

import openai
import pytest
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from mapl_flow import Store
from mapl_flow.core.errors import MaplFlowError
from mapl_graphs import sequential, single
from provider import Provider, Raw, calls_to
from serving import http, serving

WEATHER = {"type": "function", "name": "weather", "parameters": {"type": "object"}, "strict": True}
SIGNED = [{"type": "thinking", "thinking": "Look it up.", "signature": "c2lnbmVk"}]


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with Provider() as upstream, Store(tmp_path_factory.mktemp("served") / "store.db") as store:
        threading.Thread(target=upstream.serve_forever, args=(0.01,), daemon=True).start()
        solo = single([upstream.agent("a", system="Be brief.", max_retries=0)], name="solo")
        pair = sequential([upstream.agent("drafter"), upstream.agent("editor")], name="pair")
        with serving(store, solo, pair) as url, openai.OpenAI(base_url=f"{url}/v1", api_key="-") as client:
            api = client.with_options(max_retries=0).responses
            yield SimpleNamespace(url=f"{url}/v1", api=api, store=store, upstream=upstream)
        upstream.shutdown()


@pytest.fixture
def server(running):
    running.upstream.requests.clear()
    usual = running.upstream.answer
    yield running
    running.upstream.answer = usual


def said(server):
    return [(one["role"], one["content"]) for one in server.upstream.requests[-1]["messages"]]


def uses_the_tool(request):
    last = request["messages"][-1]
    return f"It is {last['content']}." if last["role"] == "tool" else calls_to(("weather", {"city": "Oslo"}))


def test_a_reply_has_openais_form_and_is_a_run(server):
    raw = server.api.with_raw_response.create(
        model="solo/a", input="Hi", instructions="Be kind.", max_output_tokens=9, store=False, include=[]
    )
    reply = Response.model_validate_json(raw.content)
    assert (reply.output_text, reply.status, reply.usage.total_tokens) == ("echo: Hi", "completed", 10)
    assert said(server) == [("system", "Be kind."), ("user", "Hi")]
    run = server.store.run(reply.id)
    assert (run.input, run.output, run.calls[0].settings["max_tokens"]) == ("Hi", "echo: Hi", 9)


@pytest.mark.parametrize(("model", "pieces"), [("solo/a", 3), ("solo", 3), ("pair", 1)])
def test_a_stream_has_the_events_that_the_sdk_adds_up(server, model, pieces):
    server.upstream.answer = lambda _: "One two three"
    with server.api.stream(model=model, input="Hi") as stream:
        events, final = list(stream), stream.get_final_response()
    assert [event.type.removeprefix("response.") for event in events] == [
        *("created", "in_progress", "output_item.added", "content_part.added"),
        *["output_text.delta"] * pieces,
        *("output_text.done", "content_part.done", "output_item.done", "completed"),
    ]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[-5].snapshot == final.output_text == server.store.run(final.id).output == "One two three"


def test_reasoning_and_tool_calls_are_streamed_as_items_of_their_own(server):
    server.upstream.answer = lambda _: {**calls_to(("weather", {})), "content": "<think>Hm</think>Wait"}
    events = list(server.api.create(model="solo/a", input="Hi", tools=[WEATHER], stream=True))
    TypeAdapter(list[ResponseStreamEvent]).validate_python([event.to_dict() for event in events])
    done = [event for event in events if event.type == "response.output_item.done"]
    assert [event.output_index for event in done] == [0, 1, 2, 3]
    thought, text, _, made = output = events[-1].response.output
    assert [event.item for event in done] == output
    assert (thought.summary[0].text, text.content[0].text, made.name) == ("Hm", "Wait", "weather")


@pytest.mark.parametrize("way", ["items", "references", "previous"])
def test_a_tool_loop_sends_the_provider_its_call_and_signed_reasoning_back(server, way):
    call = calls_to(("weather", {"city": "Oslo"}))
    server.upstream.answer = lambda _: {**call, "thinking_blocks": SIGNED}
    question = [{"role": "user", "content": [{"type": "input_text", "text": "Oslo?"}]}]
    first = server.api.create(model="solo/a", input=question, tools=[WEATHER])
    assert server.upstream.requests[0]["tools"][0]["function"]["strict"] is True
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "cold"}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    more = {
        "items": {"input": [*question, *first.output, result]},
        "references": {"input": [*question, *references, result]},
        "previous": {"input": [result], "previous_response_id": first.id},
    }
    server.upstream.answer = uses_the_tool
    second = server.api.create(model="solo/a", tools=[WEATHER], **more[way])
    system, user, assistant, _ = server.store.run(second.id).calls[0].messages
    assert (second.output_text, system["content"], user["content"]) == ("It is cold.", "Be brief.", "Oslo?")
    assert (assistant["tool_calls"], assistant["thinking_blocks"]) == (call["tool_calls"], SIGNED)


def test_a_chat_client_gets_signed_reasoning_and_can_send_it_back(server):
    server.upstream.answer = lambda _: {**calls_to(("weather", {})), "thinking_blocks": SIGNED}
    with openai.OpenAI(base_url=server.url, api_key="-") as client:
        turns = [{"role": "user", "content": "Oslo?"}]
        turns.append(client.chat.completions.create(model="solo/a", messages=turns).choices[0].message)
        turns.append({"role": "tool", "tool_call_id": turns[1].tool_calls[0].id, "content": "cold"})
        last = client.chat.completions.create(model="solo/a", messages=turns)
    assert server.store.run(last.id).calls[0].messages[2]["thinking_blocks"] == SIGNED


def test_a_team_goes_on_from_its_previous_replies(server):
    server.upstream.answer = lambda request: f"Turn {len(request['messages'])}"
    previous = None
    for text in "ABC":
        previous = server.api.create(model="solo", input=text, previous_response_id=previous).id
    assert [text for _, text in said(server)] == ["Be brief.", "A", "Turn 2", "B", "Turn 4", "C"]


def going_on(reply, model):
    """Both ways to name it."""
    items = [{"type": "item_reference", "id": reply.output[0].id}, {"role": "user", "content": "And?"}]
    return {"model": model, "input": "And?", "previous_response_id": reply.id}, {
        "model": model,
        "input": items,
    }


def refusals(server, reply, model):
    asked = len(server.upstream.requests)
    statuses = [
        http.post(f"{server.url}/responses", json=body).status_code for body in going_on(reply, model)
    ]
    assert len(server.upstream.requests) == asked
    return statuses


@pytest.mark.parametrize("model", ["pair", "pair/drafter"])
def test_another_teams_reply_or_a_deleted_one_is_not_found(server, cli, model):
    reply = server.api.create(model=model, input="Secret")
    assert refusals(server, reply, "solo") == [404, 404]
    assert cli("runs", "delete", reply.id, "--yes", "--store", server.store.database.file).code == 0
    assert refusals(server, reply, model) == [404, 404]


def test_a_teams_reply_in_a_joined_run_is_refused_and_never_taken_for_another(server, monkeypatch):
    first = server.api.create(model="pair", input="A")
    server.store.run(first.id)
    parts, join = [], server.store.writer.join
    monkeypatch.setattr(server.store.writer, "join", lambda part: parts.append(part) or join(part))
    second = server.api.create(model="pair", input="B", extra_headers={"X-Mapl-Flow-Run": first.id})
    assert [refusals(server, reply, "pair") for reply in (first, second)] == [[400, 400]] * 2

    def down(_):
        raise MaplFlowError("The store is down.")

    monkeypatch.setattr(server.store, "run", down)
    monkeypatch.setattr(server.store.writer, "waiting_runs", lambda _: parts)
    assert refusals(server, first, "pair") == [404, 404]
    server.api.create(**going_on(second, "pair/drafter")[0])
    assert [text for _, text in said(server)] == ["B", second.output_text, "And?"]


def test_a_reply_in_a_joined_run_keeps_its_own_system_message(server):
    joined = {"extra_headers": {"X-Mapl-Flow-Run": "two systems"}}
    server.api.create(model="pair/drafter", input="A", instructions="Draft.", **joined)
    last = server.api.create(model="pair/editor", input="B", instructions="Edit.", **joined)
    server.api.create(**going_on(last, "pair/editor")[0])
    assert [text for _, text in said(server)] == ["Edit.", "B", "echo: B", "And?"]


def test_a_reply_in_a_joined_run_is_gone_on_from_exactly_and_takes_feedback(server):
    first = server.api.create(model="pair/drafter", input="A")
    joined = {"extra_headers": {"X-Mapl-Flow-Run": first.id}}
    server.api.create(model="pair/editor", input="B", **joined)
    last = server.api.create(model="pair/drafter", input="C", previous_response_id=first.id, **joined)
    assert [text for _, text in said(server)] == ["A", "echo: A", "C"]
    http.post(f"{server.url}/rewards", json={"run": last.id, "value": 1}).raise_for_status()
    run = server.store.run(first.id)
    assert (len(run.calls), run.reward) == (3, 1)


@pytest.mark.parametrize("more", [{}, {"use_previous_response_id": True, "streaming": True}])
def test_langchains_agent_runs_its_tool_as_one_joined_run(server, more):
    def weather(city: str) -> str:
        """Today's."""
        return f"cold in {city}"

    server.upstream.answer = uses_the_tool
    joined = {"default_headers": {"X-Mapl-Flow-Run": f"trip {more}"}}
    model = ChatOpenAI(
        model="solo/a", base_url=server.url, api_key="-", use_responses_api=True, **joined, **more
    )
    last = create_agent(model, [weather]).invoke({"messages": "Oslo?"})["messages"][-1]
    run = server.store.run(last.id)
    assert (last.text, run.output, len(run.calls)) == ("It is cold in Oslo.", "It is cold in Oslo.", 2)


def test_structured_output_is_parsed_and_a_cut_answer_is_incomplete(server):
    class City(BaseModel):
        name: str

    server.upstream.answer = lambda _: '{"name": "Oslo"}'
    assert server.api.parse(model="solo/a", input="Hi", text_format=City).output_parsed == City(name="Oslo")
    asked = server.upstream.requests[0]["response_format"]["json_schema"]
    assert (asked["name"], asked["schema"]["required"]) == ("City", ["name"])
    server.upstream.answer = lambda _: {"content": "Os", "finish_reason": "length"}
    cut = server.api.create(model="solo/a", input="Hi")
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_a_stream_that_breaks_raises_in_the_sdk(server):
    chunk = '{"choices": [{"index": 0, "delta": {"content": "One "}}]}'
    server.upstream.answer = lambda _: Raw([f"data: {chunk}\n\n"], "text/event-stream")
    events = []
    with pytest.raises(openai.APIError, match=r"solo|test-model"):
        events.extend(server.api.create(model="solo/a", input="Hi", stream=True))
    assert server.store.run(events[0].response.id).status == "failed"


@pytest.mark.parametrize(
    ("asked", "status", "param"),
    [
        ({"tools": [{"type": "web_search"}]}, 400, "tools[0]"),
        ({"background": True}, 400, "background"),
        ({"input": []}, 400, "input"),
        ({"input": [{"type": "function_call_output", "output": "x"}]}, 400, "input[0]"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "f"}]}]},
            400,
            "input[0].content[0]",
        ),
        ({"previous_response_id": "resp_1"}, 404, "previous_response_id"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, 404, "input"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(server, asked, status, param):
    with pytest.raises(openai.APIStatusError) as refused:
        server.api.create(**{"model": "solo/a", "input": "Hi", **asked})
    assert (refused.value.status_code, refused.value.param, server.upstream.requests) == (status, param, [])
