import asyncio
import sys
import threading

import numpy as np
import pytest
from langgraph.checkpoint.memory import InMemorySaver

from mapl_flow import InputError, Task, record, replay
from mapl_flow.core.errors import AccessError, CallError
from mapl_flow.runtime.choose import draw
from mapl_graphs import routing
from provider import error


@pytest.fixture
def agents(provider):
    provider.answer = lambda request: f"{request['messages'][0]['content']}!"
    return [provider.agent(name, system=name.upper()) for name in ("left", "right")]


@pytest.fixture
def draws(monkeypatch):
    seen = []

    def watched(name, options, probabilities, count):
        seen.append((name, dict(zip(options, probabilities, strict=True))))
        return draw(name, options, probabilities, count)

    monkeypatch.setattr(sys.modules["mapl_graphs.routing"], "draw", watched)
    return seen


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("propose", "options"),
    [(True, {"left": "LEFT!", "right": "RIGHT!"}), (False, {"left": None, "right": None})],
)
def test_a_router_is_given_the_task_and_any_proposals(agents, is_async, propose, options):
    seen = []

    def router(task, options):
        seen.append((task, options))
        return np.array([0.0, 1.0])

    async def arouter(task, options):
        await asyncio.sleep(0)
        return router(task, options)

    team, task = routing(agents, router=arouter if is_async else router, propose=propose), Task("x", {"k": 1})
    assert team.invoke(task)["output"] == asyncio.run(team.ainvoke(task))["output"] == "RIGHT!"
    assert seen == [(task, options)] * 2


@pytest.mark.parametrize(
    ("options", "left"),
    [
        ({}, 0.5),
        ({"router": lambda *_: [0.25, 0.75]}, 0.25),
        ({"router": lambda *_: [0.33, 0.66]}, 1 / 3),
        ({"router": lambda *_: {"right": 1}, "explore": 0.1}, 0.05),
    ],
)
def test_the_choice_is_drawn_with_the_routers_probabilities(agents, draws, options, left):
    routing(agents, **options).invoke("x")
    assert draws == [("router", pytest.approx({"left": left, "right": 1 - left}))]


@pytest.mark.parametrize("propose", [True, False])
@pytest.mark.parametrize(("reply", "left"), [("Left.", 1), ("left or right", 0.5), ("", 0.5)])
def test_an_agent_picks_and_an_unreadable_pick_is_uniform(provider, agents, draws, propose, reply, left):
    asked = []
    others = provider.answer

    def answer(request):
        if len(request["messages"]) > 1:
            return others(request)
        asked.append(request["messages"][0]["content"])
        return reply

    provider.answer = answer
    result = routing(agents, router=provider.agent("router"), propose=propose).invoke("x")
    assert draws == [("router", {"left": left, "right": 1 - left})]
    assert result["output"] in (["LEFT!"] if left == 1 else ["LEFT!", "RIGHT!"])
    assert ("Answer from right:\nRIGHT!" if propose else "- left: LEFT\n- right: RIGHT") in asked[0]
    assert len(provider.requests) == (3 if propose else 2)


def test_an_agent_chosen_in_an_earlier_turn_is_not_in_this_turns_outputs(agents):
    seen = []

    def router(task, options):
        seen.append(dict(options))
        return {task.input: 1}

    team = routing(agents, router=router, propose=False, checkpointer=InMemorySaver())
    thread = {"configurable": {"thread_id": "1"}}
    team.invoke("left", thread)
    assert team.invoke("right", thread) == {"output": "RIGHT!", "outputs": {"right": "RIGHT!"}}
    assert seen[1] == {"left": None, "right": None}


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ("left", "Give a probability for each of left, right"),
        (None, "Give a probability for each"),
        ([1.0], "Give a probability for each"),
        ({"lef": 1}, 'cannot be chosen. Did you mean "left"'),
        ([2, 3], "add up to 1"),
        ([-1, 2], "0 or more"),
        ([float("nan"), 1], "finite number"),
        (["1", 0], "finite number"),
    ],
)
def test_what_is_not_a_distribution_is_refused(provider, agents, returned, message):
    with pytest.raises(InputError, match=message):
        routing(agents, router=lambda *_: returned, propose=False).invoke("x")
    assert not provider.requests


@pytest.mark.parametrize(
    ("router", "expected"),
    [
        (lambda *_: [0.2, 0.5, 0.3], [0.41, 0.59]),
        (lambda *_: {"down": 1}, [0.5, 0.5]),
        (lambda _, options: [1, 0] if list(options) == ["left", "right"] else None, [0.95, 0.05]),
    ],
)
@pytest.mark.parametrize("fault", [500, 404, "time-out"])
def test_a_proposer_that_fails_is_left_out_and_the_logged_probabilities_are_those_used(
    provider, store, caplog, router, expected, fault
):
    ended = threading.Event()

    def answer(request):
        if request["messages"][0]["content"] != "down":
            return "fine"
        return (ended.wait(20), "late")[1] if fault == "time-out" else error(fault)

    provider.answer = answer
    down = provider.agent("down", system="down", max_retries=0, timeout=0.2 if fault == "time-out" else 60)
    team = routing([provider.agent("left"), down, provider.agent("right")], router=router, explore=0.1)
    with record(store) as recording:
        assert team.invoke("x") == {"output": "fine", "outputs": {"left": "fine", "right": "fine"}}
    ended.set()
    run = store.run(recording.run_ids[0])
    assert run.calls[-1].settings == {"options": ["left", "right"], "probabilities": pytest.approx(expected)}
    assert 'Agent "down" is left out' in caplog.text

    again = replay(team, run)
    assert (again.status, again.drift, {call.answered_by for call in again.calls}) == ("ok", (), {"log"})


@pytest.mark.parametrize(("status", "kind"), [(400, CallError), (401, AccessError)])
def test_a_run_fails_if_every_proposer_does(provider, agents, status, kind):
    provider.answer = lambda _: error(status, "broken")
    with pytest.raises(kind, match=r'Every proposer failed. The first, "left".*broken'):
        routing(agents).invoke("x")


def test_an_agent_that_picks_is_not_offered_a_proposer_that_failed(provider, agents):
    others = provider.answer
    provider.answer = lambda r: error(400) if r["messages"][0]["content"] == "LEFT" else others(r)
    assert routing(agents, router=provider.agent("picker")).invoke("x")["output"] == "RIGHT!"
    assert "left" not in provider.requests[-1]["messages"][-1]["content"]
