"""cofi on teams that do not route: swap credit, and choosing a credit from the graph."""

import logging
from statistics import fmean
from typing import TypedDict

import pytest
from langgraph.graph import START, StateGraph

from letter_task import FAST, LETTERS, assert_learned, team_of
from mapl_flow import Agent, InputError, Judge, Task, Team, train
from mapl_flow.core.failures import floored
from mapl_flow.jobs.rollouts import Rollouts
from mapl_graphs import discussion, parallel, sequential, single
from mapl_trainers.cofi.choice import choose_credit
from mapl_trainers.cofi.swap import Swapped
from toy_task import Steps


@pytest.fixture(scope="module")
def model(make_model):
    return make_model(letters=LETTERS)


def sampled(team, store, samples=4):
    return floored(list(Rollouts(team, [Task("1")], store, "rollout", samples, seed=0)))


def worth(text):
    return sum(map(ord, text))


def product(task, run):
    return worth(run.outputs["low"]) * worth(run.outputs["up"])


def test_an_answers_credit_is_its_mean_reward_beside_each_runs_teammates(model, store):
    team = team_of(model, reward=product)
    runs = sampled(team, store)
    low, up = ([worth(run.outputs[name]) for run in runs] for name in ("low", "up"))
    assert min(len(set(low)), len(set(up))) > 1
    assert Swapped(store).credits(team, runs, ["low", "up"]) == {
        run.id: {"low": low[g] * fmean(up), "up": fmean(low) * up[g]} for g, run in enumerate(runs)
    }
    assert len(list(store.runs())) == 4


def test_a_mix_has_its_own_output_and_the_calls_as_they_were_made_and_is_scored_once(model, store):
    seen = []

    def reward(task, run):
        seen.append(
            (run.output, *((call.agent, call.completion_ids, call.finish_reason) for call in run.calls))
        )
        assert run.output == "\n\n".join(run.outputs.values())
        assert {call.agent: call.output for call in run.calls} == run.outputs
        return sum(call.completion_ids[0] for call in run.calls)

    team = team_of(model, reward=reward)
    runs = sampled(team, store)
    credits = Swapped(store).credits(team, runs, ["low"])
    tokens = [next(call.completion_ids[0] for call in run.calls if call.agent == "low") for run in runs]
    assert len({credits[run.id]["low"] - token for run, token in zip(runs, tokens, strict=True)}) == 1
    assert len(set(seen[4:])) == len(seen[4:]) > 0


class State(TypedDict):
    input: str
    low: str
    up: str
    record: str


def own_graph(model, join):
    agents = [Agent(name, model, max_tokens=1) for name in ("low", "up")]
    graph = StateGraph(State).add_node("join", lambda state: {"record": join(state["low"], state["up"])})
    for agent in agents:
        graph.add_node(
            f"ask {agent.name}", lambda state, one=agent: {one.name: one.invoke(state["input"]).text}
        )
        graph.add_edge(START, f"ask {agent.name}")
    graph.add_edge(["ask low", "ask up"], "join")
    return Team(
        graph.compile(), agents=agents, reward=lambda _, run: int(run.output), input="input", output="record"
    )


def test_a_mix_goes_through_the_users_own_code_and_gets_the_floor_if_that_refuses_it(model, store):
    team = own_graph(model, lambda low, up: str(1 + int(low) + worth(up)))
    runs = sampled(team, store, 8)
    assert {run.status for run in runs} == {"ok", "failed"}
    low, up = (
        [call.output for run in runs for call in run.calls if call.agent == name] for name in ("low", "up")
    )
    credits = Swapped(store).credits(team, runs, ["low", "up"])
    expected = [1 + int(text) + fmean(map(worth, up)) if text.isdigit() else 0 for text in low]
    assert [credits[run.id]["low"] for run in runs] == pytest.approx(expected)


def test_where_a_mix_has_no_reward_the_shared_one_is_used_and_that_is_said(model, store, caplog):
    team, swapped = team_of(model, reward=product), Swapped(store)
    runs = sampled(team, store)
    team.reward = lambda *_: 1 / 0
    assert swapped.credits(team, runs, ["low"]) == {run.id: {"low": run.reward} for run in runs}
    swapped.warn()
    assert 'In 4 of 4 runs "low" learned from the shared reward' in caplog.text and "division" in caplog.text


@pytest.mark.parametrize(
    ("make", "samples", "judged", "credit"),
    [
        (parallel, 2, False, "swap"),
        (parallel, 2, True, "shared"),
        (parallel, 1, False, "leave-one-out"),
        (lambda agents, **more: parallel(agents, aggregator="c", **more), 2, False, "leave-one-out"),
        (sequential, 2, False, "shared"),
        (lambda agents, **more: sequential(agents[:2], **more), 2, False, "shared"),
        (discussion, 2, False, "shared"),
        (lambda agents, **more: single(agents[:1], **more), 2, False, "shared"),
    ],
)
def test_the_credit_is_chosen_by_who_reads_the_answers(model, store, make, samples, judged, credit):
    team = make([Agent(name, model, max_tokens=1) for name in "abc"], reward=lambda *_: 1)
    reward = Judge("openai/unused", "Is it right?") if judged else team.reward
    assert choose_credit(sampled(team, store, samples), team.agents, reward)[0] == credit


def test_a_parallel_team_learns_by_swap_and_is_told_so(model, store, caplog):
    caplog.set_level(logging.INFO, "mapl_trainers")
    team, steps = team_of(model), Steps()
    version = train("cofi", team, tasks=["1"], steps=7, samples=12, kl=0, hooks=[steps], **FAST)
    assert caplog.text.count("The credit is swap, as no model reads") == 1
    assert (steps.metrics[0]["rule/swap"], len(list(store.runs()))) == (1, 7 * 12)
    assert_learned(team, version)


def test_swap_learns_from_logs_too(model, store):
    team, steps = team_of(model, reward=product), Steps()
    list(Rollouts(team, [Task("1")], store, "live", 4, seed=0))
    train("cofi", team, hooks=[steps], **FAST)
    assert all(step["rule/swap"] and step["grad_norm/low"] for step in steps.metrics)


def test_a_baseline_asks_for_leave_one_out_and_swap_is_refused_in_a_chain(model):
    steps, size = Steps(), {"tasks": ["1"], "steps": 1, **FAST}
    train("cofi", team_of(model, reward=product), baseline="resample", hooks=[steps], **size)
    assert "rule/leave-one-out" in steps.metrics[0]
    with pytest.raises(InputError, match="swap does not suit this team, as later calls depend"):
        train("cofi", team_of(model, structure=sequential), credit="swap", **size)
