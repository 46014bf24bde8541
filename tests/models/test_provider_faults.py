"""Every way that a provider can fail ends in a retry or in a failed call that says why."""

import asyncio
import json
import threading

import pytest

from judges import full_marks
from mapl_flow import InputError, Judge, Task, record
from mapl_flow.core.costs import quiet_litellm
from mapl_flow.core.errors import CallError
from mapl_flow.jobs.rollouts import Rollouts
from mapl_graphs import single
from provider import Raw, error

# The package ignores these too, but pytest resets its filters.
pytestmark = pytest.mark.filterwarnings("ignore:Pydantic serializer warnings", "ignore:Item .* on TypedDict")

FORM = "not in the form of a chat completion"
DONE = "data: [DONE]\n\n"


def body(**changes):
    return Raw([json.dumps({"id": "1", "object": "chat.completion", "created": 0, "model": "m", **changes})])


def tool(**function):
    return [{"index": 0, "id": "1", "type": "function", "function": function}]


def event(finish_reason=None, **delta):
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    return f"data: {body(object='chat.completion.chunk', choices=[choice]).parts[0]}\n\n"


def events(*parts):
    return Raw(parts, "text/event-stream")


HALF = event(role="assistant", content="Half of ")
FAULTS = {
    "429": (error(429, "slow down", **{"Retry-After": "nan"}), r"slow down.*status 429"),
    "500": (error(500, "oops"), r"oops.*status 500"),
    "a proxy's page": (Raw(["<html>Bad gateway</html>"], "text/html", 502), "status 502"),
    "a page with 200": (Raw(["<html>" + "<p>Sign in</p>" * 999], "text/html"), "invalid response.*Sign in"),
    "invalid JSON": (Raw(['{"choices": [{']), "not valid JSON"),
    "no body": (Raw([]), "not valid JSON"),
    "half a body": (Raw(['{"choices": [{'], length=500), "connection was lost"),
    "a list": (Raw(["[1]"]), "invalid response"),
    "an error with 200": (body(error={"message": "overloaded", "code": 503}), "overloaded"),
    "no choices": (body(choices=[]), "no choices"),
    "choices as text": (body(choices="x"), "not a list"),
    "no message": (body(choices=[{"index": 0, "finish_reason": "stop"}]), FORM),
    "null content": ({"content": None}, "neither text nor a tool call"),
    "a number as content": ({"content": 5}, FORM),
    "tool calls as text": ({"tool_calls": "x"}, FORM),
    "a tool with no name": ({"tool_calls": tool(arguments="{}")}, "tool that has no name"),
    "a failure half way": ({"content": "Half of", "finish_reason": "error"}, 'finish reason "error"'),
    "an aborted answer": ({"content": "Half of", "finish_reason": "abort"}, 'finish reason "abort"'),
}
BROKEN_STREAMS = {
    "cut within a chunk": (events(HALF, HALF[:40]), "ended before its answer"),
    "closed": (events(HALF), "ended before its answer"),
    "no finish reason": (events(HALF, DONE), "ended before its answer"),
    "an error event": (events(HALF, 'data: {"error": {"message": "boom"}}\n\n'), "boom"),
    "a page within": (events(HALF, "data: <html>\n\n", event("stop"), DONE), "not valid JSON"),
    "aborted": (events(HALF, event("abort"), DONE), "abort"),
    "gave up": (events(HALF, event("insufficient_system_resource"), DONE), "insufficient_system_resource"),
}


@pytest.fixture(autouse=True)
def _no_back_off(monkeypatch):
    monkeypatch.setattr("mapl_flow.models.api.client._back_off", lambda _: 0)


def invoked(agent):
    return agent.invoke("Hi").content


def awaited(agent):
    return asyncio.run(agent.ainvoke("Hi")).content


def streamed(agent):
    return "".join(chunk.content for chunk in agent.stream("Hi"))


def astreamed(agent):
    async def read():
        return "".join([chunk.content async for chunk in agent.astream("Hi")])

    return asyncio.run(read())


def assert_failed(store, recording):
    run = store.run(recording.run_ids[0])
    assert (run.status, run.output, [call.status for call in run.calls]) == ("failed", "", ["failed"])


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_retried_and_then_named(provider, name):
    fault, cause = FAULTS[name]
    agent = provider.agent("a", max_retries=1)
    provider.answer = lambda _: "Whole." if len(provider.requests) == 2 else fault
    assert invoked(agent) == "Whole."
    with pytest.raises(CallError, match=f"after 2 attempts: .*{cause}") as raised:
        awaited(agent)
    assert len(provider.requests) == 4
    assert len(str(raised.value)) < 600 and "Traceback" not in str(raised.value)


@pytest.mark.parametrize("faulty", ["agent", "judge"])
def test_a_fault_costs_a_job_one_run_or_one_reward(provider, store, faulty):
    def answer(request):
        asked = request["messages"][-1]["content"]
        name = next((name for name in FAULTS if f"({name})" in asked), None)
        return FAULTS[name][0] if name and request["model"] == faulty else full_marks(request)

    provider.answer = answer
    judge = Judge("openai/judge", "Is it right?", api_base=provider.url, max_retries=0)
    team = single([provider.agent("a", model="openai/agent", max_retries=0)], reward=judge)
    list(Rollouts(team, [Task(f"({name})") for name in [*FAULTS, "sound"]], store, "live"))
    runs = {run.input[1:-1]: run for run in store.runs()}
    assert runs.pop("sound").reward == 1 and runs.keys() == FAULTS.keys()
    for run in runs.values():
        assert (run.status, run.reward) == ("failed" if faulty == "agent" else "ok", None)
        assert f'The model "openai/{faulty}" failed: ' in (run.error or run.feedback[0].error)


@pytest.mark.parametrize("ask", [streamed, astreamed])
def test_half_a_stream_fails_and_is_not_repeated_to_its_reader(provider, store, ask):
    for fault, cause in BROKEN_STREAMS.values():
        provider.answer = lambda _, fault=fault: fault
        with record(store) as recording, pytest.raises(CallError, match=cause):
            ask(provider.agent("a"))
        assert_failed(store, recording)
        assert store.run(recording.run_ids[0]).calls[0].output == "Half of"
    assert len(provider.requests) == len(BROKEN_STREAMS)


@pytest.mark.parametrize("first", [HALF[:40], event(tool_calls=tool(name="add", arguments='{"a'))])
def test_a_stream_that_breaks_before_its_reader_has_anything_is_retried(provider, first):
    provider.answer = lambda _: "Whole." if len(provider.requests) > 1 else events(first)
    assert streamed(provider.agent("a")) == "Whole."


@pytest.mark.parametrize(
    ("ask", "start", "drip"),
    [
        (invoked, None, ""),
        (awaited, '{"choices', ""),
        (invoked, "{", " "),
        (astreamed, None, ""),
        (streamed, HALF, ""),
        (astreamed, HALF, ": ping\n\n"),
        (streamed, HALF, event(content=" ")),
    ],
    ids=["headers", "body", "dripping body", "stream's headers", "stream", "pings", "blanks"],
)
def test_a_hang_ends_at_the_time_out(provider, store, ask, start, drip):
    over = threading.Event()

    def parts():
        yield start
        while not over.wait(0.02):
            yield drip

    kind = "text/event-stream" if start == HALF else "application/json"
    provider.answer = lambda _: Raw(parts(), kind) if start else over.wait() and "Late."
    try:
        with record(store) as recording, pytest.raises(CallError, match=r"no answer within 0\.3 s"):
            ask(provider.agent("a", timeout=0.3, max_retries=0))
    finally:
        over.set()
    assert_failed(store, recording)


def test_an_answer_may_be_empty_where_the_provider_says_why(provider):
    agent = provider.agent("a", max_retries=0)
    for answer in ("", {"content": None, "finish_reason": "length"}):
        provider.answer = lambda _, answer=answer: answer
        assert invoked(agent) == ""
    provider.answer = lambda _: {"content": None}
    assert agent.invoke([{"role": "tool", "content": "4", "tool_call_id": "1"}]).content == ""


@pytest.mark.parametrize("usage", [None, {"prompt_tokens": -5, "completion_tokens": 10**30}])
def test_counts_that_are_missing_or_absurd_are_unknown_and_not_free(provider, store, usage):
    choice = {"index": 0, "message": {"role": "assistant", "content": "Whole."}, "finish_reason": "stop"}
    provider.answer = lambda _: body(choices=[choice], usage=usage)
    with record(store) as recording:
        invoked(provider.agent("a", model="openai/gpt-4o-mini"))
    (call,) = store.run(recording.run_ids[0]).calls
    assert (call.output, call.input_tokens, call.output_tokens, call.cost) == ("Whole.", None, None, None)


def test_a_tool_is_converted_once_and_again_when_it_is_swapped(provider, monkeypatch):
    schemas = [{"type": "function", "function": {"name": name}} for name in ("one", "two")]
    agent, converted = provider.agent("a", tools=schemas[:1]), []
    monkeypatch.setattr(
        "mapl_flow.models.agent.convert_to_openai_tool", lambda one: converted.append(one) or one
    )
    for one in (agent, agent, agent.model_copy(update={"tools": schemas[1:]})):
        invoked(one)
    assert converted == schemas
    assert [request["tools"] for request in provider.requests] == [schemas[:1], schemas[:1], schemas[1:]]


@pytest.mark.parametrize("ask", [invoked, streamed])
def test_a_login_in_the_api_base_is_sent_as_basic_authentication(provider, ask):
    url = provider.url.replace("://", "://ann:p%40ss@")
    assert ask(provider.agent("a", api_base=url, extra_headers={"X-Desk": "1"})) == "echo: Hi"
    (headers,) = provider.headers
    assert (headers.get_all("Authorization"), headers["X-Desk"]) == (["Basic YW5uOnBAc3M="], "1")


@pytest.mark.parametrize("host", ["127.0.0.1:port", "127.0.0.1:99999", "[::1", "ann:hun/ter2@127.0.0.1"])
def test_an_api_base_that_is_no_url_is_refused_before_any_call(provider, host):
    with pytest.raises(InputError, match="Check its port") as raised:
        provider.agent("a", api_base=f"http://{host}/v1")
    assert "hun" not in str(raised.value)


@pytest.mark.parametrize("model", ["hosted_vllm/m", "azure/m"])
def test_litellms_other_clients_follow_the_same_rules(provider, model):
    agent = provider.agent("a", model=model, api_key="key", max_retries=1)
    provider.answer = lambda _: Raw(['{"choices": [{' + " " * 999 + "!"])
    with pytest.raises(CallError, match="after 2 attempts: its reply is not valid JSON") as raised:
        invoked(agent)
    assert len(str(raised.value)) < 600
    provider.answer = lambda _: events(HALF, DONE)
    with pytest.raises(CallError, match="failed: its stream ended before its answer did"):
        streamed(agent)
    provider.answer = lambda _: "Whole."
    assert streamed(agent) == "Whole."


@pytest.mark.parametrize("model", ["hosted_vllm/m", "openrouter/m"])
@pytest.mark.parametrize("name", ["a page within", "aborted", "gave up", "an error event"])
def test_half_a_stream_is_no_answer_in_litellms_other_clients(provider, model, name):
    agent = provider.agent("a", model=model, api_key="key", max_retries=0)
    fault, cause = BROKEN_STREAMS[name]
    provider.answer = lambda _: fault
    with pytest.raises(CallError, match=cause):
        streamed(agent)
    provider.answer = lambda _: events(": ping\n\n", HALF, event(content="it."), event("stop"), DONE)
    assert streamed(agent) == "Half of it."


def test_half_an_emoji_in_a_prompt_is_sent_as_a_replacement_character(provider):
    assert provider.agent("a", max_retries=0).invoke("é\ud83d").content == "echo: é\ufffd"


def test_a_stream_is_summed_once(provider, monkeypatch):
    litellm, sums = quiet_litellm(), []
    build = litellm.stream_chunk_builder
    monkeypatch.setattr(litellm, "stream_chunk_builder", lambda *a, **k: sums.append(1) or build(*a, **k))
    assert "".join(chunk.text for chunk in provider.agent("a").stream("Hi")) == "echo: Hi"
    assert sums == [1]


def test_a_sum_that_a_logger_changes_while_it_is_copied_is_made_again(provider, monkeypatch):
    litellm = quiet_litellm()

    def changing(*_):
        raise RuntimeError("dictionary changed size during iteration")

    monkeypatch.setattr(litellm.ModelResponse, "__deepcopy__", changing)
    assert "".join(chunk.text for chunk in provider.agent("a").stream("Hi")) == "echo: Hi"
