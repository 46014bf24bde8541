"""routing as a cascade."""

import asyncio
from pathlib import Path

import pytest
from langgraph.checkpoint.memory import InMemorySaver

from mapl_flow import InputError, record, replay
from mapl_flow.core.errors import AccessError
from mapl_graphs import routing
from provider import error

NAMES = "abcd"


@pytest.fixture
def agents(provider):
    """A task lists what each agent says, with commas between. At "!" its call fails."""

    def answer(request):
        name, task = (message["content"] for message in (request["messages"][0], request["messages"][-1]))
        said = task.split(",")[NAMES.index(name)]
        return error(401) if said == "!" else said and f"{name} thinks. The answer is {said}"

    provider.answer = answer
    return [provider.agent(name, system=name) for name in NAMES]


def asked(provider):
    return "".join(sorted(request["messages"][0]["content"] for request in provider.requests))


@pytest.mark.parametrize(
    ("task", "calls", "chosen"),
    [
        ("1,1.,2,3", "ab", "b"),
        ("1,2,1,3", "abc", "c"),
        ("1,2,3,4", "abcd", "d"),
        (",,3,4", "abcd", "d"),
        ("!,2,2,4", "abc", "c"),
        ("1,2,3,!", "abcd", "c"),
        ("1,2,3,", "abcd", "c"),
    ],
)
def test_agents_are_asked_in_order_until_two_agree(agents, provider, task, calls, chosen):
    result = routing(agents, cascade=True).invoke(task)
    assert (asked(provider), result["output"][0]) == (calls, chosen)


def test_the_run_fails_only_if_every_agent_does(agents):
    with pytest.raises(AccessError, match="Every proposer failed"):
        routing(agents, cascade=True).invoke("!,!,!,!")


def stated(task, answer):
    return int(answer[-1]) / 10


async def stated_later(task, answer):
    return stated(task, answer)


@pytest.mark.parametrize("confidence", [stated, stated_later])
@pytest.mark.parametrize(
    ("task", "agree", "chosen"),
    [("7,9,9,9", None, "a"), ("6,8,9,9", None, "b"), ("1,1,1,1", 2, "d"), ("8,1,8,9", 2, "c")],
)
def test_an_answer_below_the_threshold_does_not_count(agents, confidence, task, agree, chosen):
    team = routing(agents, cascade=True, agree=agree, confidence=confidence, threshold=0.7)
    for result in (team.invoke(task), asyncio.run(team.ainvoke(task))):
        assert (result["output"][0], list(result["outputs"])[-1]) == (chosen, chosen)


def test_a_confidence_must_be_a_number(agents):
    with pytest.raises(InputError, match="A confidence"):
        routing(agents, cascade=True, confidence=lambda *_: "high").invoke("1,2,3,4")


def test_a_thread_forgets_who_agreed_in_the_turn_before(agents):
    team, config = (
        routing(agents, cascade=True, checkpointer=InMemorySaver()),
        {"configurable": {"thread_id": "1"}},
    )
    assert [team.invoke(task, config)["output"][0] for task in ("1,1,2,3", "1,2,3,4")] == ["b", "d"]


def test_a_replay_escalates_when_an_answer_is_changed(agents, store):
    team = routing(agents, cascade=True)
    with record(store) as recording:
        team.invoke("1,1,2,3")
    assert replay(team, recording.run_ids[0], replace={"a": "The answer is 2"}).output[0] == "c"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"agree": 2}, 'needs "cascade: true"'),
        ({"cascade": True, "explore": 0.1}, "A cascade does not use it"),
        ({"cascade": True, "agree": 4}, "needs at least 5 agents"),
        ({"cascade": True, "agree": 1}, "would always do"),
        ({"cascade": True, "agree": "two"}, "whole number"),
        ({"cascade": True, "threshold": 0.9}, 'needs the option "confidence"'),
        ({"cascade": True, "confidence": len}, "def confidence"),
        ({"cascade": True, "confidence": stated, "threshold": "high"}, "Give a number"),
    ],
)
def test_unsuitable_options_are_refused(agents, options, message):
    with pytest.raises(InputError, match=message):
        routing(agents, **options)


def test_the_report_sets_reward_and_cost_beside_each_agent_alone(cli, agents, provider):
    Path("own.py").write_text(
        "def right(task, run):\n    return run.output.endswith('9')\n"
        "def sure(task, answer):\n    return int(answer[-1])\n"
    )
    Path("team.yaml").write_text(
        f"structure: routing\nmodel: openai/test-model\napi_base: {provider.url}\nreward: own.py:right\n"
        "options: {cascade: true, confidence: 'own.py:sure', threshold: 5}\n"
        "output_cost_per_token: 0\nagents:\n"
        "  a: {system: a, input_cost_per_token: 0.001}\n  b: {system: b, input_cost_per_token: 0.01}\n"
    )
    Path("tasks.jsonl").write_text(
        "".join(f'{{"input": "{task}"}}\n' for task in ("9,9", "9,8", "1,9", "2,9"))
    )
    large, small, both = cli("report", "team.yaml", "--tasks", "tasks.jsonl", "--json").json["teams"]
    assert [(one["label"], one["mean"]) for one in (large, small, both)] == [
        ("b alone", 0.75),
        ("a alone", 0.5),
        ("base", 1),
    ]
    assert both["cost"] == pytest.approx(0.6 * large["cost"])
    assert both["measures"] == {"asked/a": 1, "asked/b": 0.5}
