"""cofi on teams that do not route: credit through replay."""

from typing import TypedDict

import pytest
from langgraph.graph import START, StateGraph

from letter_task import LETTERS, assert_learned, cases
from mapl_flow import Agent, InputError, Run, Store, Task, Team, train
from mapl_flow.jobs.rollouts import Rollouts
from mapl_graphs import sequential
from mapl_trainers.cofi.advantages import centred
from mapl_trainers.cofi.leave_one_out import LeftOut
from toy_task import Steps, StopAfter, weights

FAST = {"learning_rate": 0.01, "kl": 0, "progress": False}


class State(TypedDict):
    input: str
    low: str
    up: str
    rider: str


@pytest.fixture(scope="module")
def model(make_model):
    return make_model(letters=LETTERS)


def own_graph(model, reward=cases, on_answers=lambda state: None):
    """The rider reads both answers, and adds nothing."""
    agents = {name: Agent(name, model, max_tokens=1) for name in ("low", "up", "rider")}

    def ride(state):
        on_answers(state)
        return {"rider": agents["rider"].invoke(state["low"] + state["up"]).text}

    graph = StateGraph(State).add_node("read", ride)
    for name in ("low", "up"):
        graph.add_node(
            f"ask {name}", lambda state, name=name: {name: agents[name].invoke(state["input"]).text}
        )
        graph.add_edge(START, f"ask {name}")
    graph.add_edge(["ask low", "ask up"], "read")
    return Team(
        graph.compile(), name="toy", agents=list(agents.values()), reward=reward, input="input", output="low"
    )


def digits(task, run):
    return run.outputs["low"].isdigit() + 2 * run.outputs["up"].isdigit()


def test_credits_are_centred_within_a_task_and_left_as_they_are_if_it_has_one_run():
    runs = [Run(name, "t", Task(name[0]), seed=i) for i, name in enumerate(["x1", "x2", "y", "z1", "z2"])]
    credits = {"x1": {"a": 1, "b": 2}, "x2": {"a": 4, "b": 2}, "y": {"a": 5}, "z1": {"a": 7}, "z2": {"a": 7}}
    found = {episode.run.id: episode.advantages for episode in centred(runs, credits)}
    assert found == {"x1": {"a": -3, "b": 0}, "x2": {"a": 3, "b": 0}, "y": {"a": 5}}


def test_an_agents_credit_is_its_own_part_of_the_reward(model, store):
    team, left_out = own_graph(model, digits), LeftOut(store, "empty", 1)
    runs = list(Rollouts(team, [Task("1")], store, "rollout", 8, seed=0))
    assert len({run.reward for run in runs}) > 2
    assert left_out.credits(team, runs, list(team.agents)) == {
        run.id: {"low": run.reward % 2, "up": run.reward // 2 * 2, "rider": 0} for run in runs
    }
    assert 0 < left_out.calls <= 16


def test_the_workers_of_a_users_graph_learn_and_the_free_rider_is_left_alone(model, store):
    team, steps = own_graph(model), Steps()
    version = train("cofi", team, tasks=["1"], steps=7, samples=12, hooks=[steps], **FAST)
    assert_learned(team, version)
    assert {step.get("grad_norm/rider", 0) for step in steps.metrics} == {0}
    assert {store.run(run).origin for run in version.runs} == {"rollout"}


def test_the_shared_reward_moves_the_free_rider_and_makes_no_replay(model, store):
    steps = Steps()
    train(
        "cofi",
        own_graph(model, digits),
        tasks=["1"],
        steps=1,
        samples=8,
        credit="shared",
        hooks=[steps],
        **FAST,
    )
    assert steps.metrics[0]["grad_norm/rider"] > 0
    assert not list(store.runs(origin="counterfactual"))


def test_logs_in_which_no_task_repeats_can_be_learned_from_and_each_run_is_replayed_once(model, store):
    team = own_graph(model, digits)
    with pytest.raises(InputError, match="no logged runs that cofi can learn from"):
        train("cofi", team, **FAST)
    list(Rollouts(team, [Task(text) for text in ("0", "1", "2", "3", "a", "b")], store, "live", seed=0))
    with pytest.raises(InputError, match=r"nothing to learn from.*run each several times"):
        train("cofi", team, credit="shared", **FAST)
    version = train("cofi", team, **FAST)
    assert (version.steps, len(list(store.runs(origin="counterfactual")))) == (4, 18)


def test_an_agent_that_the_graph_cannot_do_without_learns_from_the_shared_reward(model, caplog):
    def parse(state):
        if state["low"] == "":
            raise ValueError("cannot parse")

    steps = Steps()
    train("cofi", own_graph(model, digits, parse), tasks=["1"], steps=1, samples=8, hooks=[steps], **FAST)
    assert steps.metrics[0]["grad_norm/low"] > 0
    assert '"low" got no credit of its own' in caplog.text and "cannot parse" in caplog.text
    assert '"up" got no credit' not in caplog.text


def test_learners_that_add_nothing_are_told_so(model):
    team = own_graph(model, digits)
    team.agents = {"rider": team.agents["rider"]}
    with pytest.raises(InputError, match="no agent that can learn made a difference"):
        train("cofi", team, tasks=["1"], steps=1, samples=8, credit="leave-one-out", **FAST)


def test_a_replay_of_a_rollout_samples_as_the_rollout_did(model, store):
    team = sequential([Agent(name, model, max_tokens=2, top_k=1) for name in ("low", "up")], reward=digits)
    train("cofi", team, tasks=["1"], steps=1, samples=8, credit="leave-one-out", **FAST)
    replays = list(store.runs(origin="counterfactual"))
    redrawn = [(run, call) for run in replays for call in run.calls if not call.answered_by]
    assert redrawn
    for run, call in redrawn:
        assert "top_k" not in call.settings and call.seed == store.run(run.source).calls[-1].seed


def test_with_the_resample_baseline_a_resumed_training_equals_an_unbroken_one(model):
    team, settings = own_graph(model, digits), {"tasks": ["1"], "steps": 2, "baseline": "resample", **FAST}
    unbroken = train("cofi", team, store=Store("other.db"), **settings)
    with pytest.raises(KeyboardInterrupt):
        train("cofi", team, hooks=[StopAfter(1)], **settings)
    assert weights(train("cofi", team, resume=True, **settings)) == weights(unbroken)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"credit": "doubly-robust"}, 'needs the structure "routing"'),
        ({"baseline": "emty"}, 'Did you mean "empty"'),
    ],
)
def test_unsuitable_settings_are_refused(model, settings, message):
    with pytest.raises(InputError, match=message):
        train("cofi", own_graph(model), tasks=["1"], **settings)
