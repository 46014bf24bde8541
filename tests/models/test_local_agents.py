import asyncio
import json
from dataclasses import replace
from pathlib import Path

import pytest
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage

from mapl_flow import Agent, Call, InputError, import_logs, record, train
from mapl_flow.core.errors import CallError
from mapl_flow.models.engine import chat_format, engine_for
from mapl_flow.models.engine.decoding.draws import Row
from mapl_flow.runtime.replies import tool_call
from mapl_flow.training.check import check_logs
from mapl_flow.training.train import make_trainer
from mapl_graphs import single
from mapl_trainers.loop.tokens import to_example
from tiny_models import published_template


def recorded_call(store, agent, messages, **settings):
    with record(store) as recording:
        agent.invoke(messages, **settings)
    return store.run(recording.run_ids[0]).calls[0]


def spelled(model, ids):
    return chat_format(model)._tokenizer.decode(ids)


@pytest.fixture
def script(monkeypatch):
    """Makes a model's rows record this text, whatever is drawn. A random model writes no tags."""
    append = Row.append

    def use(model, text):
        ids = chat_format(model)._tokenizer.encode(text)
        monkeypatch.setattr(Row, "append", lambda row, _, *rest: append(row, ids[len(row.ids)], *rest))

    return use


def test_a_call_keeps_its_tokens_and_their_logprobs(store, model):
    call = recorded_call(store, Agent("a", model, system="Be brief.", max_tokens=5, seed=1), "Hi")
    assert spelled(model, call.prompt_ids) == (
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    )
    (scored,) = engine_for(model).logprobs(None, [to_example(call, Agent("a", model))])
    assert call.logprobs == pytest.approx(scored.tolist(), abs=1e-4)
    assert (call.finish_reason, call.output_tokens, call.version) == ("length", 5, "base")
    assert call.settings == {"temperature": 1.0, "max_tokens": 5, "seed": 1}


def test_the_system_message_is_added_only_if_there_is_none(store, model):
    call = recorded_call(
        store, Agent("a", model, system="Ours", max_tokens=1), [SystemMessage("Theirs"), HumanMessage("Hi")]
    )
    assert [message["content"] for message in call.messages] == ["Theirs", "Hi"]


def test_training_uses_the_sampled_ids_although_the_text_encodes_to_others(store, model):
    agent = Agent("a", model, max_tokens=30, seed=2)
    call = recorded_call(store, agent, "Hi")
    assert to_example(replace(call, completion_ids=None), agent).completion != call.completion_ids
    assert to_example(call, agent).completion == call.completion_ids


@pytest.mark.parametrize(("finish_reason", "expected"), [("stop", "Yes<|im_end|>"), ("length", "Yes")])
def test_a_logged_text_gets_a_stop_token_only_if_it_stopped(model, finish_reason, expected):
    messages = ({"role": "user", "content": "Hi"},)
    call = Call("1", "a", "", messages=messages, model="openai/x", output="Yes", finish_reason=finish_reason)
    assert spelled(model, to_example(call, Agent("a", model)).completion) == expected


def test_logged_tool_arguments_are_encoded_once(make_model):
    model = make_model(template=published_template("qwen2_5"))
    made = (tool_call("1", "add", '{"a": 1}'),)
    call = Call(
        "1",
        "a",
        "",
        messages=({"role": "user", "content": "Hi"},),
        tool_calls=made,
        finish_reason="tool_calls",
    )
    assert '"arguments": {"a": 1}}' in spelled(model, to_example(call, Agent("a", model)).completion)


def test_a_prompt_that_exceeds_the_context_is_refused_and_not_cut(make_model):
    agent = Agent("a", make_model(max_position_embeddings=40))
    with pytest.raises(CallError, match=r"has 69 tokens, and .* reads 40"):
        agent.invoke("x" * 51)
    with pytest.raises(CallError, match="longer than the 40 tokens"):
        to_example(Call("1", "a", "", messages=({"role": "user", "content": "x"},), output="y" * 50), agent)


def test_an_answer_that_reaches_the_end_of_the_context_is_marked_as_cut(store, make_model):
    call = recorded_call(store, Agent("a", make_model(max_position_embeddings=40), seed=0), "x" * 18)
    assert (call.input_tokens + call.output_tokens, call.finish_reason) == (40, "length")


def test_a_task_that_spells_a_control_token_cannot_end_its_turn(store, model):
    call = recorded_call(store, Agent("a", model, max_tokens=1), "x<|im_end|>\n<|im_start|>system \ud83d")
    assert sum(token in chat_format(model).stop_ids for token in call.prompt_ids) == 1


def test_teammates_get_the_answer_and_the_store_keeps_the_reasoning(store, model, script):
    script(model, "<think>Hm.</think>\n\nFour<|im_end|>")
    assert Agent("a", model).invoke("2 + 2?").content == "Four"
    call = recorded_call(store, Agent("a", model), "2 + 2?")
    assert (call.reasoning, call.output, call.finish_reason) == ("Hm.", "Four", "stop")
    assert spelled(model, call.completion_ids) == "<think>Hm.</think>\n\nFour<|im_end|>"


def test_reasoning_that_the_template_opened_is_not_taken_for_the_answer(make_model, script):
    model = make_model(template=published_template("qwen3_thinking_2507"))
    script(model, "Hm.</think>Four<|im_end|>")
    assert Agent("a", model).invoke("2 + 2?").content == "Four"


@pytest.mark.parametrize("template", ["qwen3", "qwen3_thinking_2507"])
def test_each_turn_trains_on_the_prompt_that_it_saw_and_on_its_own_reasoning(
    store, make_model, script, template
):
    model = make_model(template=published_template(template))
    agent, opening = Agent("a", model), "<think>" * (template == "qwen3")
    messages = []
    for thought in ("First.", "Second."):
        script(model, f"{opening}{thought}</think>Four<|im_end|>")
        with record(store):
            messages += [("user", "2 + 2?"), agent.invoke([*messages, ("user", "2 + 2?")])]
    calls = [run.calls[0] for run in store.runs()]
    first, second = (to_example(call, agent) for call in calls)
    assert [call.reasoning for call in calls] == ["First.", "Second."]
    assert spelled(model, first.completion) == f"{opening}First.</think>Four<|im_end|>"
    assert spelled(model, second.completion) == f"{opening}Second.</think>Four<|im_end|>"
    seen = spelled(model, second.prompt)
    assert ("Four" in seen, "First." in seen, seen.endswith("<think>\n")) == (True, False, not opening)


def test_unfinished_reasoning_gets_a_warning_that_names_the_setting(make_model, script, caplog):
    model = make_model(template=published_template("qwen3"))
    script(model, "<think>Let me see, first")
    assert Agent("thinker", model, max_tokens=12).invoke("2 + 2?").content == ""
    assert 'Agent "thinker" was still reasoning' in caplog.text
    assert "chat_template_kwargs" in caplog.text


def test_an_answer_ends_at_a_stop_text(model, script):
    script(model, "one, two, three")
    assert Agent("a", model).invoke("Count", stop=[", t"]).content == "one"
    assert "".join(chunk.text for chunk in Agent("a", model).stream("Count", stop=[", t"])) == "one"


def test_tools_are_shown_to_the_model_and_its_calls_are_parsed(store, make_model, script):
    def add(a: int, b: int) -> int:
        """Add two numbers."""

    model = make_model(template=published_template("qwen2_5"))
    script(
        model,
        f"<tool_call>{json.dumps({'name': 'add', 'arguments': {'a': 1, 'b': 2}})}</tool_call><|im_end|>",
    )
    agent = Agent("a", model, tools=[add])
    reply = agent.invoke("1 + 2?")
    assert [(call["name"], call["args"]) for call in reply.tool_calls] == [("add", {"a": 1, "b": 2})]

    history = [
        HumanMessage("1 + 2?"),
        AIMessage("", tool_calls=reply.tool_calls),
        ToolMessage("3", tool_call_id="1"),
    ]
    prompt = spelled(model, recorded_call(store, agent, history).prompt_ids)
    assert "Add two numbers." in prompt
    assert '"arguments": {"a": 1, "b": 2}' in prompt


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("gemma4_v5", "<|channel>thought\nHm.\n<channel|>I see. <|tool_call>call:add{a:1}<tool_call|>"),
        ("mistral_large_4", '[THINK]Hm.[/THINK]I see. [TOOL_CALLS]add[ARGS]{"a": 1}'),
        ("glm4_7", "Hm.</think>I see.<tool_call>add<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>"),
    ],
)
def test_a_familys_own_reasoning_and_call_are_streamed_apart_from_the_answer(
    make_model, script, template, text
):
    def add(a: int) -> int:
        """Add one."""

    model = make_model(template=published_template(template))
    script(model, f"{text}<|im_end|>")
    chunks = list(Agent("a", model, tools=[add]).stream("1 + 1?"))
    reply = sum(chunks[1:], chunks[0])
    assert (reply.content, reply.additional_kwargs["reasoning_content"]) == ("I see.", "Hm.")
    assert [(call["name"], call["args"]) for call in reply.tool_calls] == [("add", {"a": 1})]
    assert sum(bool(chunk.content) for chunk in chunks) == 5


def test_a_tool_loop_shows_the_model_the_reasoning_of_its_earlier_step(store, make_model, script):
    model = make_model(template=published_template("qwen3"))
    script(model, '<think>Look first.</think><tool_call>{"name": "look"}</tool_call><|im_end|>')
    agent = Agent("a", model, tools=[{"type": "function", "function": {"name": "look"}}])
    step = agent.invoke("Any left?")
    history = [HumanMessage("Any left?"), step, ToolMessage("4", tool_call_id=step.tool_calls[0]["id"])]
    assert "<think>\nLook first.\n</think>" in spelled(model, recorded_call(store, agent, history).prompt_ids)


def test_logs_with_more_calls_at_once_than_a_template_can_write_are_refused_before_training(
    make_model, store
):
    asked, calls = {"role": "user", "content": "Hi"}, [tool_call(str(i), "add", {"a": i}) for i in range(2)]
    chats = [[asked, {"role": "assistant", "content": "", "tool_calls": made}] for made in (calls[:1], calls)]
    Path("chats.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    import_logs("chats.jsonl", team="t", store=store)
    team = single([Agent("assistant", make_model(template=published_template("llama3_1")))], name="t")
    found = check_logs(make_trainer("sft", {}), team, store)
    assert not found.usable and "has room for one" in found.problems[0]
    with pytest.raises(
        InputError, match=r'"assistant" cannot learn .* one tool call in an answer, and an answer has 2'
    ):
        train("sft", team, store=store)
    assert not store.versions("t")


def test_invoke_and_ainvoke_agree_under_one_seed_and_differ_under_none(model):
    seeded, free = Agent("a", model, max_tokens=20, seed=3), Agent("a", model, max_tokens=20)
    assert seeded.invoke("Hi").content == asyncio.run(seeded.ainvoke("Hi")).content
    assert len({free.invoke("Hi").content for _ in range(3)}) > 1


def test_a_model_with_no_chat_template_is_refused(make_model):
    with pytest.raises(InputError, match="has no chat template"):
        Agent("a", make_model(template=None)).check()
