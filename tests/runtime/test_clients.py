"""Nodes that call the openai or anthropic SDK, or litellm, with the requests counted at a server."""

import asyncio
import inspect
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import date, timedelta
from functools import partial
from itertools import islice
from types import SimpleNamespace
from typing import TypedDict

import anthropic
import httpx
import openai
import pytest
import requests
from langchain_core.language_models import LLM
from langchain_core.messages import AIMessage
from langchain_openai import ChatOpenAI
from langgraph.graph import StateGraph
from pydantic import BaseModel

from mapl_flow import CapError, cap, credit, record, replay
from mapl_flow.core.costs import cost_of, quiet_litellm
from mapl_flow.evaluation.counterfactual.changes import Changes
from mapl_flow.evaluation.counterfactual.replaying import Replayer
from mapl_flow.jobs.job import run_job
from provider import Raw, error
from wires import in_its_form, last_text

KEY = "hunter2-of-the-app"
GPT, CLAUDE = {"model": "gpt-4o"}, {"model": "claude-any", "max_tokens": 50}


class State(TypedDict):
    input: str
    output: str


class Verdict(BaseModel):
    said: str


def chain(**nodes):
    graph = StateGraph(State).add_sequence(list(nodes.items()))
    return graph.add_edge("__start__", next(iter(nodes))).compile()


def recorded(store, graph, text="hello there", *, is_async=False):
    with record(store) as recording:
        state = asyncio.run(graph.ainvoke({"input": text})) if is_async else graph.invoke({"input": text})
    run = store.run(recording.run_ids[0])
    assert run.output == state["output"]
    return run


def changed(store, graph, run, changes, **options):
    replayer = Replayer(graph, store)
    (new,) = run_job([replayer.attempt(run, changes, **options)], None, concurrency=1)
    return new


def user(text):
    return [{"role": "user", "content": text}]


@pytest.fixture
def sdk(provider):
    def answer(request):
        said = f"echo {last_text(request)}"
        is_json = request.get("response_format") or request.get("text") or request.get("output_config")
        return in_its_form(request, json.dumps({"said": said}) if is_json else said)

    provider.answer = answer
    # A client's own takes 30 ms to read certificates.
    http = openai.DefaultHttpxClient(verify=False)
    own = {"base_url": provider.url, "api_key": KEY, "max_retries": 0}
    return SimpleNamespace(
        openai=openai.OpenAI(**own, http_client=http),
        azure=openai.AzureOpenAI(azure_endpoint=provider.url, api_key=KEY, api_version="1", http_client=http),
        anthropic=anthropic.Anthropic(**own, http_client=http),
        aopenai=lambda: openai.AsyncOpenAI(**own, http_client=openai.DefaultAsyncHttpxClient(verify=False)),
        aanthropic=lambda: anthropic.AsyncAnthropic(
            **own, http_client=openai.DefaultAsyncHttpxClient(verify=False)
        ),
        lite={"model": "openai/gpt-4o", "api_base": provider.url, "api_key": KEY},
        chat=ChatOpenAI(**own, **GPT, http_client=http),
    )


def said(reply):
    return reply.choices[0].message.content


def pieces(chunks):
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)


def chat_helper(sdk, text):
    with sdk.openai.chat.completions.stream(**GPT, messages=user(text)) as stream:
        return said(stream.get_final_completion())


def chat_unread(sdk, text):
    with sdk.openai.chat.completions.with_streaming_response.create(**GPT, messages=user(text)) as response:
        return said(response.parse())


def responses_helper(sdk, text):
    with sdk.openai.responses.stream(**GPT, input=text) as stream:
        deltas = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
        assert deltas == stream.get_final_response().output_text
        return deltas


def messages_helper(sdk, text):
    with sdk.anthropic.beta.messages.stream(**CLAUDE, messages=user(text)) as stream:
        assert "".join(stream.text_stream) == stream.get_final_text()
        return stream.get_final_text()


def in_a_thread(sdk, text):
    with ThreadPoolExecutor() as pool:
        return said(pool.submit(sdk.openai.chat.completions.create, **GPT, messages=user(text)).result())


def priced(sdk, text):
    reply = quiet_litellm().completion(**sdk.lite, messages=user(text))
    assert reply._hidden_params["response_cost"] >= 0
    return said(reply)


def by_router(sdk, text):
    router = quiet_litellm().Router([{"model_name": "gpt-4o", "litellm_params": sdk.lite}])
    return said(router.completion("gpt-4o", user(text)))


async def achat(sdk, text):
    async with sdk.aopenai() as client:
        stream = await client.chat.completions.create(**GPT, messages=user(text), stream=True)
        return pieces([chunk async for chunk in stream])


async def aresponses(sdk, text):
    async with sdk.aopenai() as client:
        return (await client.responses.create(**GPT, input=user(text))).output_text


async def amessages(sdk, text):
    async with sdk.aanthropic() as client, client.messages.stream(**CLAUDE, messages=user(text)) as stream:
        return await stream.get_final_text()


async def alite(sdk, text):
    stream = await quiet_litellm().acompletion(**sdk.lite, messages=user(text), stream=True)
    assert isinstance(stream, quiet_litellm().CustomStreamWrapper)
    return pieces([chunk async for chunk in stream])


WAYS = {
    "chat": lambda s, t: said(s.openai.chat.completions.create(**GPT, messages=user(t))),
    "azure": lambda s, t: said(s.azure.chat.completions.create(**GPT, messages=user(t))),
    "raw": lambda s, t: said(
        s.openai.chat.completions.with_raw_response.create(**GPT, messages=user(t)).parse()
    ),
    "messages": lambda s, t: s.anthropic.messages.create(**CLAUDE, messages=iter(user(t))).content[0].text,
    "litellm": priced,
    "litellm stream": lambda s, t: pieces(
        quiet_litellm().completion(**s.lite, messages=user(t), stream=True)
    ),
    **{
        one.__name__: one
        for one in (chat_helper, chat_unread, responses_helper, messages_helper, in_a_thread)
    },
    **{one.__name__: one for one in (by_router, achat, aresponses, amessages, alite)},
}


@pytest.mark.parametrize("way", WAYS)
def test_a_clients_call_is_recorded_replayed_and_replaced(store, provider, sdk, way):
    ask, is_async = WAYS[way], inspect.iscoroutinefunction(WAYS[way])

    def node(key):
        async def anode(state):
            return {"output": await ask(sdk, state[key])}

        return anode if is_async else lambda state: {"output": ask(sdk, state[key])}

    graph = chain(plan=node("input"), write=node("output"))
    run = recorded(store, graph, is_async=is_async)

    plan, write = run.calls
    assert [(c.kind, c.agent, c.address, c.status) for c in run.calls] == [
        ("model", "plan", "plan#0:0", "ok"),
        ("model", "write", "write#0:0", "ok"),
    ]
    assert (write.parents, list(write.messages)) == ((plan.id,), user("echo hello there"))
    assert (write.output, write.finish_reason) == ("echo echo hello there", "stop")
    assert KEY not in repr([vars(call) for call in run.calls])

    again = replay(graph, run)
    assert (again.error, again.output, again.drift, len(provider.requests)) == (None, run.output, (), 2)
    with cap(calls=1) as spent:
        other = replay(graph, run, replace={"plan": "bye"})
    assert (other.output, other.drift, len(provider.requests), spent.calls) == ("echo bye", (), 3, 1)
    assert (other.calls[1].input_tokens, other.calls[1].output_tokens) == (7, 3)


@pytest.mark.parametrize(
    "ask",
    [
        lambda s, t: (
            s.openai.chat.completions.parse(**GPT, messages=user(t), response_format=Verdict)
            .choices[0]
            .message.parsed
        ),
        lambda s, t: s.openai.responses.parse(**GPT, input=t, text_format=Verdict).output_parsed,
        lambda s, t: (
            s.anthropic.messages.parse(**CLAUDE, messages=user(t), output_format=Verdict).parsed_output
        ),
    ],
)
def test_a_parsed_answer_comes_from_the_log_a_replacement_or_an_expert(store, provider, sdk, ask):
    graph = chain(judge=lambda state: {"output": ask(sdk, state["input"]).said})
    run = recorded(store, graph)

    assert replay(graph, run).output == "echo hello there"
    assert replay(graph, run, replace={"judge": {"said": "no"}}).output == "no"
    assert len(provider.requests) == 1

    expert = provider.agent("expert", model="openai/gpt-4.1")
    with cap(calls=5) as spent:
        new = changed(store, graph, run, Changes(resample={"judge"}, experts={"judge": expert}))
    assert (new.output, spent.calls, len(new.calls)) == ("echo hello there", 1, 1)
    assert (provider.requests[-1]["model"], new.calls[0].model) == ("gpt-4.1", "openai/gpt-4.1")


def test_tools_and_their_calls_are_kept_in_openais_form(store, provider, sdk):
    schema = {"type": "object", "properties": {"city": {"type": "string"}}}
    tool = {"name": "weather", "description": "Today's."}

    def claude(state):
        turns = [
            *user(state["input"]),
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "a", "name": "weather", "input": {}}],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "rain"}]},
        ]
        asked = {"system": "Be brief.", "messages": turns, "tools": [{**tool, "input_schema": schema}]}
        with sdk.anthropic.messages.stream(**CLAUDE, **asked) as stream:
            return {"output": str(getattr(stream.get_final_message().content[-1], "input", ""))}

    def gpt(state):
        turns = [
            *user(state["input"]),
            {"type": "function_call", "call_id": "a", "name": "weather", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": "rain"},
        ]
        tools = [{"type": "function", **tool, "parameters": schema}]
        with sdk.openai.responses.stream(**GPT, instructions="Be brief.", input=turns, tools=tools) as stream:
            return {
                "output": state["output"] + getattr(stream.get_final_response().output[-1], "arguments", "")
            }

    graph = chain(claude=claude, gpt=gpt)
    run = recorded(store, graph)

    made = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    for call in run.calls:
        assert call.tools == ({"type": "function", "function": {**tool, "parameters": schema}},)
        assert [one["role"] for one in call.messages] == ["system", "user", "assistant", "tool"]
        assert (call.messages[2]["tool_calls"], call.messages[3]["content"]) == ([made], "rain")
    oslo = AIMessage("", tool_calls=[{"name": "weather", "args": {"city": "Oslo"}, "id": "b"}])
    other = replay(graph, run, replace={"claude": oslo, "gpt": oslo})
    assert other.output == """{'city': 'Oslo'}{"city": "Oslo"}"""
    assert len(provider.requests) == 2


@pytest.mark.parametrize(
    ("way", "kind"),
    [
        ("chat", openai.RateLimitError),
        ("messages", anthropic.RateLimitError),
        ("litellm", openai.RateLimitError),
    ],
)
def test_a_logged_error_is_the_clients_own_and_its_retries_are_one_call(store, provider, sdk, way, kind):
    provider.answer = lambda _: error(429, f"Slow down, {KEY}.", **{"retry-after-ms": "1"})
    sdk.openai.max_retries = sdk.anthropic.max_retries = sdk.lite["max_retries"] = 1

    def node(state):
        try:
            WAYS[way](sdk, state["input"])
        except kind as refusal:
            return {
                "output": f"{refusal.status_code} {refusal.response.status_code} {'Slow' in str(refusal)}"
            }

    run = recorded(store, graph := chain(node=node))

    assert ([call.status for call in run.calls], len(provider.requests)) == (["failed"], 2)
    assert KEY not in repr(vars(run.calls[0]))
    assert (replay(graph, run).output, len(provider.requests)) == ("429 429 True", 2)


def test_a_chat_model_or_an_agent_that_uses_a_client_makes_one_call(store, provider, sdk):
    agent = provider.agent("agent")

    def node(state):
        answers = [
            one.invoke("a").text + "".join(c.text for c in one.stream("b")) for one in (sdk.chat, agent)
        ]
        return {"output": answers[0] + asyncio.run(streamed())}

    async def streamed():
        async with sdk.aopenai() as client:
            model = sdk.chat.model_copy(update={"async_client": client.chat.completions})
            return "".join([chunk.text for one in (model, agent) async for chunk in one.astream("c")])

    with cap(calls=9) as spent:
        run = recorded(store, chain(node=node))

    assert len(run.calls) == spent.calls == len(provider.requests) == 6


def test_a_live_stream_is_passed_on_as_it_comes_and_only_to_its_reader(store, provider, sdk):
    was_read, in_time = threading.Event(), []
    provider.after_chunk = lambda _: in_time.append(was_read.wait(5))

    def node(state):
        texts = []
        for chunk in sdk.openai.chat.completions.create(**GPT, messages=user(state["input"]), stream=True):
            was_read.set()
            texts.append(chunk.choices[0].delta.content)
            if len(texts) == 2:
                return {"output": "|".join(texts)}
        return None

    graph = chain(node=node)
    with record(store) as recording:
        assert list(graph.stream({"input": "a b c d"}, stream_mode="messages")) == []

    assert in_time[0]
    again = replay(graph, store.run(recording.run_ids[0]))
    assert (again.output, again.drift, len(provider.requests)) == ("echo| a", (), 1)


def test_a_stream_that_a_later_node_reads_is_recorded_whole(store, provider, sdk):
    streams = []
    graph = chain(
        ask=lambda _: streams.append(
            sdk.openai.chat.completions.create(**GPT, messages=user("a"), stream=True)
        ),
        read=lambda _: {"output": pieces(streams.pop())},
    )
    run = recorded(store, graph)
    assert [(call.agent, call.status, call.output) for call in run.calls] == [("ask", "ok", "echo a")]
    assert (replay(graph, run).output, len(provider.requests)) == ("echo a", 1)


@pytest.mark.parametrize("peeks", [0, 2])
@pytest.mark.parametrize("client", ["openai", "litellm"])
def test_a_stream_that_is_read_after_its_run_is_stored_whole(store, provider, sdk, client, peeks):
    ask = partial(sdk.openai.chat.completions.create, **GPT)
    ask = ask if client == "openai" else partial(quiet_litellm().completion, **sdk.lite)

    def write(state):
        stream = ask(messages=user(state["input"]), stream=True)
        early[:] = islice(stream, peeks)
        return {"output": stream}

    early, graph = [], chain(write=write)
    with record(store) as recording:
        stream = graph.invoke({"input": "a b c"})["output"]
        store.add_reward(recording.run_ids[0], 0.5)
        assert pieces([*early, *stream]) == "echo a b c"
    run = store.run(recording.run_ids[0])

    assert [(call.status, call.output) for call in run.calls] == [("ok", "echo a b c")]
    assert (run.output, run.outputs, run.reward) == ("echo a b c", {"write": "echo a b c"}, 0.5)
    again = replay(graph, run)
    assert (again.output, again.drift, len(provider.requests)) == (run.output, (), 1)
    if not peeks:
        assert "returns a stream" in replay(graph, run, resample="write").error


def test_a_returned_stream_is_not_taken_for_another_calls_answer(store, provider, sdk):
    ask = partial(sdk.openai.chat.completions.create, **GPT)

    def write(state):
        stream = ask(messages=user(state["input"]), stream=True)
        ask(messages=user("A title?"))
        return {"output": stream}

    def lazy(_):
        ask(messages=user("Which desk?"))
        return {"output": (word for word in ("Hello", "there"))}

    with record(store):
        pieces(chain(write=write).invoke({"input": "a b"})["output"])
        chain(lazy=lazy).invoke({"input": "a b"})
    assert {run.output for run in store.runs()} == {"echo a b", '"<generator>"'}


def test_a_stream_that_broke_off_breaks_off_again(store, provider, sdk):
    chunk = json.dumps({"choices": [{"index": 0, "delta": {"content": "Half"}}]})
    provider.answer = lambda _: Raw([f"data: {chunk}\n\n"], "text/event-stream", length=999)

    def node(state):
        chunks = []
        try:
            chunks += sdk.openai.chat.completions.create(**GPT, messages=user("a"), stream=True)
        except openai.APIConnectionError:
            return {"output": pieces(chunks) + " and no more"}

    run = recorded(store, graph := chain(node=node))

    assert [(call.status, call.output) for call in run.calls] == [("failed", "Half")]
    assert (replay(graph, run).output, len(provider.requests)) == ("Half and no more", 1)


def test_a_cap_refuses_a_live_call_and_knows_its_price(provider, sdk):
    with pytest.raises(CapError), cap(calls=3) as spent:
        sdk.openai.embeddings.create(model="text-embedding-3-small", input="a")
        for way in ("chat", "litellm", "by_router", "messages"):
            WAYS[way](sdk, "a")

    assert (spent.calls, len(provider.requests)) == (3, 4)
    assert spent.cost == pytest.approx(1000 * 2e-8 + 3 * (7 * 2.5e-6 + 3 * 1e-5))
    with pytest.raises(CapError), cap(cost=1e-6):
        for _ in range(2):
            quiet_litellm().embedding(**sdk.lite | {"model": "text-embedding-3-small"}, input=["a"])
    assert len(provider.requests) == 5


def test_credit_plans_the_calls_that_it_makes(store, provider, sdk):
    graph = chain(
        plan=lambda state: {"output": sdk.chat.invoke(state["input"]).text},
        write=lambda state: {"output": WAYS["chat"](sdk, state["output"])},
    )
    run, plans = recorded(store, graph), []

    def confirm(plan):
        plans.append((plan.calls, plan.cost, len(provider.requests)))
        return True

    result = credit(
        graph, [run], reward=lambda _, r: float("hello" in r.output), confirm=confirm, progress=False
    )

    assert plans == [(1, cost_of(run.calls[1]), 2)]
    assert (dict(result), result.calls, len(provider.requests)) == ({"plan": 1, "write": 1}, 1, 3)


def test_a_fresh_call_is_sent_the_logged_date(store, provider, sdk):
    age = timedelta(days=39)
    today = [then := date.today() - age]

    def node(key):
        def ask(state):
            system = f"Today is {today[0]}."
            reply = sdk.anthropic.messages.create(**CLAUDE, system=system, messages=user(state[key]))
            return {"output": reply.content[0].text}

        return ask

    run = recorded(store, graph := chain(plan=node("input"), write=node("output")))
    run, today[0] = replace(run, started_at=run.started_at - age), date.today()

    assert replay(graph, run, replace={"plan": "bye"}).output == "echo bye"
    assert [request["system"] for request in provider.requests] == [f"Today is {then}."] * 3


def test_a_response_that_goes_on_from_a_replaced_one_is_asked_again_with_every_turn(store, provider, sdk):
    def node(state):
        first = sdk.openai.responses.create(**GPT, input=state["input"], instructions="Be brief.")
        return {"output": sdk.openai.responses.create(**GPT, input="Why?", previous_response_id=first.id).id}

    run = recorded(store, graph := chain(node=node))
    replay(graph, run, replace={"node#0:0": "No."})

    assert [one["content"] for one in run.calls[1].messages] == ["hello there", "echo hello there", "Why?"]
    assert [one["content"] for one in provider.requests[2]["input"]] == ["hello there", "No.", "Why?"]
    assert "previous_response_id" not in provider.requests[2]


def test_a_conversation_that_the_provider_stores_is_not_added_to_or_trained_on(store, provider, sdk):
    graph = chain(
        node=lambda _: {"output": sdk.openai.responses.create(**GPT, input="a", conversation="c").id}
    )
    run = recorded(store, graph)

    assert (run.tags, replay(graph, run).status) == (("partial-prompts",), "ok")
    assert (replay(graph, run, resample=["node"]).status, len(provider.requests)) == ("blocked", 1)


def test_a_run_that_lacks_a_clients_calls_drifts_and_keeps_its_others(store, provider, sdk):
    def node(state):
        WAYS["chat"](sdk, "aside")
        return {"output": sdk.chat.invoke(state["input"]).text}

    run = recorded(store, graph := chain(node=node))
    old = replace(run, calls=(replace(run.calls[1], address="node#0:0", parents=()),))

    free = changed(store, graph, old, Changes(), budget=0)
    assert (free.status, len(provider.requests)) == ("blocked", 2)
    assert "calls openai itself, and the logged run has no such call" in free.drift[0]
    assert [call.answered_by for call in changed(store, graph, old, Changes()).calls] == [None, "log"]
    other = changed(store, graph, old, Changes({old.calls[0].id: "bye"}))
    assert [call.output for call in other.calls] == ["echo aside", "bye"]


@pytest.mark.parametrize("way", ["completions", "httpx", "requests", "llm"])
def test_a_request_that_is_not_recorded_is_counted_and_refused(store, provider, sdk, way):
    provider.answer = lambda _: "yes"

    class Completing(LLM):
        _llm_type = property(lambda _: "completing")

        def _call(self, prompt, stop=None):
            return requests.post(f"{provider.url}/ask", json=GPT).text

    def node(state):
        if way == "completions":
            sdk.openai.completions.create(**GPT, prompt="a")
        elif way == "llm":
            Completing().invoke("a")
        else:
            {"httpx": httpx, "requests": requests}[way].post(
                f"{provider.url}/chat/completions", json=GPT, verify=False
            )
        return {"output": "done"}

    run = recorded(store, graph := chain(node=node))

    free = changed(store, graph, run, Changes(), budget=0)
    assert (free.status, len(provider.requests)) == ("blocked", 1)
    assert "is asked in a way that is not recorded" in free.drift[0]
    with cap(calls=1) as spent:
        replay(graph, run)
    with pytest.raises(CapError), cap(calls=0):
        replay(graph, run)
    assert (spent.calls, len(provider.requests)) == (1, 2)


@pytest.mark.parametrize("way", ["chat_helper", "responses_helper", "messages", "alite"])
def test_a_rehearsal_finds_a_chat_model_that_asks_through_the_apps_client(store, provider, sdk, way):
    def node(state):
        answer = WAYS[way](sdk, state["input"])
        return {"output": asyncio.run(answer) if way == "alite" else answer}

    run, replayer = recorded(store, graph := chain(node=node)), Replayer(graph, store)
    list(replayer.rehearse([run]))

    with cap(calls=2) as spent:
        assert replayer.models["node"].invoke([("system", "Judge."), ("user", "Good?")]).text == "echo Good?"
    assert (spent.calls, len(provider.requests)) == (1, 2)


def test_no_client_is_imported_for_the_app():
    """In the other tests, litellm is imported only after the wrappers are set up."""
    program = (
        "import sys, mapl_flow; mapl_flow.record(); "
        "sys.exit(bool({'openai', 'anthropic', 'litellm'} & sys.modules.keys()))"
    )

    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
