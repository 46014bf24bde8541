"""An agent's tokens as they come, which must change nothing of what is recorded."""

import asyncio
import json
from contextlib import closing
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langgraph.graph import START, MessagesState, StateGraph

from mapl_flow import Agent, Team, record, replay
from mapl_flow.models.streams import Splitter
from mapl_flow.runtime.replies import Reply, split_reasoning
from mapl_graphs import single
from provider import calls_to, error


async def _collected(chunks):
    return [chunk async for chunk in chunks]


def _of_graph(agent, text):
    return [message for message, _ in single([agent]).stream(text, stream_mode="messages")]


def _of_async_graph(agent, text):
    return [m for m, _ in asyncio.run(_collected(single([agent]).astream(text, stream_mode="messages")))]


WAYS = {
    "stream": lambda agent, text: list(agent.stream(text)),
    "astream": lambda agent, text: asyncio.run(_collected(agent.astream(text))),
    "graph": _of_graph,
    "async graph": _of_async_graph,
}


def kept(call):
    names = "output reasoning tool_calls finish_reason settings model prompt_ids completion_ids logprobs seed"
    return {name: getattr(call, name) for name in names.split()}


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(["<think>", "</think>", "<", "think>", "</", " ", "\n", "a"])))
def test_pieces_add_up_to_the_reply_however_the_text_is_cut(parts):
    pieces = []
    splitter = Splitter(pieces.append)
    for part in parts:
        splitter.add(part)
    reasoning, output = split_reasoning("".join(parts))
    splitter.finish(Reply(output, "stop", reasoning=reasoning))
    assert "".join(piece.output for piece in pieces) == output
    assert "".join(piece.reasoning for piece in pieces) == (reasoning or "")


@pytest.mark.parametrize("way", WAYS)
def test_a_local_stream_records_the_same_tokens(model, store, way):
    agent = Agent("a", model, seed=3, max_tokens=40)
    with record(store) as recording:
        whole, chunks = agent.invoke("Hi"), WAYS[way](agent, "Hi")
    (one,), (other,) = (store.run(run).calls for run in recording.run_ids)
    assert len(chunks) > 5 and "".join(chunk.text for chunk in chunks) == whole.text
    assert one.logprobs and kept(one) == kept(other)


@pytest.mark.parametrize("way", WAYS)
def test_an_api_stream_records_reasoning_tool_calls_and_cost(provider, store, way):
    answer = calls_to(("look", {"b": 1})) | {"content": "<think>Hm, so</think> Let me look"}
    provider.answer = lambda _: answer
    agent = provider.agent("a", model="openai/gpt-4o-mini")
    with record(store) as recording:
        agent.invoke("Hi")
        chunks = WAYS[way](agent, "Hi")
    (one,), (other,) = (store.run(run).calls for run in recording.run_ids)
    assert [chunk.text for chunk in chunks if chunk.text] == ["Let", " me", " look"]
    assert chunks[-1].tool_calls[0]["args"] == {"b": 1}
    assert kept(one) == kept(other) and other.reasoning == "Hm, so" and other.cost > 0


def test_a_providers_own_reasoning_and_usage_are_taken_from_its_stream(provider, store, monkeypatch):
    def stream(handler, completion):
        deltas = [{"reasoning_content": "Hm"}, {"content": "\n\nYes"}, {}]
        choices = [[{"index": 0, "delta": d, "finish_reason": None if d else "stop"}] for d in deltas]
        handler.send_response(200)
        handler.end_headers()
        for own in [*choices, []]:
            chunk = {**completion, "choices": own, "usage": None if own else completion["usage"]}
            handler.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())
        handler.wfile.write(b"data: [DONE]\n\n")

    monkeypatch.setattr(provider.RequestHandlerClass, "_stream", stream)
    with record(store) as recording:
        assert "".join(chunk.text for chunk in provider.agent("a").stream("Hi")) == "Yes"
    (call,) = store.run(recording.run_ids[0]).calls
    assert (call.reasoning, call.output, call.input_tokens, call.output_tokens) == ("Hm", "Yes", 7, 3)
    assert call.cost is None


def test_a_stream_is_retried_until_it_has_begun(provider):
    provider.answer = lambda _: "one two" if provider.requests[1:] else error(429, **{"Retry-After": "0"})
    assert "".join(chunk.text for chunk in provider.agent("a").stream("Hi")) == "one two"


def test_a_reader_that_stops_leaves_a_cancelled_call(provider, store):
    with record(store) as recording, closing(provider.agent("a").stream("Hi")) as chunks:
        next(chunks)
    (call,) = store.run(recording.run_ids[0]).calls
    assert (call.status, call.output) == ("cancelled", "echo:")


def test_a_node_streams_from_whoever_plays_its_agent_and_replays_from_the_log(provider, store):
    agent, other = provider.agent("a"), provider.agent("a", model="openai/other")

    def talk(state, config):
        return {"messages": [("ai", "".join(c.text for c in agent.stream(state["messages"], config)))]}

    graph = StateGraph(MessagesState).add_node(talk).add_edge(START, "talk").compile()
    team = Team(graph, name="t", agents=[agent]).with_weights(
        "base", lambda a: replace(a.weights, played_by=other)
    )
    with record(store) as recording:
        team.invoke("Hi")
    run = store.run(recording.run_ids[0])
    assert run.calls[0].model == "openai/other" and replay(team, run).output == run.output == "echo: Hi"
    assert [(request["model"], request["stream"]) for request in provider.requests] == [("other", True)]
