import asyncio
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from pydantic import BaseModel

from mapl_flow import Agent, InputError, Task, record
from mapl_flow.core.errors import CallError
from mapl_flow.jobs.rollouts import Rollouts
from mapl_graphs import parallel, single
from provider import error


def in_turn(*answers):
    remaining = iter(answers)
    return lambda _: next(remaining)


def test_settings_reach_the_server_and_the_call_is_recorded(store, provider):
    agent = provider.agent(
        "a",
        system="Be brief.",
        temperature=0.2,
        max_tokens=9,
        presence_penalty=0.5,
        chat_template_kwargs={"x": 1},
    )
    with record(store) as recording:
        assert agent.invoke("Hi").content == "echo: Hi"
    (request,) = provider.requests
    assert request == {
        "model": "test-model",
        "messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}],
        "temperature": 0.2,
        "max_tokens": 9,
        "presence_penalty": 0.5,
        "chat_template_kwargs": {"x": 1},
    }
    (call,) = store.run(recording.run_ids[0]).calls
    assert list(call.messages) == request["messages"]
    assert (call.model, call.input_tokens, call.output_tokens, call.cost) == ("openai/test-model", 7, 3, None)


def test_a_model_with_a_known_price_has_a_cost(store, provider):
    with record(store) as recording:
        provider.agent("a", model="openai/gpt-4o-mini").invoke("Hi")
    assert store.run(recording.run_ids[0]).calls[0].cost > 0


def test_one_limit_on_concurrency_covers_threads_coroutines_and_teammates(provider):
    provider.answer = lambda _: time.sleep(0.15) or "ok"
    team = parallel([provider.agent(name, max_concurrency=3) for name in "ab"])
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda i: team.invoke("x") if i % 2 else asyncio.run(team.ainvoke("x")), range(6)))
    assert (len(provider.requests), provider.most_in_flight) == (12, 3)


def test_a_rate_limit_is_retried_after_the_time_that_the_server_asks_for(provider):
    provider.answer = in_turn(error(429, **{"Retry-After": "1.5"}), error(503), "ok")
    assert provider.agent("a").invoke("Hi").content == "ok"
    first, second, third = provider.times
    assert second - first >= 1.5
    assert third - second >= 0.25


@pytest.mark.parametrize("setting", ["max_retries", "num_retries"])
def test_retries_do_not_multiply(provider, setting):
    provider.answer = lambda _: error(500, "broken", **{"Retry-After": "0"})
    with pytest.raises(CallError, match=r"failed after 3 attempts: .*broken"):
        provider.agent("a", **{setting: 2}).invoke("Hi")
    assert len(provider.requests) == 3


def test_a_bad_request_is_not_retried(provider):
    provider.answer = lambda _: error(400, "too long")
    with pytest.raises(CallError, match="too long"):
        provider.agent("a").invoke("Hi")
    assert len(provider.requests) == 1


def test_a_server_that_hangs_times_out(provider):
    provider.agent("a").invoke("The first call loads litellm.")
    provider.answer = lambda _: time.sleep(3) or "late"
    with pytest.raises(CallError, match=r"no answer within 0\.3 s after 2 attempts"):
        provider.agent("a", timeout=0.3, max_retries=1).invoke("Hi")


def test_one_failed_task_is_recorded_as_failed_and_the_others_go_on(store, provider):
    provider.answer = lambda request: error(400) if request["messages"][0]["content"] == "2" else "ok"
    team = single([provider.agent("a")], reward=lambda task, run: 1.0)
    runs = list(Rollouts(team, [Task(str(i)) for i in range(5)], store, "live"))
    assert [(run.status, run.reward) for run in runs] == [
        *[("ok", 1)] * 2,
        ("failed", None),
        *[("ok", 1)] * 2,
    ]
    assert store.run(runs[2].id).calls[0].status == "failed"


@pytest.mark.parametrize(("status", "message"), [(401, "refused the API key"), (404, "was not found")])
def test_a_wrong_key_or_model_stops_a_job_with_one_message(store, provider, status, message):
    provider.answer = lambda _: error(status)
    with pytest.raises(InputError, match=message):
        list(Rollouts(single([provider.agent("a")]), [Task(str(i)) for i in range(300)], store, "live"))
    assert len(provider.requests) < 100


def test_a_server_that_is_down_stops_a_job_early_and_is_named(store):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{unheard.getsockname()[1]}"
        team = single([Agent("a", "openai/x", api_base=f"http://{host}/v1", max_retries=0)])
        with pytest.raises(CallError, match=f"could not connect to {host}"):
            list(Rollouts(team, [Task(str(i)) for i in range(50)], store, "live", concurrency=4))
    assert [run.status for run in store.runs()] == ["failed"] * 4


def test_a_key_reaches_neither_the_store_nor_an_error(store, provider):
    key = "sk-not-a-real-key-0123456789"
    agent = provider.agent("a", api_key=key, extra_headers={"X-Token": key})
    provider.answer = in_turn("ok", error(401, f"{key} is wrong"))
    with record(store):
        agent.invoke("Hi")
        with pytest.raises(InputError) as raised:
            agent.invoke("Hi")
    assert len(list(store.runs())) == 2
    assert key not in f"{raised.value} {agent!r} {agent.model_dump()}"
    assert not any(
        key.encode() in file.read_bytes() for file in Path(".mapl-flow").rglob("*") if file.is_file()
    )


def test_reasoning_is_kept_apart_from_the_answer(store, provider):
    provider.answer = lambda _: "<think>Hm.</think>Four"
    with record(store) as recording:
        assert provider.agent("a").invoke("2 + 2?").content == "Four"
    assert store.run(recording.run_ids[0]).calls[0].reasoning == "Hm."


def test_structured_output_works_through_tool_calls(provider):
    class Sum(BaseModel):
        total: int

    made = {"id": "1", "type": "function", "function": {"name": "Sum", "arguments": '{"total": 4}'}}
    provider.answer = lambda _: {"tool_calls": [made]}
    assert provider.agent("a").with_structured_output(Sum).invoke("2 + 2?") == Sum(total=4)
    assert provider.requests[0]["tool_choice"] == "required"


def test_tool_arguments_that_are_not_json_are_an_invalid_call(provider):
    made = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": '}}
    provider.answer = lambda _: {"tool_calls": [made]}
    assert [call["name"] for call in provider.agent("a").invoke("Hi").invalid_tool_calls] == ["add"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "openai/x", "temprature": 1}, 'no setting "temprature". Did you mean "temperature"'),
        ({"model": "local/x", "presence_penalty": 1}, 'no setting "presence_penalty"'),
        ({"modle": "openai/x"}, 'Did you mean "model"'),
        ({"model": "openai/x", "max_tokens": 0}, '"max_tokens" cannot be 0'),
        ({"model": "local/x", "top_k": "many"}, '"top_k" cannot be'),
        ({"model": "openai/x", "api_base": "127.0.0.1:8000"}, "Start it with http://"),
        ({"model": "openai/x", "stream": True}, 'no setting "stream"'),
        ({}, '"model" is missing'),
    ],
)
def test_a_wrong_setting_is_named(settings, message):
    with pytest.raises(InputError, match=message):
        Agent("a", **settings)
