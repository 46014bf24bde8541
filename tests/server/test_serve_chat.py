"""The chat API, through the clients that people use, against a provider on loopback."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace
from urllib.parse import urlsplit

import httpx
import openai
import pytest
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt

from mapl_flow import Hooks, Store, Team, replay
from mapl_flow.core.costs import quiet_litellm
from mapl_flow.models.api import client as providers
from mapl_flow.server import exchange
from mapl_graphs import sequential, single
from provider import Provider, calls_to, error
from serving import serving, until

HI = [{"role": "user", "content": "Hi there"}]
KEY = "upstream-key-1234"
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}


class Heard(Hooks):
    def __init__(self):
        self.events = []

    def on_feedback(self, run, feedback):
        self.events.append((run.id, feedback.value))

    def on_label(self, run, label):
        self.events.append((run.id, type(label).__name__))


def own_graph(agent):
    def talk(state):
        said = state["messages"][-1].content
        if said == "ask":
            interrupt("May I?")
        if said == "fail":
            raise OSError("no /private/file")
        return {"messages": [agent.invoke([*state["messages"], agent.invoke(state["messages"])])]}

    graph = StateGraph(MessagesState).add_node(talk).add_edge(START, "talk").compile(InMemorySaver())
    return Team(graph, name="own/graph@home", agents=[agent])


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with Provider() as upstream, Store(tmp_path_factory.mktemp("served") / "store.db") as store:
        threading.Thread(target=upstream.serve_forever, args=(0.01,), daemon=True).start()

        def agent(name, **settings):
            return upstream.agent(name, api_key=KEY, max_retries=0, **settings)

        notes = sequential(
            [agent("drafter", system="Draft.", temperature=0.3), agent("editor")], name="notes"
        )
        notes.hooks = (heard := Heard(),)
        teams = [
            notes.with_version("live", store),
            single([agent("a", system="Be brief.")], name="solo"),
            single([agent("a", prompt="{input} in {language}")], name="columns"),
            own_graph(agent("talker")),
        ]
        with serving(store, *teams, max_requests=8) as url:
            client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)
            with client, httpx.Client(base_url=url, timeout=60) as http:
                parts = {"store": store, "upstream": upstream, "notes": notes, "heard": heard}
                yield SimpleNamespace(url=url, client=client, http=http, **parts)
        upstream.shutdown()


@pytest.fixture
def server(running):
    upstream = running.upstream
    upstream.requests.clear()
    usual = upstream.answer, upstream.after_chunk
    running.ask = lambda model, messages=HI, **options: running.client.chat.completions.create(
        model=model, messages=messages, **options
    )
    yield running
    upstream.answer, upstream.after_chunk = usual


def text_of(chunks):
    return [c.choices[0].delta.content for c in chunks if c.choices and c.choices[0].delta.content]


@contextmanager
def sent(server, model, tag, **options):
    """A request on a connection that is closed when the block ends."""
    body, where = json.dumps({"model": model, "messages": HI, **options}), urlsplit(server.url)
    head = f"Host: localhost\r\nContent-Type: application/json\r\nX-Mapl-Flow-Tags: {tag}"
    with socket.create_connection((where.hostname, where.port)) as connection:
        request = f"POST /v1/chat/completions HTTP/1.1\r\n{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}"
        connection.sendall(request.encode())
        yield connection


@contextmanager
def held(upstream):
    go = threading.Event()
    upstream.answer = lambda _: go.wait(60) and "late"
    try:
        yield go
    finally:
        go.set()


def test_a_team_answers_and_its_reply_is_a_run_that_can_be_replayed(server):
    earlier = [{"role": "user", "content": "One"}, {"role": "assistant", "content": "Two"}]
    headers = {"X-Mapl-Flow-Thread": "t1", "X-Mapl-Flow-Tags": "prod, eu,prod"}
    reply = server.ask("notes", [*earlier, *HI], temperature=1.5, extra_headers=headers)
    run = server.store.run(reply.id)
    assert (reply.choices[0].message.content, reply.usage.total_tokens) == (run.output, 20)
    assert (run.origin, run.input, run.task.messages) == ("live", "Hi there", tuple(earlier))
    assert (run.thread, run.tags, [c.agent for c in run.calls]) == (
        "t1",
        ("prod", "eu"),
        ["drafter", "editor"],
    )
    assert server.upstream.requests[0]["temperature"] == 0.3
    assert "Other" in replay(server.notes, run, replace={"drafter": "Other"}).output


def test_a_clients_system_message_adds_to_each_role_in_a_team_and_replaces_an_agents(server):
    messages = [{"role": "developer", "content": "In French."}, *HI]
    server.ask("notes", messages)
    server.ask("notes/drafter", messages)
    server.ask("notes/drafter")
    systems = [request["messages"][0] for request in server.upstream.requests]
    texts = ["Draft.\n\nIn French.", "In French.", "In French.", "Draft."]
    assert systems == [{"role": "system", "content": text} for text in texts]


@pytest.mark.parametrize("model", ["notes/drafter", "solo"])
def test_one_agent_takes_the_requests_settings(server, model):
    reply = server.ask(model, temperature=0.9, max_completion_tokens=5, stop=["x"], n=1, user="u")
    wanted = {"temperature": 0.9, "max_tokens": 5, "stop": ["x"]}
    assert {key: server.upstream.requests[0][key] for key in wanted} == wanted
    assert server.store.run(reply.id).calls[0].settings == wanted


@pytest.mark.parametrize("model", ["notes/editor", "solo"])
def test_one_agents_words_arrive_before_it_has_ended(server, model):
    read = threading.Event()
    server.upstream.answer = lambda _: "<think>Let me see</think> one two three"
    waited = []
    server.upstream.after_chunk = lambda c: (
        c["delta"].get("content") == " two" and waited.append(read.wait(20))
    )
    chunks = []
    for chunk in server.ask(model, stream=True, stream_options={"include_usage": True}):
        chunks.append(chunk)
        if text_of(chunks):
            read.set()
    (call,) = server.store.run(chunks[0].id).calls
    assert waited == [True] and text_of(chunks) == ["one", " two", " three"]
    assert (call.output, call.reasoning, call.status) == ("one two three", "Let me see", "ok")
    assert (chunks[-2].choices[0].finish_reason, chunks[-1].choices) == ("stop", [])
    assert chunks[-1].usage.completion_tokens == call.output_tokens > 0


def test_a_teams_stream_is_kept_alive_until_its_answer(server, monkeypatch):
    monkeypatch.setattr(exchange, "_KEEP_ALIVE_SECONDS", 0.02)
    body, lines = {"model": "notes", "messages": HI, "stream": True}, []
    with held(server.upstream) as go, server.http.stream("POST", "/v1/chat/completions", json=body) as stream:
        for line in filter(None, stream.iter_lines()):
            lines.append(line)
            if line.startswith(":"):
                go.set()
    deltas = [json.loads(line[5:])["choices"][0]["delta"] for line in lines[:-1] if line[0] != ":"]
    assert deltas == [{"role": "assistant", "content": ""}, {"content": "late"}, {}]
    assert lines[-1] == "data: [DONE]"


@pytest.mark.parametrize("model", ["notes/editor", "solo"])
def test_a_client_runs_an_agents_tools(server, model):
    server.upstream.answer = lambda r: (
        "Sunny" if len(r["messages"]) > 2 else calls_to(("weather", {"in": "Rome"}))
    )
    with server.client.chat.completions.stream(model=model, messages=HI, tools=[WEATHER]) as stream:
        (first,) = stream.get_final_completion().choices
    (made,) = first.message.tool_calls
    assert (first.finish_reason, json.loads(made.function.arguments)) == ("tool_calls", {"in": "Rome"})
    result = {"role": "tool", "tool_call_id": made.id, "content": "25 degrees"}
    reply = server.ask(model, [*HI, first.message.model_dump(), result], tools=[WEATHER])
    (call,) = server.store.run(reply.id).calls
    assert (call.output, call.tools, call.messages[-1]) == ("Sunny", (WEATHER,), result)
    assert server.upstream.requests[1]["messages"][-2]["tool_calls"][0]["id"] == made.id


def test_litellm_and_chat_openai_work_whole_and_streamed(server):
    base = f"{server.url}/v1"
    asked = {"model": "openai/notes/editor", "api_base": base, "api_key": "unused", "messages": HI}
    litellm = quiet_litellm()
    assert litellm.completion(**asked).choices[0].message.content == "echo: Hi there"
    assert text_of(litellm.completion(**asked, stream=True)) == ["echo:", " Hi", " there"]
    chat = ChatOpenAI(model="solo", base_url=base, api_key="unused")
    assert server.store.run(chat.invoke("Hi").response_metadata["id"]).output == "echo: Hi"
    assert [chunk.text for chunk in chat.stream("Hi") if chunk.text] == ["echo:", " Hi"]


def test_models_are_listed_and_found(server):
    names = [model.id for model in server.client.models.list()]
    assert names[:3] == ["notes", "notes/drafter", "notes/editor"] and "own/graph@home/talker" in names
    assert [server.client.models.retrieve(name).id for name in names] == names
    for name, hint in (("note", '"notes"'), ("notes/edit", '"editor"'), ("notes@v7", "base")):
        with pytest.raises(openai.NotFoundError, match=hint) as caught:
            server.ask(name)
        assert caught.value.code == "model_not_found"


def picture(url):
    return {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]}


@pytest.mark.parametrize(
    ("changes", "param"),
    [
        *(
            ({key: "x"}, key)
            for key in ("api_base", "api_key", "extra_body", "extra_headers", "mock_response")
        ),
        ({"n": 2}, "n"),
        ({"logprobs": True}, "logprobs"),
        ({"temperature": 3}, "temperature"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages[0]"),
        ({"tools": [{**WEATHER, "type": "mcp"}]}, "tools[0].type"),
        ({"model": "notes", "tools": [WEATHER]}, "tools"),
        ({"model": "notes", "messages": [{"role": "assistant", "content": "x"}]}, "messages"),
        ({"model": "notes", **picture("data:image/png;base64,AAAA")}, "messages"),
        ({"model": "columns"}, "fields"),
        ({"model": "columns", "fields": {"language": "Greek", "tests": "import os"}}, "fields"),
    ],
)
def test_a_bad_request_names_its_parameter_and_reaches_no_model(server, changes, param):
    response = server.http.post(
        "/v1/chat/completions", json={"model": "notes/editor", "messages": HI, **changes}
    )
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert not server.upstream.requests


def test_an_image_is_taken_inline_and_never_by_its_address(server):
    with pytest.raises(openai.BadRequestError, match="fetches no image"):
        server.ask("notes/editor", **picture(f"{server.upstream.url}/cat.png"))
    server.ask("notes/editor", **picture("data:image/png;base64,AAAA"))
    assert [r["messages"] for r in server.upstream.requests] == [
        picture("data:image/png;base64,AAAA")["messages"]
    ]


def test_fields_fill_a_teams_prompts(server):
    reply = server.ask("columns", extra_body={"fields": {"language": "Greek"}})
    assert reply.choices[0].message.content == "echo: Hi there in Greek"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("theirs", "ours"), [(400, 400), (401, 502), (429, 429), (500, 502)])
def test_an_upstream_error_is_recorded_and_passed_on_without_the_key(server, theirs, ours, stream):
    server.upstream.answer = lambda _: error(theirs, f"No use: {KEY}")
    with pytest.raises(openai.APIStatusError) as caught:
        server.ask("solo/a" if stream else "notes", stream=stream)
    response = caught.value.response
    shown = server.http.get(f"/v1/runs/{response.headers['X-Mapl-Flow-Run']}")
    assert (response.status_code, shown.json()["status"]) == (ours, "failed")
    assert "No use" in shown.text and KEY not in response.text + shown.text


def test_a_client_does_not_repeat_a_run_whose_tool_has_run_before_a_rate_limit(provider, store):
    paid = []

    def refund() -> str:
        """Pay the customer back."""
        paid.append(1)
        return "Paid."

    provider.answer = lambda asked: (
        error(429) if asked["messages"][-1]["role"] == "tool" else calls_to(("refund", {}))
    )
    team = single([provider.agent("clerk", tools=[refund], max_retries=0)], name="desk")
    with serving(store, team) as url, pytest.raises(openai.RateLimitError):
        openai.OpenAI(base_url=f"{url}/v1", api_key="unused").chat.completions.create(
            model="desk", messages=HI
        )
    assert paid == [1]


def test_a_stream_that_breaks_off_ends_in_an_error(server):
    def cut(choice):
        if choice["delta"].get("content") == " Hi":
            raise ConnectionError

    server.upstream.after_chunk, chunks = cut, []
    with pytest.raises(openai.APIError, match="ended before"):
        chunks.extend(server.ask("solo/a", stream=True))
    run = server.store.run(chunks[0].id)
    assert (run.status, run.calls[0].output) == ("failed", "echo: Hi")


def test_a_users_graph_keeps_no_memory_and_its_failures_stay_in_the_store(server):
    def ask(text):
        messages = [{"role": "user", "content": text}]
        return server.ask("own/graph@home", messages, extra_headers={"X-Mapl-Flow-Thread": "same"})

    assert ask("a").choices[0].message.content == "echo: echo: a"
    ask("b")
    assert server.upstream.requests[2]["messages"] == [{"role": "user", "content": "b"}]
    with pytest.raises(openai.UnprocessableEntityError, match="ask a person"):
        ask("ask")
    with pytest.raises(openai.InternalServerError) as caught:
        ask("fail")
    assert "private" not in str(caught.value) and "private" in server.store.run(caught.value.request_id).error


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("model", ["notes", "notes/editor", "own/graph@home"])
def test_a_client_that_leaves_cancels_its_run(server, model, stream):
    tag, limits = f"left {model} {stream}", providers._limits
    with held(server.upstream):
        with sent(server, model, tag, stream=stream):
            until(lambda: server.upstream.requests)
        (run,) = until(lambda: list(server.store.runs(tag=tag)))
        # The call has given back its place among the provider's, though that has not answered.
        until(
            lambda: all(
                limit._value == key[3] for key, limit in limits.items() if key[2] == server.upstream.url
            )
        )
    assert (run.status, run.error) == ("cancelled", "The client disconnected.")
    assert [call.status for call in run.calls] == ["cancelled"]


def test_a_full_server_refuses_and_then_recovers(server):
    with ThreadPoolExecutor(8) as pool, held(server.upstream):
        waiting = [pool.submit(server.ask, "solo/a") for _ in range(8)]
        until(lambda: len(server.upstream.requests) == 8)
        with pytest.raises(openai.RateLimitError) as caught:
            server.ask("solo/a")
        assert "mapl_flow_requests_in_progress 8.0" in server.http.get("/metrics").text
    assert caught.value.response.headers["Retry-After"] == "1"
    assert len({server.store.run(one.result().id).id for one in waiting}) == 8
    assert server.ask("solo/a").choices[0].message.content == "late"


def test_calls_with_one_run_header_form_one_run(server):
    def ask(agent, text, run="order 7"):
        headers = {"X-Mapl-Flow-Run": run, "X-Mapl-Flow-Tags": agent}
        return server.ask(f"notes/{agent}", [{"role": "user", "content": text}], extra_headers=headers).id

    together = threading.Barrier(3)
    server.upstream.answer = lambda r: (
        (text := r["messages"][-1]["content"]) in "abc" and together.wait(20),
        text.upper(),
    )[1]
    ids = [ask("drafter", "plan")]
    with ThreadPoolExecutor(3) as pool:
        ids += pool.map(ask, ["drafter"] * 3, "abc")
    ids.append(ask("editor", "merge", run=ids[0]))
    assert len(set(ids)) == 1 and ask("editor", "other", run="order 8") != ids[0]
    run = server.store.run(ids[0])
    first, *middle, last = run.calls
    assert [call.parents for call in middle] == [(first.id,)] * 3
    assert set(last.parents) == {call.id for call in middle}
    assert [c.address for c in run.calls] == [*(f"drafter#{i}:0" for i in range(4)), "editor#0:0"]
    assert (run.input, run.output, run.outputs["editor"], run.tags) == (
        "plan",
        "MERGE",
        "MERGE",
        ("drafter", "editor"),
    )


def test_a_team_joins_a_run_and_another_teams_run_is_left_alone(server):
    foreign = server.ask("solo").id
    headers = {"X-Mapl-Flow-Run": foreign}
    (joined,) = {server.ask(model, extra_headers=headers).id for model in ("notes", "notes/editor", "notes")}
    calls = server.store.run(joined).calls
    assert len(server.store.run(foreign).calls) == 1 and len({call.address for call in calls}) == 5
    assert [call.parents for call in calls[1:]] == [(call.id,) for call in calls[:-1]]


def test_feedback_follows_a_reply_that_is_not_written_yet_and_reaches_the_hooks(server):
    def post(path, **body):
        return server.http.post(f"/v1/{path}", json=body)

    server.heard.events.clear()
    with ThreadPoolExecutor(1) as pool, server.store.database.transaction(write=True):
        first, second = (server.ask("notes").id for _ in range(2))
        rewarded = pool.submit(post, "rewards", run=second, value=0.5, agent="editor", name="ana")
        assert [len(server.store.writer.waiting_runs(run)) for run in (first, second)] == [1, 1]
    assert rewarded.result().status_code == 200
    assert post("preferences", winner=first, loser=second[:12]).json()["loser"] == second
    assert post("corrections", run=first, text="Better", agent="editor").status_code == 200
    assert server.heard.events == [(second, 0.5), (first, "Preference"), (first, "Correction")]
    assert server.http.get(f"/v1/runs/{second}").json()["feedback"][0]["name"] == "ana"
    assert post("rewards", run="f" * 31, value=1).status_code == 404
    assert [post("rewards", run=run, value=1).json().get("waiting") for run in (first, "f" * 32)] == [
        None,
        True,
    ]
    assert post("rewards", run=first, value=1, agent="nobody").status_code == 400
    assert '"agent"' in post("corrections", run=first, text="Whose?").json()["error"]["message"]


def test_runs_are_read_a_page_at_a_time(server):
    ids = [server.ask("solo/a", extra_headers={"X-Mapl-Flow-Tags": "paged"}).id for _ in range(3)]
    first = server.http.get("/v1/runs", params={"tag": "paged", "limit": 2}).json()
    rest = server.http.get("/v1/runs", params={"tag": "paged", "after": first["last_id"]}).json()
    assert [run["id"] for run in first["data"] + rest["data"]] == ids[::-1]
    assert (first["has_more"], rest["has_more"]) == (True, False)


def test_metrics_take_no_label_from_a_request(server):
    server.ask("solo")
    for path in ("/v1/runs/zebra", "/v1/models/zebra", "/v1/zebra"):
        assert server.http.get(path).json()["error"]["type"] == "invalid_request_error"
    text = server.http.get("/metrics").text
    assert 'route="/v1/runs/{run}",status="404"' in text and "zebra" not in text
    assert 'mapl_flow_completions_total{status="ok",team="solo",version="base"}' in text


def test_requests_are_of_one_task_only_if_they_ask_one_agent_the_same(server):
    def task(model, *before, after=()):
        return server.store.run(server.ask(model, [*before, *HI, *after]).id).task.id

    french, german = ({"role": "system", "content": text} for text in ("French", "German"))
    asks = {"role": "assistant", **calls_to(("weather", {}))}
    result = {"role": "tool", "tool_call_id": asks["tool_calls"][0]["id"], "content": "rain"}
    tasks = [task("notes/drafter", french), task("notes/drafter", german), task("notes/editor", french)]
    tasks.append(task("notes/drafter", french, after=[asks, result]))
    assert len(set(tasks)) == 4 and task("notes/drafter", french) == tasks[0]


def test_a_call_can_join_a_run_whose_first_answer_is_still_streaming(server):
    go = threading.Event()
    server.upstream.after_chunk = lambda _: go.wait(60)
    stream = server.ask("notes/drafter", stream=True)
    run_id = next(stream).id
    assert server.ask("notes/editor", extra_headers={"X-Mapl-Flow-Run": run_id}).id == run_id
    go.set()
    list(stream)
    assert {call.agent for call in server.store.run(run_id).calls} == {"drafter", "editor"}


def test_two_teams_that_are_given_one_id_at_once_get_a_run_each(server):
    header = {"X-Mapl-Flow-Run": "ab" * 16}
    with held(server.upstream) as go, ThreadPoolExecutor(2) as pool:
        replies = [
            pool.submit(server.ask, model, extra_headers=header) for model in ("notes/editor", "solo/a")
        ]
        until(lambda: len(server.upstream.requests) == 2)
        go.set()
    runs = [server.store.run(reply.result().id) for reply in replies]
    assert [(run.team, len(run.calls)) for run in runs] == [("notes", 1), ("solo", 1)]


def test_an_earlier_tool_call_with_no_arguments_is_taken_and_one_with_broken_ones_is_refused(server):
    def ask(arguments):
        made = {"id": "c", "type": "function", "function": {"name": "f", "arguments": arguments}}
        earlier = [
            {"role": "assistant", "tool_calls": [made]},
            {"role": "tool", "tool_call_id": "c", "content": "1"},
        ]
        return server.ask("notes", [*HI, *earlier, *HI])

    assert ask("").choices[0].finish_reason == "stop"
    with pytest.raises(openai.BadRequestError, match="must be a JSON object"):
        ask("{bad")


def test_a_provider_that_cannot_stream_or_that_refuses_is_still_heard(server):
    server.upstream.answer = lambda request: error(400) if request.get("stream") else "whole"
    assert text_of(server.ask("solo/a", stream=True)) == ["whole"]
    server.upstream.answer = lambda request: {"content": None, "refusal": "I will not."}
    assert server.ask("solo/a").choices[0].message.content == "I will not."


def test_a_team_of_one_keeps_its_system_message_when_a_client_brings_tools(server):
    server.ask("solo", [{"role": "system", "content": "Theirs."}, *HI], tools=[WEATHER])
    assert server.upstream.requests[-1]["messages"][0]["content"] == "Be brief.\n\nTheirs."
