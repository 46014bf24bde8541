"""The tokens that an agent trains on, for an answer with reasoning that was logged as text."""

import json
from pathlib import Path

import pytest

from mapl_flow import Agent, import_logs, record
from mapl_flow.models.engine import chat_format
from mapl_trainers.loop.tokens import to_example
from tiny_models import published_template

THOUGHT = "<think>Hm.</think>Four"
NO_THINKING = {"enable_thinking": False}


@pytest.fixture
def logged(store, provider):
    def call(answer):
        provider.answer = lambda _: answer
        with record(store) as recording:
            provider.agent("a").invoke("2 + 2?")
        return store.run(recording.run_ids[0]).calls[0]

    return call


@pytest.fixture
def taught(make_model):
    """The turn as text, with "|" where the prompt ends and the tokens that are trained on begin."""

    def turn(call, template, template_kwargs=None):
        model = make_model(template=published_template(template))
        example = to_example(call, Agent("a", model, chat_template_kwargs=template_kwargs or {}))
        prompt, completion = map(chat_format(model).decode, (example.prompt, example.completion))
        assert "2 + 2?" in prompt and "Hm" not in prompt
        return f"{prompt.rpartition('assistant')[2].lstrip()}|{completion}"

    return turn


def test_reasoning_is_trained_on_once_wherever_it_was_logged(store, logged, taught):
    answers = [{"content": THOUGHT}, {"content": "Four", "reasoning_content": "Hm."}]
    chats = [[{"role": "user", "content": "2 + 2?"}, {"role": "assistant", **answer}] for answer in answers]
    Path("chats.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    import_logs("chats.jsonl", store=store)
    calls = [run.calls[0] for run in store.runs()] + [logged(answer) for answer in answers]
    assert [taught(call, "qwen3") for call in calls] == ["|<think>\nHm.\n</think>\n\nFour"] * 4


@pytest.mark.parametrize(
    ("template", "template_kwargs", "turn"),
    [
        ("qwen3_thinking_2507", None, "<think>\n|Hm.\n</think>\n\nFour"),
        # This one opens the tag in a new turn, and writes no reasoning in a past one.
        ("olmo3_think", None, "<think>|Hm.\n</think>\n\nFour"),
        ("qwen3", NO_THINKING, "<think>\n\n</think>\n\n|Four"),
        ("qwen2_5", None, "|Four"),
    ],
)
def test_only_an_agent_that_reasons_is_taught_the_reasoning(logged, taught, template, template_kwargs, turn):
    assert taught(logged(THOUGHT), template, template_kwargs) == turn


@pytest.mark.parametrize(
    ("template", "turn"), [("qwen3", "|<think>\nHm, so"), ("olmo3_think", "<think>|Hm, so")]
)
def test_reasoning_that_was_cut_off_is_not_taught_as_ended(logged, taught, template, turn):
    assert taught(logged({"content": "<think>Hm, so", "finish_reason": "length"}), template) == turn
