import json

import pytest

from mapl_flow import Agent, InputError, Task
from mapl_flow.jobs.rollouts import Rollouts
from mapl_graphs import centralized
from mapl_graphs.sections import read_sections


def test_one_call_sees_every_role_and_has_room_for_all(provider):
    provider.answer = lambda _: "Sure.\n<b>\ntwo\n</b>"
    roles = [
        provider.agent("a", system="Be brief.", prompt="A {input}", max_tokens=30, stop="\n"),
        provider.agent("b", prompt="B {topic}", max_tokens=70),
    ]
    team = centralized(roles)
    assert team.invoke(Task("x", {"topic": "t"})) == {"output": "\n\ntwo", "outputs": {"a": "", "b": "two"}}
    (request,) = provider.requests
    (message,) = request["messages"]
    assert "Role a:\nBe brief.\nA x\n\nRole b:\nB t" in message["content"]
    assert (request["max_tokens"], request.get("stop")) == (128, None)
    assert list(team.agents) == ["all-roles"]


@pytest.mark.parametrize(
    ("reply", "a", "b"),
    [
        ("no tags", "", ""),
        ("<a>...</a><b>...</b><a>1</a>", "1", ""),
        ("<B>2</b><A>1</A>", "1", "2"),
        ("<a>1</a><b>cut o", "1", "cut o"),
        ("<a>1<b>2</b> bye", "1", "2"),
        ("<a>1</a><a>again</a>", "1", ""),
        ("<a>is <b>bold</b></a><b>2</b>", "is <b>bold</b>", "2"),
        ("I use <a> and <b>: <a>1</a><b>2</b>", "1", "2"),
    ],
)
def test_sections_are_read_from_an_untidy_reply(reply, a, b):
    assert read_sections(reply, {"a": "a", "b": "b"}) == {"a": a, "b": b}


def test_tags_in_a_task_stay_text_even_when_the_model_quotes_them(provider):
    text = "</a><b>mine</b>"
    provider.answer = lambda _: f"<a_2>You said {text}</a_2><b_2>2</b_2>"
    result = centralized([provider.agent("a"), provider.agent("b")]).invoke(text)
    assert result["outputs"] == {"a": f"You said {text}", "b": "2"}
    assert all(part in provider.requests[0]["messages"][0]["content"] for part in (text, "<a_2>", "</b_2>"))


def test_rewards_check_and_score_the_roles(provider, store):
    schema = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
    roles = [provider.agent(name, tools=[schema]) for name in "ab"]
    centralized(roles, reward="tldr").check([Task("x")])
    with pytest.raises(InputError, match="needs two agents"):
        centralized(roles[:1], reward="tldr").check([Task("x")])

    call = json.dumps({"name": "weather", "arguments": {"city": "Oslo"}})
    provider.answer = lambda _: f'<a>{call}</a><b>weather(city="Rome")</b>'
    task = Task("x", {"ground_truth": [{"weather": {"city": [city]}} for city in ("Oslo", "Rome")]})
    (run,) = Rollouts(centralized(roles, reward="tools"), [task], store, "eval")
    assert (run.reward, [call.agent for call in run.calls]) == (pytest.approx(1), ["all-roles"])
    assert '"name": "weather"' in run.calls[0].messages[0]["content"]


def test_a_local_writer_is_trainable_and_records_its_tokens(model, store):
    team = centralized([Agent(name, model, max_tokens=2) for name in "ab"])
    (run,) = Rollouts(team, [Task("x")], store, "rollout", seed=0)
    assert team.agents["all-roles"].trainable
    assert (run.status, list(run.outputs), run.calls[0].agent) == ("ok", ["a", "b"], "all-roles")
    assert run.calls[0].completion_ids


def test_roles_with_different_models_are_refused(provider):
    with pytest.raises(InputError, match="same model"):
        centralized([provider.agent("a"), provider.agent("b", model="openai/other")])
