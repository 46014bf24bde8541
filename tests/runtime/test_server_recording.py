"""What a server needs of a recording: ids, tags, sampling, redaction, interrupts and dropped streams."""

import asyncio
import contextvars
import re
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import openai
import pytest
from langchain.agents import create_agent
from langchain_core.language_models import FakeListChatModel
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command

import apps
from apps import THREAD, brain, chain, chat, noting
from mapl_flow import Agent, InputError, Store, Team, evaluate, record, replay
from mapl_flow.core.answers import answers_in
from mapl_flow.store.writer import Writer
from mapl_graphs import single
from provider import calls_to, error


@pytest.fixture
def llm(provider):
    provider.answer = brain()
    return chat(provider.url)


@pytest.fixture
def start(store):
    started = []

    def begin(**settings):
        # As a web framework's start-up hook does, in a context that no request inherits.
        started.append(contextvars.Context().run(record(store, **settings).start))
        return started[-1]

    yield begin
    for recording in started:
        recording.stop()


@dataclass
class Client:
    api_key: str


def stored_bytes():
    return b"".join(file.read_bytes() for file in Path(".mapl-flow").rglob("*") if file.is_file())


def thread(name):
    return {"configurable": {"thread_id": str(name)}}


def test_a_recording_that_is_started_once_gives_each_request_its_id_and_tags(store, llm, start):
    graph, recording = apps.conversation(llm), start(team="desk", tags=["prod"])

    def request(i):
        with recording.track(f"user:{i % 2}") as ids:
            graph.invoke({"messages": [("user", str(i))]}, {**thread(i), "tags": ["web"]})
        return ids

    with ThreadPoolExecutor(8) as pool:
        ids = list(pool.map(request, range(8)))
    for i, (one,) in enumerate(ids):
        store.add_reward(one, i)
    recording.stop()
    graph.invoke({"messages": [("user", "after")]}, THREAD)
    assert sorted((run.input, run.reward) for run in store.runs(team="desk")) == [
        (str(i), i) for i in range(8)
    ]
    assert [run.tags for run in store.runs(tag="user:1")] == [("prod", "web", "user:1")] * 4


def test_a_request_waits_for_no_commit_and_ids_do_not_pile_up(store, llm, start, monkeypatch):
    monkeypatch.setattr("mapl_flow.runtime.record._NEWEST_IDS", 2)
    may_write, write = threading.Event(), Writer._commit
    monkeypatch.setattr(Writer, "_commit", lambda *given: may_write.wait(30) and write(*given))
    graph, recording = apps.approval(llm), start()
    for i in range(3):
        with recording.track() as ids:
            graph.invoke({"input": "x"}, thread(i))
            graph.invoke(Command(resume="yes"), thread(i))
        assert len(ids) == 1
    assert (store.writer.waiting, len(recording.run_ids)) == (6, 2)
    may_write.set()
    assert [run.status for run in store.runs()] == ["ok"] * 3


def test_jobs_and_their_judges_are_not_recorded_as_live_runs(store, llm, start):
    start()
    team = Team(apps.conversation(llm), name="t", reward=lambda task, run: len(llm.invoke("judge").text))
    replay(team, evaluate(team, ["x"]).runs[0])
    assert [run.origin for run in store.runs()] == ["eval", "counterfactual"]


def test_sampling_keeps_whole_threads_and_the_same_ones_each_time(store):
    graph = chain(("echo", lambda state: {"output": state["input"]}))
    for _turn in range(2):
        with record(store, sample=0.25) as recording:
            for i in range(200):
                graph.invoke({"input": "x"}, thread(f"t{i}"))
    threads = [run.thread for run in store.runs()]
    assert 35 <= len(set(threads)) == len(recording.run_ids) == len(threads) / 2 <= 65
    assert recording.handler._traces == {}


def test_redacted_text_is_nowhere_in_the_store_and_the_app_still_sees_it(store, provider, llm, model):
    secret = "kim@home.test"

    @tool
    def mail(to: str, card: int) -> str:
        """Send mail."""
        return f"sent to {to}"

    provider.answer = lambda request: (
        f"Wrote to {secret}"
        if request["messages"][-1]["role"] == "tool"
        else calls_to(("mail", {"to": secret, "card": 4111111111111111}))
    )
    graph = create_agent(llm, [mail], checkpointer=InMemorySaver())
    with record(store, redact=lambda text: re.sub(r"\w+@\w+\.test|\d{16}", "[gone]", text)):
        for _turn in range(2):
            result = graph.invoke(
                {
                    "messages": [
                        HumanMessage(
                            f"I am {secret}", name=secret, additional_kwargs={"user": {"id": secret}}
                        )
                    ]
                },
                THREAD,
            )
        single([Agent("a", model, max_tokens=2)]).batch(
            [{"input": secret, "fields": {"by": {secret: 1}}}, "plain"]
        )
    assert result["messages"][-1].text == f"Wrote to {secret}"
    assert (b"home.test" in stored_bytes(), b"41111111" in stored_bytes()) == (False, False)
    runs = {run.input: run for run in store.runs()}
    assert (
        runs["I am [gone]"].calls[1].tool_calls[0]["function"]["arguments"]
        == '{"to": "[gone]", "card": "[gone]"}'
    )
    assert (runs["[gone]"].calls[0].prompt_ids, bool(runs["plain"].calls[0].prompt_ids)) == (None, True)


def test_a_run_that_cannot_be_redacted_is_not_stored_and_takes_no_other_with_it(store, caplog):
    def redact(text):
        return text if "bad" not in text else {}[text]

    with record(store, redact=redact):
        chain(("echo", lambda state: {"output": state["input"]})).batch([{"input": "bad"}, {"input": "good"}])
    assert [run.input for run in store.runs()] == ["good"]
    assert ("The redact function raised KeyError." in caplog.text, "bad" in caplog.text) == (True, False)


def test_api_keys_are_never_stored(store, provider, monkeypatch):
    keys = ["given-to-the-model", "in-the-state", "from-env-12345", "sk-proj-" + "a1" * 12]
    monkeypatch.setenv("OTHER_API_KEY", keys[2])
    llm = ChatOpenAI(
        model="m", base_url=provider.url, api_key=keys[0], default_headers={"X-Api-Key": keys[0]}
    )
    provider.answer = lambda _: error(401, f"Incorrect API key: {keys[0]}")
    graph = chain(("a", noting(llm, "a")))
    with record(store), suppress(openai.AuthenticationError):
        graph.invoke(
            {
                "input": f"{keys[2]} {keys[3]}",
                "api_key": keys[1],
                "notes": [f"https://x.test/?api_key={keys[1]}", Client(keys[1])],
            },
            {"configurable": {"key": keys[1]}},
        )
    (run,) = store.runs()
    assert (run.input, "Incorrect API key: [key]" in run.error) == ("[key] [key]", True)
    assert [key for key in keys if key.encode() in stored_bytes()] == []


def test_an_interrupted_graph_is_one_run_whose_abandoned_sample_is_kept_and_not_trained_on(provider, llm):
    agent = provider.agent("draft")
    graph = apps.approval(llm)
    with record(Store()) as before:
        graph.invoke({"input": "x"}, THREAD)
    Store().add_reward(before.run_ids[0], 1)
    assert [(run.status, len(run.calls)) for run in Store().runs()] == [("interrupted", 2)]
    # Another store and recording, as in another process.
    with record(Store()) as after:
        graph.invoke(Command(resume="yes"), THREAD)
    (run,) = Store().runs()
    assert (after.run_ids, run.status, run.input, len(run.feedback)) == (before.run_ids, "ok", "x", 1)
    assert [(call.agent, call.status, call.output[-1]) for call in run.calls] == [
        *(("plan", "ok", "0"), ("draft", "abandoned", "1"), ("draft", "ok", "2"), ("last", "ok", "3"))
    ]
    assert answers_in(run, agent.name) == [run.calls[2]]


def test_a_failed_graph_that_is_resumed_is_one_run_and_replays(store, provider, llm):
    graph = chain(
        ("plan", noting(llm, "plan")), ("flaky", noting(llm, "flaky")), checkpointer=InMemorySaver()
    )
    with record(store):
        with suppress(openai.BadRequestError):
            graph.invoke({"input": "x"}, THREAD)
        graph.invoke(None, THREAD)
    (run,) = store.runs()
    assert (run.status, [call.status for call in run.calls]) == ("ok", ["ok", "failed", "ok"])
    assert (replay(graph, run).output, len(provider.requests)) == (run.output, 3)


def test_a_node_that_stops_reading_leaves_the_part_that_it_read(store, provider, llm):
    def impatient(state):
        with closing(llm.stream([("system", "a")])) as chunks:
            return {"output": "".join(chunk.text for chunk, _ in zip(chunks, range(1), strict=False))}

    graph = chain(("impatient", impatient))
    with record(store):
        graph.invoke({"input": "x"})
    (run,) = store.runs()
    assert (run.status, run.calls[0].status, run.calls[0].output) == ("ok", "cancelled", "a says")
    assert (replay(graph, run).calls[0].output, len(provider.requests)) == ("a says", 1)


def test_a_reader_that_leaves_a_graphs_stream_leaves_a_cancelled_run_with_the_part(store, provider, llm):
    left = threading.Event()
    provider.after_chunk = lambda choice: choice["delta"].get("content") == " says" and left.wait(20)

    async def read():
        async with record(store):
            graph = create_agent(llm, system_prompt="a")
            stream = graph.astream(apps.QUESTION, stream_mode="messages")
            async for chunk, _ in stream:
                if chunk.text == " says":
                    break
        durable = next(store.runs())
        await stream.aclose()
        left.set()
        return durable

    for run in (asyncio.run(read()), *store.runs()):
        assert (run.status, run.calls[0].status, run.calls[0].output) == ("cancelled", "cancelled", "a says")


def test_a_response_whose_steps_each_run_in_a_new_context_is_tracked(store, llm, start):
    recording, graph = start(), apps.conversation(llm)

    def response():
        with recording.track() as ids:
            yield from graph.stream(apps.QUESTION, THREAD, stream_mode="values")
        yield ids

    steps = response()
    parts = list(iter(lambda: contextvars.copy_context().run(next, steps, None), None))
    assert parts[-1] == [run.id for run in store.runs()] != []


def test_what_a_cancelled_runs_thread_goes_on_to_do_is_no_new_run(store, llm):
    inside, cancelled, done = threading.Event(), threading.Event(), threading.Event()

    def slow(state):
        inside.set()
        cancelled.wait(20)
        chain(("inner", noting(llm, "inner"))).invoke(state)
        done.set()

    async def cancel():
        async with record(store):
            request = asyncio.create_task(chain(("slow", slow)).ainvoke({"input": "x"}))
            await asyncio.to_thread(inside.wait, 20)
            request.cancel()
            await asyncio.wait([request])
            cancelled.set()
            await asyncio.to_thread(done.wait, 20)

    asyncio.run(cancel())
    assert [(run.status, run.error) for run in store.runs()] == [("cancelled", "CancelledError")]


def test_a_call_with_callbacks_of_its_own_stays_in_its_run(store, llm):
    with record(store):
        chain(("own", lambda _: {"output": llm.invoke("x", {"callbacks": []}).text})).invoke({"input": "x"})
    assert [[call.address for call in run.calls] for run in store.runs()] == [["own#0:0"]]


def test_an_agent_is_named_by_metadata_or_by_the_function_that_routes(store, llm):
    def triage(state):
        return llm.invoke("x") and "work"

    def work(state):
        llm.invoke("x")
        llm.invoke("x", {"metadata": {"mapl_flow_agent": "checker"}})

    graph = StateGraph(apps.Notes).add_node(work).add_conditional_edges(START, triage, ["work"])
    with record(store):
        graph.compile().invoke({"input": "x"})
    assert [call.agent for call in next(store.runs()).calls] == ["triage", "work", "checker"]


def test_a_conversation_takes_space_in_proportion_to_its_length():
    def size(turns):
        def talk(state):
            return {"messages": [model.invoke(state["messages"])]}

        model = FakeListChatModel(responses=[f"answer {i} " * 20 for i in range(turns)])
        graph = StateGraph(MessagesState).add_node(talk).add_edge(START, "talk")
        graph = graph.compile(InMemorySaver())
        with Store(f"{turns}.db") as store, record(store):
            for turn in range(turns):
                graph.invoke({"messages": [("user", f"question {turn} " * 20)]}, THREAD)
        with closing(sqlite3.connect(f"{turns}.db")) as database:
            return sum(map(len, database.iterdump()))

    empty = size(0)
    assert (size(80) - empty) / (size(20) - empty) < 4.4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sample": 10}, "from 0 to 1"),
        ({"tags": {"plan": "free"}}, "list of text"),
        ({"redact": "emails"}, "function"),
    ],
)
def test_a_mistaken_setting_is_refused_at_start_up(settings, message):
    with pytest.raises(InputError, match=message):
        record(**settings)
