"""A provider's error quotes a key that has no known form, and that only the app's own client was given."""

import asyncio
import json
from pathlib import Path
from uuid import uuid4

import openai
import pytest
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI

from apps import ask, chain, chat
from mapl_flow import MaplFlowError, blame, record
from provider import Raw, error

CALLS = {
    "openai": lambda own: ChatOpenAI(model="m", **own).invoke("hi"),
    "awaited": lambda own: asyncio.run(ChatOpenAI(model="m", **own).ainvoke("hi")),
    "midstream": lambda own: list(ChatOpenAI(model="m", **own).stream("hi")),
    "anthropic": lambda own: ChatAnthropic(model="claude-m", **own).invoke("hi"),
    "sdk": lambda own: openai.OpenAI(**own).chat.completions.create(
        model="m", messages=[{"role": "user", "content": "hi"}]
    ),
}


@pytest.fixture
def key():
    """A new one for each test, as a key that was quoted is remembered."""
    return f"gateway{uuid4().hex}"


def files_with(key, store):
    store.close()
    return [path for path in Path().rglob("*") if path.is_file() and key.encode() in path.read_bytes()]


@pytest.mark.parametrize("client", CALLS)
def test_a_run_keeps_it_neither_as_the_error_nor_where_the_app_puts_that(client, key, provider, store):
    refusal = error(401, f"Not {key}")
    stream = Raw([f"data: {json.dumps(refusal[2])}\n\n"], "text/event-stream")
    provider.answer = lambda request: stream if request.get("stream") else refusal

    def node(state):
        try:
            CALLS[client]({"base_url": provider.url, "api_key": key, "max_retries": 0})
        except Exception as refused:
            return {"output": f"Sorry: {refused}"}

    with record(store):
        chain(("ask", node)).invoke({"input": "hi"})
    (run,) = store.runs()
    assert "Not [key]" in run.calls[0].error and "Not [key]" in run.output
    assert files_with(key, store) == []


def test_an_experts_key_is_not_kept_or_shown(key, provider, store, caplog):
    graph = chain(("ask", lambda state: {"output": ask(chat(provider.url), "ask", "hi").text}))
    with record(store):
        graph.invoke({"input": "hi"})
    provider.answer = lambda _: error(401, f"Not {key}")
    expert = ChatOpenAI(model="expert", base_url=provider.url, api_key=key, max_retries=0)
    with pytest.raises(MaplFlowError, match=r"Not \[key\]"):
        blame(graph, list(store.runs()), reward=lambda task, run: 0, threshold=1, expert=expert)
    assert key not in caplog.text and files_with(key, store) == []
