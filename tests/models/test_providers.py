"""What each provider needs beyond plain chat completions, and the one shape in which it is recorded."""

import json
from dataclasses import replace
from pathlib import Path

import anthropic
import openai
import pytest
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import convert_to_openai_messages
from langchain_openai import ChatOpenAI
from langgraph.graph import MessagesState, StateGraph

from judges import full_marks
from mapl_flow import InputError, Judge, Task, cap, export_logs, record, replay
from mapl_flow.core.costs import cost_of, list_price, quiet_litellm
from mapl_flow.core.errors import CallError, MaplFlowError
from mapl_flow.core.records import Call, Run, new_id
from mapl_flow.evaluation.single_agent import match
from mapl_flow.runtime.clients.forms import chat, messages, responses
from mapl_flow.runtime.clients.forms.any_form import plain_messages
from mapl_flow.runtime.replies import Reply, tool_call
from mapl_flow.store.overview import overview
from mapl_graphs import single
from provider import Raw, error
from stores import add

pytestmark = pytest.mark.filterwarnings("ignore:Pydantic serializer warnings", "ignore:Item .* on TypedDict")

THOUGHT = "Look at the shelf."
SIGNED = [
    {"type": "thinking", "thinking": THOUGHT, "signature": "c2ln"},
    {"type": "redacted_thinking", "data": "aGlk"},
]
SUMMARY = [{"type": "summary_text", "text": THOUGHT}]
ENCRYPTED = {"type": "reasoning", "id": "rs_1", "summary": SUMMARY, "encrypted_content": "ZW5j"}
CALL = tool_call("call_1", "stock", {"sku": "A7"})
ASKED = {"role": "user", "content": "Any A7?"}
STEP = {"role": "assistant", "content": "", "reasoning_content": THOUGHT, "tool_calls": [CALL]}
RESULT = {"role": "tool", "tool_call_id": "call_1", "content": "4"}
CLAUDE = "claude-sonnet-4-5"


def stock(sku: str) -> str:
    """How many are left."""
    return "4"


def as_events(events):
    lines = (
        f"event: {one.get('type')}\n" * ("type" in one) + f"data: {json.dumps(one)}\n\n" for one in events
    )
    parts = list(lines)
    return Raw(parts if parts[0].startswith("event") else [*parts, "data: [DONE]\n\n"], "text/event-stream")


def wired(form, body, request):
    if request.get("stream"):
        return as_events(form.events(body, request, lambda text: [text]))
    return 200, {}, body


def thinking(provider):
    """A model that thinks, calls a tool and then answers, in the form that it is asked in."""

    def answer(request):
        form = {"completions": chat, "messages": messages, "responses": responses}[
            provider.paths[-1].split("/")[-1]
        ]
        if "call_1" in json.dumps(request):
            return wired(
                form, form.body(Reply("Four.", "stop", input_tokens=9), request["model"], "2"), request
            )
        body = form.body(Reply("", "tool_calls", tool_calls=(CALL,), input_tokens=5), request["model"], "1")
        if form is chat:
            body["choices"][0]["message"]["reasoning_content"] = THOUGHT
        else:
            body["content" if form is messages else "output"][:0] = (
                SIGNED if form is messages else [ENCRYPTED]
            )
        return wired(form, body, request)

    provider.answer = answer
    return provider.url.removesuffix("/v1")


def one_node(function):
    return StateGraph(MessagesState).add_node("clerk", function).add_edge("__start__", "clerk").compile()


def recorded(store, graph):
    with record(store) as recording:
        graph.invoke({"messages": [ASKED]})
    return store.run(recording.run_ids[0])


def exported(store, kind):
    export_logs(kind, "rows.jsonl", store=store, select="all")
    return [json.loads(line) for line in Path("rows.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize(
    ("model", "sent_back"),
    [
        (f"anthropic/{CLAUDE}", lambda request: request["messages"][1]["content"][:2] == SIGNED),
        (
            "deepseek/deepseek-reasoner",
            lambda request: request["messages"][1]["reasoning_content"] == THOUGHT,
        ),
        ("openai/any", lambda request: request["messages"][1]["reasoning_content"] == THOUGHT),
        ("openai/responses/gpt-5", lambda request: request["input"].count(ENCRYPTED) == 1),
    ],
    ids=["anthropic", "deepseek", "compatible", "responses"],
)
def test_a_tool_loop_sends_its_reasoning_back(provider, store, model, sent_back, is_streamed):
    root = thinking(provider)
    url = root if model.startswith("anthropic") else provider.url
    team = single([provider.agent("a", model=model, api_base=url, api_key="key", tools=[stock])])
    with record(store) as recording:
        list(team.stream({"input": "Any A7?"}, stream_mode="messages" if is_streamed else "values"))
    run = store.run(recording.run_ids[0])
    assert (run.output, [bool(one.get("stream")) for one in provider.requests]) == (
        "Four.",
        [is_streamed] * 2,
    )
    assert sent_back(provider.requests[1])
    assert run.calls[-1].messages[1]["reasoning_content"] == THOUGHT
    assert replay(team, run, store=store).drift == () and len(provider.requests) == 2


def test_reasoning_is_not_sent_without_tools_nor_again_to_a_server_that_refuses_it(provider):
    def strict(request):
        return error(400, "reasoning_content is unsupported") if THOUGHT in str(request) else "Four."

    provider.answer, agent = strict, provider.agent("a", model="openai/strict", max_retries=0)
    agent.invoke([ASKED, {"role": "assistant", "content": "Yes.", "reasoning_content": THOUGHT}, ASKED])
    assert [agent.invoke([ASKED, STEP, RESULT]).content for _ in range(2)] == ["Four."] * 2
    assert [THOUGHT in str(one) for one in provider.requests] == [False, True, False, False]


def test_a_refusal_that_is_not_about_reasoning_is_the_one_that_is_shown(provider):
    provider.answer = lambda request: error(
        400, "A bad schema." if THOUGHT in str(request) else "No thoughts."
    )
    with pytest.raises(CallError, match="A bad schema"):
        provider.agent("a").invoke([ASKED, STEP, RESULT])


def own_model(name, root):
    if name.startswith("anthropic"):
        return ChatAnthropic(model=CLAUDE, base_url=root, api_key="key", output_version=name[10:] or None)
    return ChatOpenAI(
        model="m", base_url=f"{root}/v1", api_key="key", use_responses_api=True, output_version=name
    )


@pytest.mark.parametrize("name", ["anthropic", "anthropic v1", "responses/v1", "v1", "v0"])
def test_an_apps_own_model_is_recorded_and_exported_as_plain_chat(provider, store, name):
    run = recorded(store, create_agent(own_model(name, thinking(provider)), [stock]))
    first, _, last = run.calls
    kept = {"thinking_blocks": SIGNED} if "anthropic" in name else {"reasoning_items": [ENCRYPTED]}
    step = {key: value for key, value in last.messages[1].items() if key != "name"}
    assert (step, first.reasoning) == (STEP | kept, THOUGHT)
    answer = {"role": "assistant", "content": "Four."}
    assert exported(store, "openai")[1]["messages"][1::2] == [
        {"role": "assistant", "tool_calls": [CALL], "weight": 0},
        answer,
    ]
    assert exported(store, "sft")[1]["prompt"][1].keys() == STEP.keys()


@pytest.mark.parametrize("name", ["anthropic", "responses/v1", "v1"])
def test_a_run_that_was_stored_with_its_blocks_is_read_as_plain_chat_and_replays(provider, store, name):
    graph = create_agent(own_model(name, thinking(provider)), [stock])
    with record(store) as recording:
        as_before = convert_to_openai_messages(graph.invoke({"messages": [ASKED]})["messages"][:-1])
    new = store.run(recording.run_ids[0])
    assert isinstance(as_before[1]["content"], list)
    calls = (*new.calls[:2], replace(new.calls[2], messages=tuple(as_before)))
    old = store.run(add(store, **vars(new) | {"calls": calls}).id)
    assert old.calls[2].messages == new.calls[2].messages
    assert replay(graph, old, store=store).drift == () and len(provider.requests) == 2


def test_a_stored_answer_that_only_thought_stays_a_message_of_its_own(store):
    prompt = (ASKED, {"role": "assistant", "content": SIGNED[:1]}, {"role": "assistant", "content": "Four."})
    (call,) = store.run(add(store, calls=(Call(new_id(), "a", "a", messages=prompt),)).id).calls
    assert [one["content"] for one in call.messages] == ["Any A7?", "", "Four."]


def test_a_providers_own_client_is_recorded_with_its_reasoning(provider, store):
    root = thinking(provider)
    use = {"type": "tool_use", "id": "call_1", "name": "stock", "input": {"sku": "A7"}}
    result = {"type": "tool_result", "tool_use_id": "call_1", "content": "4"}
    turns = [ASKED, {"role": "assistant", "content": [*SIGNED, use]}, {"role": "user", "content": [result]}]
    search = {"type": "web_search_call", "id": "ws_1", "status": "completed"}
    made = {"type": "function_call", "call_id": "call_1", **CALL["function"]}
    items = [
        ASKED,
        ENCRYPTED,
        search,
        made,
        {"type": "function_call_output", "call_id": "call_1", "output": "4"},
    ]

    def clerk(_):
        anthropic.Anthropic(base_url=root, api_key="key").messages.create(
            model="m", max_tokens=9, messages=turns
        )
        client = openai.OpenAI(base_url=provider.url, api_key="key")
        client.responses.create(model="m", input=items)
        client.chat.completions.create(model="m", messages=[ASKED, STEP, RESULT])

    extras = [{"thinking_blocks": SIGNED}, {"reasoning_items": [ENCRYPTED], "provider_blocks": [search]}, {}]
    wanted = [[ASKED, STEP | one, RESULT] for one in extras]
    assert [list(call.messages) for call in recorded(store, one_node(clerk)).calls] == wanted
    assert [plain_messages(one) for one in (turns, items, [ASKED, STEP, RESULT])] == wanted


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("ending", ["length", "content_filter"])
def test_an_incomplete_response_is_cut_off(provider, store, ending, is_streamed):
    body = responses.body(Reply("First, pack", ending, input_tokens=5, output_tokens=2), "m", "1")
    provider.answer = lambda request: wired(responses, body, request)
    own = own_model("responses/v1", provider.url.removesuffix("/v1"))
    ours = provider.agent("a", model="openai/responses/gpt-5")

    def clerk(_):
        for model in (own, ours):
            list(model.stream("Hi")) if is_streamed else model.invoke("Hi")
        reply = own.root_client.responses.create(model="m", input="Hi", stream=is_streamed)
        list(reply)

    assert [call.finish_reason for call in recorded(store, one_node(clerk)).calls] == [ending] * 3


@pytest.mark.parametrize("said", ["incomplete", "SAFETY", "refusal", "model_context_window_exceeded"])
def test_an_answer_that_was_stored_with_its_providers_word_for_cut_off_is_not_exported(store, said):
    calls = [
        Call(new_id(), "a", one, messages=(ASKED,), output=one, finish_reason=one) for one in (said, "stop")
    ]
    add(store, calls=tuple(calls))
    assert [row["completion"][0]["content"] for row in exported(store, "sft")] == ["stop"]


def pieces(kind):
    whole = [tool_call(key, "stock", {"sku": key}) for key in "AB"]
    halves = [
        part
        for one in whole
        for text in [one["function"]["arguments"]]
        for part in (tool_call(one["id"], "stock", text[:4]), {"function": {"arguments": text[4:]}})
    ]
    return {
        "one index": [one | {"index": 0} for one in whole],
        "one index, in parts": [one | {"index": 0} for one in halves],
        "no index, in parts": halves,
        "no id": [one | {"index": 0, "id": ""} for one in whole],
        "interleaved": [halves[i] | {"index": i // 2} for i in (0, 2, 1, 3)],
        "an id for each part": [one | {"index": i // 2, "id": str(i)} for i, one in enumerate(halves)],
    }[kind]


@pytest.mark.parametrize(
    "kind",
    ["one index", "one index, in parts", "no index, in parts", "no id", "interleaved", "an id for each part"],
)
def test_streamed_tool_calls_stay_apart(provider, store, kind):
    choices = [{"delta": {"role": "assistant", "tool_calls": [one]}} for one in pieces(kind)]
    choices.append({"delta": {}, "finish_reason": "tool_calls"})
    head = {"id": "1", "object": "chat.completion.chunk", "created": 0, "model": "m"}
    provider.answer = lambda _: as_events(head | {"choices": [{"index": 0, **one}]} for one in choices)

    def clerk(_):
        list(provider.agent("a").stream("Hi"))
        client = openai.OpenAI(base_url=provider.url, api_key="key")
        list(client.chat.completions.create(model="m", messages=[ASKED], stream=True))

    ours, theirs = recorded(store, one_node(clerk)).calls
    wanted = [{"name": "stock", "arguments": json.dumps({"sku": key})} for key in "AB"]
    assert [[one["function"] for one in call.tool_calls] for call in (ours, theirs)] == [wanted] * 2
    assert len({one["id"] for one in ours.tool_calls}) == 2


@pytest.mark.parametrize("model", [f"anthropic/{CLAUDE}", "deepseek/deepseek-chat", "openai/any"])
def test_a_developer_message_reaches_a_provider_that_has_no_such_role(provider, store, model):
    root = thinking(provider)
    agent = provider.agent(
        "a", model=model, api_base=root if "claude" in model else provider.url, api_key="key"
    )
    with record(store):
        agent.invoke([{"role": "developer", "content": "In Swedish."}, ASKED])
    assert "In Swedish." in str(provider.requests) and "developer" not in str(provider.requests)
    assert exported(store, "sft")[0]["prompt"][0] == {"role": "system", "content": "In Swedish."}


@pytest.mark.parametrize(("model", "sent"), [("openai/gpt-5", [None] * 2), ("openai/picky", [0, None, None])])
def test_a_judge_does_without_a_temperature_that_its_model_refuses(provider, model, sent):
    refusal = error(400, "Only the default value of 'temperature' is supported.")
    provider.answer = lambda request: refusal if "temperature" in request else full_marks(request)
    judge, run = (
        Judge(model, "Is it right?", api_base=provider.url),
        Run("1", "shop", Task("Hi"), output="Yes."),
    )
    judge.check()
    with cap(calls=2):
        assert [judge(run.task, run) for _ in range(2)] == [1, 1]
    assert [one.get("temperature") for one in provider.requests] == sent


def test_a_judge_keeps_its_temperature_though_its_model_refused_that_of_one_that_thinks(provider):
    refusal, run = error(400, "No temperature with thinking."), Run("1", "shop", Task("Hi"), output="Yes.")
    provider.answer = lambda one: refusal if {"temperature", "thinking"} <= one.keys() else full_marks(one)
    thinks = {"thinking": {"type": "enabled"}, "allowed_openai_params": ["thinking"]}
    for settings in (thinks, {}):
        Judge("hosted_vllm/m", "Is it right?", api_base=provider.url, **settings)(run.task, run)
    assert [one.get("temperature") for one in provider.requests] == [0, None, 0]


def test_a_temperature_that_the_user_chose_is_never_dropped(provider):
    with pytest.raises(InputError, match='refuses this "temperature"'):
        Judge("openai/gpt-5", "Is it right?", api_base=provider.url, temperature=0).check()
    provider.answer = lambda _: error(400, "No temperature, please.")
    with pytest.raises(CallError, match="No temperature"):
        provider.agent("a", temperature=0).invoke("Hi")
    assert len(provider.requests) == 1


def test_cached_tokens_have_their_own_prices(provider, store):
    written = {"ephemeral_5m_input_tokens": 300, "ephemeral_1h_input_tokens": 200}
    usage = {"input_tokens": 100, "output_tokens": 10, "cache_read_input_tokens": 40_000}
    usage |= {"cache_creation_input_tokens": 500, "cache_creation": written}
    of_claude = messages.body(Reply("Yes.", "stop"), CLAUDE, "1") | {"usage": usage}
    of_gpt = chat.body(Reply("Yes.", "stop", input_tokens=2000, output_tokens=10), "gpt-4o", "1")
    of_gpt["usage"]["prompt_tokens_details"] = {"cached_tokens": 1500}
    provider.answer = lambda request: (200, {}, of_claude if request["model"] == CLAUDE else of_gpt)
    root = provider.url.removesuffix("/v1")

    def clerk(_):
        own_model("anthropic", root).invoke("Hi")
        anthropic.Anthropic(base_url=root, api_key="key").messages.create(
            model=CLAUDE, max_tokens=9, messages=[ASKED]
        )
        provider.agent("a", model=f"anthropic/{CLAUDE}", api_base=root, api_key="key").invoke("Hi")
        (gpt := ChatOpenAI(model="gpt-4o", base_url=provider.url, api_key="key")).invoke("Hi")
        gpt.root_client.chat.completions.create(model="gpt-4o", messages=[ASKED])
        for _ in range(2):
            provider.agent("a", model="openai/gpt-4o").invoke("Hi")

    claude = (100 * 3 + 40_000 * 0.3 + 300 * 3.75 + 200 * 6 + 10 * 15) / 1e6
    gpt = (500 * 2.5 + 1500 * 1.25 + 10 * 10) / 1e6
    costs = [cost_of(call) for call in recorded(store, one_node(clerk)).calls]
    assert costs == pytest.approx([claude] * 3 + [gpt] * 4)
    on_the_page = overview(store, store.teams()[0]).agents.values()
    assert sum(agent.cost for agent in on_the_page) == pytest.approx(sum(costs))


def test_a_long_prompt_has_its_tiers_price():
    assert list_price("gemini/gemini-2.5-pro", 300_000, 1000) == pytest.approx(0.3 * 2.5 + 0.001 * 15)


def test_gemini_is_waited_for_as_it_asks_and_its_ids_are_short_in_files(provider, store, monkeypatch):
    monkeypatch.setattr("mapl_flow.models.api.client._back_off", lambda _: 0)
    wait = {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "0.4s"}
    signature = "c2ln" * 200
    parts = [
        {"functionCall": {"name": "stock", "args": {"sku": "A7"}}, "thoughtSignature": signature},
        {"text": "Four."},
    ]
    said = [
        {"candidates": [{"content": {"role": "model", "parts": [one]}, "finishReason": "STOP"}]}
        for one in parts
    ]
    counts = {"usageMetadata": {"promptTokenCount": 5, "candidatesTokenCount": 2, "totalTokenCount": 7}}
    busy = {"error": {"code": 429, "message": "Quota.", "status": "RESOURCE_EXHAUSTED", "details": [wait]}}
    answers = iter([(429, {}, busy), *((200, {}, one | counts) for one in said)])
    provider.answer = lambda _: next(answers)
    with record(store):
        single([provider.agent("a", model="gemini/gemini-2.5-pro", api_key="key", tools=[stock])]).invoke(
            "Any A7?"
        )
    assert provider.times[1] - provider.times[0] >= 0.4 and signature in str(provider.requests[2])
    _, step, result, _ = exported(store, "openai")[1]["messages"]
    assert step["tool_calls"][0]["id"] == result["tool_call_id"] and len(result["tool_call_id"]) <= 40
    assert signature not in str(exported(store, "sft"))


@pytest.mark.parametrize(
    ("logged", "answer", "score"),
    [
        ("明天上午送到", "明天下午送到", 5 / 6),
        ("あしたです", "あさです", 6 / 9),
        ("ไปบาน", "ไปงาน", 4 / 5),
        ("订单AB12已发", "订单AB13已发", 4 / 5),
        ("It ships today", "it ships tomorrow", 2 / 3),
    ],
)
def test_a_script_without_spaces_is_matched_by_its_characters(logged, answer, score):
    task = Task("Hi", {"logged": {"answer": logged, "tool_calls": []}})
    run = Run("1", "shop", task, calls=(Call("1", "a", "a", output=answer),))
    assert match(task, run).value == pytest.approx(score)


def test_a_later_call_is_the_request_and_the_reply_that_litellm_would_make(provider, store):
    settings = {"max_tokens": 9, "extra_headers": {"X-Desk": "1"}, "extra_body": {"k": 1}, "tools": [stock]}
    agent = provider.agent("a", model="openai/gpt-5", api_key="key", **settings)
    provider.answer = lambda _: {
        "content": "<think>Hm.</think>Yes.",
        "tool_calls": [CALL],
        "finish_reason": "stop",
    }
    with record(store):
        for text in ("One", "Two é"):
            agent.invoke(text)
    first, later = provider.requests
    assert later == first | {"messages": [{"role": "user", "content": "Two é"}]} and "max_tokens" not in later
    headers = [
        {k.lower(): v for k, v in one.items() if k.lower() != "content-length"} for one in provider.headers
    ]
    assert headers[0] == headers[1] and headers[1]["authorization"] == "Bearer key"
    calls = [run.calls[0] for run in store.runs()]
    (read,) = {(c.output, c.reasoning, c.finish_reason, str(c.tool_calls), c.cost) for c in calls}
    assert read[:3] == ("Yes.", "Hm.", "tool_calls") and read[-1] == pytest.approx((7 * 1.25 + 3 * 10) / 1e6)


def test_a_later_call_to_vllm_is_litellms_too_and_so_is_its_error(provider, monkeypatch):
    litellm, made = quiet_litellm(), []
    main = litellm.main.completion
    monkeypatch.setattr(litellm.main, "completion", lambda **given: made.append(1) or main(**given))
    agent = provider.agent("a", model="hosted_vllm/m", top_k=3, tools=[stock], max_retries=0)
    provider.answer = lambda _: {"content": "Yes.", "reasoning": "Hm.", "tool_calls": [CALL]}
    replies = []
    for key in ("one", "one", "two"):
        monkeypatch.setenv("HOSTED_VLLM_API_KEY", key)
        replies.append(agent.invoke("Hi").model_dump(exclude={"id"}))
    assert (replies[1], provider.requests[1], len(made)) == (replies[0], provider.requests[0], 2)
    assert [one["Authorization"] for one in provider.headers] == ["Bearer one"] * 2 + ["Bearer two"]
    provider.answer = lambda _: (400, {}, {"error": {"message": "No such adapter."}})
    with pytest.raises(MaplFlowError, match="No such adapter"):
        agent.invoke("Hi")
    assert len(provider.requests) == 4


def test_a_later_call_follows_a_change_to_the_environment_or_to_litellms_settings(provider, monkeypatch):
    litellm, agent = quiet_litellm(), provider.agent("a", api_key="key", top_p=0.5, max_retries=0)
    for project in ("one", "one", "two", "two"):
        monkeypatch.setenv("OPENAI_PROJECT_ID", project)
        agent.invoke("Hi")
    assert [one["OpenAI-Project"] for one in provider.headers] == ["one", "one", "two", "two"]
    monkeypatch.setattr(litellm.OpenAIConfig, "max_tokens", 7)
    monkeypatch.setattr(litellm, "drop_params", True)
    agent.invoke("Hi")
    assert provider.requests[-1]["max_tokens"] == 7
    refusal = 422, {}, {"error": {"message": json.dumps({"detail": [{"loc": ["body", "top_p"]}]})}}
    provider.answer = lambda request: refusal if "top_p" in request else "Yes."
    assert (agent.invoke("Hi").content, len(provider.requests)) == ("Yes.", 7)


def test_litellm_sees_each_call_once_an_app_has_hooked_into_it(provider, monkeypatch):
    litellm, seen, agent = quiet_litellm(), [], provider.agent("a")
    original, main = litellm.acompletion, litellm.main.completion
    monkeypatch.setattr(litellm.main, "completion", lambda **given: seen.append("made") or main(**given))
    for key in ("one", "one", "two"):
        monkeypatch.setenv("OPENAI_API_KEY", key)
        agent.invoke("Hi")
    assert [one["Authorization"] for one in provider.headers] == ["Bearer one"] * 2 + ["Bearer two"]
    assert seen == ["made"] * 2
    logger = litellm.integrations.custom_logger.CustomLogger()
    logger.log_pre_api_call = lambda *_, **__: seen.append("callback")
    with monkeypatch.context() as patch:
        patch.setattr(litellm, "input_callback", [logger])
        agent.invoke("Hi")
    monkeypatch.setattr(litellm, "acompletion", lambda **given: seen.append("traced") or original(**given))
    agent.invoke("Hi")
    assert seen[2:] == ["made", "callback", "traced", "made"]
