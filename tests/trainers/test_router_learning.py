"""Doubly robust credit, and training a router and its proposers."""

import itertools
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import torch

from letter_task import LETTERS
from mapl_flow import (
    Agent,
    InputError,
    Store,
    Task,
    evaluate,
    evaluate_router,
    load_team,
    record,
    replay,
    train,
)
from mapl_flow.jobs.rollouts import Rollouts
from mapl_graphs import parallel, routing
from mapl_graphs.routers.decisions import Decision
from mapl_graphs.routers.estimators import doubly_robust
from mapl_graphs.routers.learned import LearnedRouter
from mapl_trainers.cofi.routing_credit import (
    doubly_robust_advantages,
    marginal_contributions,
    marginal_credit,
    own_values,
    reward_baselines,
    winner_take_all,
)
from provider import error
from routed_teams import MU, P, decision, log, right, specialists, tasks
from toy_task import Steps, StopAfter, weights

WORDS = {"encoder": "words", "progress": False}


def deltas(chosen, reward, mu):
    without = [np.delete(P, i) / (1 - P[i]) for i in range(3)]
    return marginal_contributions(doubly_robust(decision(chosen, reward), mu), P, without)


def proposed(texts, chosen, reward):
    return Decision(Task("x"), dict(zip("abc", texts, strict=True)), tuple(P), "abc"[chosen], reward)


def own(texts, chosen, reward, mu=MU):
    return np.array(
        [*own_values(proposed(texts, chosen, reward), mu, np.full(3, 0.5), np.full(3, 0.3)).values()]
    )


def test_the_default_credit_has_its_hand_worked_values():
    assert own("xyz", 1, 1) == pytest.approx([0.05, 0.77, -0.06])
    # The first two share s = 1 and p = 0.8.
    assert own("yyz", 1, 1) == pytest.approx([0.68, 0.72, -0.06])


@pytest.mark.parametrize("mu", [MU, np.array([-3.0, 9.0, 0.0])])
def test_its_mean_is_each_proposals_probability_times_its_own_advantage_whatever_is_predicted(mu):
    mean = sum(P[j] * own("xyz", j, reward, mu) for j, reward in enumerate([1, 0, 1]))
    assert mean == pytest.approx(P * (np.array([1, 0, 1]) - 0.3))


def test_its_baselines_come_from_the_tasks_other_runs_and_from_earlier_rewards():
    recent = [0.2, 0.6]
    assert reward_baselines(np.array([0.5, 0.1]), recent) == pytest.approx([0.4, 0.2])
    first, other = proposed("xyz", 1, 1), proposed("xyz", 0, 0)
    found = doubly_robust_advantages([first, other], [MU, np.full(3, 0.5)], recent)[0]
    assert found == pytest.approx({"a": 0.05, "b": 0.67, "c": -0.06})
    # With no other run, m is the mean of the earlier rewards, 0.4, and b is 0.3.
    assert doubly_robust_advantages([first], [MU], recent) == [
        pytest.approx({"a": 0.1, "b": 0.7, "c": -0.04})
    ]
    assert doubly_robust_advantages([decision(1, 1)], [MU], recent) == [pytest.approx({"b": 0.7})]


def test_the_marginal_credit_has_its_hand_worked_values():
    values = doubly_robust(decision(1, 1), MU)
    assert (values.tolist(), P @ values) == (pytest.approx([0.6, 2.4, 0.2]), pytest.approx(1.06))
    assert deltas(1, 1, MU) == pytest.approx([-0.46, 0.574286, -0.215], abs=1e-6)


@pytest.mark.parametrize("mu", [MU, np.array([-3.0, 9.0, 0.0])])
def test_its_mean_over_the_routers_choice_is_the_same_whatever_is_predicted(mu):
    mean = sum(P[j] * deltas(j, reward, mu) for j, reward in enumerate([1, 0, 1]))
    assert mean == pytest.approx([0.3, -0.3, 0.075])


def test_the_expected_marginal_gradient_is_the_teams_and_winner_take_alls_is_not():
    """The predictor's weights are random, and it reads each proposal and whether the others agree with it."""
    task, texts, truth = Task("x"), ["red", "sky blue"], np.array([[1, 0.2], [0, 0.7], [0.4, 0.9]])
    router = LearnedRouter(tuple("abc"), True, "words", tau=0.7, epsilon=0.1)
    width = router._features(task, {"a": ""}).shape[1]
    router = replace(router, weights=np.random.default_rng(0).normal(0, 0.5, (6, width)))
    logits = torch.tensor([[0.3, -0.2], [1.0, 0.0], [-0.5, 0.4]], dtype=torch.float64, requires_grad=True)
    value, objectives = 0, {"robust": 0, "winner": 0}
    for said in itertools.product(range(2), repeat=3):
        options = {name: texts[i] for name, i in zip("abc", said, strict=True)}
        logprobs, p = logits.log_softmax(dim=1)[range(3), said], router.route(task, options)
        chance, rewards = logprobs.sum().exp(), truth[range(3), said]
        value = value + chance * float(p @ rewards)
        for j, name in enumerate("abc"):
            seen = Decision(task, options, tuple(p), name, rewards[j])
            rules = {
                "robust": marginal_credit(seen, router, unseen=False),
                "winner": winner_take_all(seen),
            }
            for rule, credit in rules.items():
                ascent = sum(float(own) * logprobs["abc".index(agent)] for agent, own in credit.items())
                objectives[rule] = objectives[rule] + chance.item() * float(p[j]) * ascent
    true, robust, winner = (
        torch.autograd.grad(x, logits, retain_graph=True)[0] for x in (value, *objectives.values())
    )
    torch.testing.assert_close(robust, true, rtol=0, atol=1e-12)
    assert (winner - true).norm() > 0.05 * true.norm()


@pytest.mark.parametrize("propose", [True, False])
def test_a_team_of_api_models_improves_from_its_logs_with_no_call(provider, store, propose):
    team = specialists(provider, propose=propose, explore=0.2)
    log(team, store)
    provider.requests.clear()
    version = train("cofi", team, **WORDS)
    assert (provider.requests, len(version.runs)) == ([], 40)
    assert {name: artifact.kind for name, artifact in version.artifacts.items()} == {"router": "router"}

    estimate = evaluate_router(team, progress=False)
    assert (estimate.router, estimate.n, estimate.seen, provider.requests) == ("v1", 40, 40, [])
    assert estimate.mean == pytest.approx(1, abs=0.1) and estimate.difference.ci95[0] > 0.2
    result = evaluate(team, tasks(range(50, 55)), version=version, progress=False)
    assert result.mean == 1
    assert replay(team, result.runs[0]).drift == ()

    # It explores in live runs alone.
    with record(store) as recording:
        team.with_version(version).invoke("sum number 99")
    (choice,) = (call for call in store.run(recording.run_ids[0]).calls if call.kind == "choice")
    assert choice.settings["probabilities"] == pytest.approx([0.9, 0.1])
    assert choice.settings["values"][0] > choice.settings["values"][1]


def test_cost_weight_trades_reward_for_money(provider, store):
    team = specialists(
        provider, prices=(1e-3, 1e-5), reward=lambda _, run: 1.0 if run.output == "sum" else 0.9
    )
    log(team, store, 15)
    for cost_weight, chosen, cost in ((5, "sum", 0.01), (20, "poem", 0.0001)):
        version = train("cofi", team, cost_weight=cost_weight, **WORDS)
        assert team.with_version(version).invoke("new")["output"] == chosen
        assert evaluate_router(team, version, progress=False).cost == pytest.approx(cost)
    with pytest.raises(InputError, match="saves nothing"):
        train("cofi", specialists(provider, propose=True), cost_weight=1, **WORDS)


def test_logs_that_never_explored_get_a_message_and_no_number(provider, store):
    team = specialists(provider, router=lambda *_: {"sum": 1})
    with pytest.raises(InputError, match="no live run: use"):
        evaluate_router(team, "uniform")
    log(team, store, 6)
    with pytest.raises(InputError, match=r'In 12 of 12 runs, "poem" would choose.*"explore"'):
        evaluate_router(team, "poem")
    with pytest.raises(InputError, match=r'12 had no chance of another choice.*"explore"'):
        train("cofi", team, **WORDS)
    with pytest.raises(
        InputError, match=r'no learned router in "v7".*\(none yet\), uniform, an agent \(sum, poem\)'
    ):
        evaluate_router(team, "v7")
    assert evaluate_router(team, "sum", progress=False).mean == pytest.approx(0.5, abs=0.05)

    timid = specialists(provider, name="timid", router=lambda *_: {"sum": 1}, explore=0.02)
    log(timid, store, 6)
    with pytest.raises(InputError, match="so seldom chose"):
        evaluate_router(timid, "poem")
    plain = parallel(list(team.agents.values()), name="plain", reward=right)
    log(plain, store, 1)
    with pytest.raises(InputError, match=r"no run with a reward and the probabilities.*2 did not make"):
        evaluate_router(plain, "uniform")


def test_a_missing_price_and_a_constant_reward_make_no_version(provider):
    team = routing([provider.agent("a"), provider.agent("b")], propose=False, reward=lambda *_: 0)
    with pytest.raises(InputError, match="needs each agent's price"):
        train("cofi", team, tasks=["x"], cost_weight=1, **WORDS)
    assert len(provider.requests) == 4
    with pytest.raises(InputError, match="All 4 runs have the reward 0"):
        train("cofi", team, tasks=["x"], steps=1, warmup=0, **WORDS)


def test_a_learned_router_takes_the_place_of_an_agent_that_picks(provider, store):
    team = specialists(provider, router=provider.agent("router"))
    steps = Steps()
    version = train("cofi", team, tasks=tasks(range(8)), steps=3, samples=2, warmup=2, hooks=[steps], **WORDS)
    assert team.with_version(version).invoke("poem number 99") == {
        "output": "poem",
        "outputs": {"poem": "poem"},
    }
    assert (len(provider.requests), list(version.artifacts)) == ((2 + 3) * 8 + 1, ["(router)"])
    assert steps.metrics[-1]["brier"] < 0.2

    agents = [team.agents["sum"], team.agents["poem"]]
    with pytest.raises(InputError, match="knows nothing of new"):
        routing([*agents, provider.agent("new")]).with_version(version)
    with pytest.raises(InputError, match='needs the structure "routing"'):
        parallel(agents).with_version(version)
    (version.artifacts["(router)"].path / "weights.npy").write_bytes(b"")
    with pytest.raises(InputError, match="router of version v1 cannot be read"):
        team.with_version(version)
    (version.artifacts["(router)"].path / "router.json").write_text('{"format": 2}')
    with pytest.raises(InputError, match="router of version v1 was written by a newer"):
        team.with_version(version)


def test_the_commands_train_estimate_and_report(cli, provider):
    provider.answer = lambda request: request["messages"][0]["content"]
    Path("reward.py").write_text("def right(task, run):\n    return run.output == task.fields['category']\n")
    Path("team.yaml").write_text(
        f"structure: routing\nmodel: openai/test-model\napi_base: {provider.url}\nreward: reward.py:right\n"
        "agents:\n  sum: {system: sum}\n  poem: {system: poem}\n"
    )
    rows = [f"{task.input},{task.fields['category']}" for task in tasks(range(20))]
    Path("tasks.csv").write_text("\n".join(["input,category", *rows]))
    assert cli("run", "team.yaml", "--tasks", "tasks.csv", "--limit", 32, "--seed", 1).code == 0
    assert list(cli("train", "cofi", "team.yaml", "--encoder", "words", "--json").json["artifacts"]) == [
        "router"
    ]
    assert "doubly robust less logged" in cli("eval-router", "team.yaml").out
    assert cli("eval-router", "team.yaml", "--router", "uniform", "--json").json["effective_n"] == 32

    base, trained = cli("report", "team.yaml", "--tasks", "tasks.csv", "--skip", 32, "--json").json["teams"]
    assert (base["measures"]["oracle"], base["measures"]["specialization"]) == (1, pytest.approx(0))
    assert (trained["measures"]["regret"], trained["measures"]["specialization"]) == (0, pytest.approx(1))
    assert load_team("team.yaml", version="v1").invoke("poem")["output"] == "poem"


def test_a_reports_accuracy_counts_the_runs_that_the_chosen_agent_failed(cli, provider):
    provider.answer = lambda request: error(400) if request["messages"][0]["content"] == "small" else "ok"
    Path("reward.py").write_text("def right(task, run):\n    return run.output == 'ok'\n")
    Path("team.yaml").write_text(
        f"structure: routing\nmodel: openai/test-model\napi_base: {provider.url}\nreward: reward.py:right\n"
        "options: {propose: false}\nagents:\n  small: {system: small}\n  big: {system: big}\n"
    )
    Path("tasks.txt").write_text("\n".join("abcdefgh"))
    (base,) = cli("report", "team.yaml", "--tasks", "tasks.txt", "--version", "base", "--json").json["teams"]
    assert 0 < base["measures"]["accuracy"] == 1 - base["failed"] / 8 < 1


FAST = {"learning_rate": 0.01, "kl": 0, **WORDS}


def proposers(make_model, **options):
    agents = [Agent(name, make_model(letters=LETTERS), max_tokens=1) for name in ("one", "two")]
    return routing(agents, name="toy", reward=lambda _, run: float(run.output.isdigit()), **options)


def shares_of_digits(team, version):
    runs = evaluate(team, ["1"], version=version, samples=24, progress=False).runs
    return [fmean(run.outputs[name].isdigit() for run in runs) for name in team.agents]


def test_every_proposer_learns_though_one_reward_is_seen(make_model):
    team, steps = proposers(make_model), Steps()
    version = train("cofi", team, tasks=["1"], steps=5, samples=12, warmup=2, hooks=[steps], **FAST)
    assert min(shares_of_digits(team, version)) > max(shares_of_digits(team, "base")) + 0.2
    assert {"accuracy", "oracle", "regret", "brier", "entropy"} <= steps.metrics[-1].keys()


def test_an_unchosen_agents_credit_follows_the_predicted_reward_of_its_proposal():
    def chose_a(task, a, b):
        return Decision(Task(str(task)), {"a": a, "b": b}, (0.5, 0.5), "a", float(a == "good"))

    log = [chose_a(i, ["good", "poor"][i % 2], "other") for i in range(20)]
    router = LearnedRouter(("a", "b"), True, "words", tau=1, epsilon=0.05).fitted(log)
    good, poor = (marginal_credit(chose_a(99, "so so", b), router, unseen=False) for b in ("good", "poor"))
    assert good["b"] > poor["b"] + 0.2


@pytest.mark.parametrize(("credit", "learn"), [(None, 2), ("marginal", 2), ("winner-take-all", 1)])
def test_only_winner_take_all_passes_over_an_agent_that_was_not_chosen(make_model, credit, learn):
    team, steps = proposers(make_model), Steps()
    team.reward = lambda _, run: 1.0 + sum(map(ord, run.output)) / 100
    train("cofi", team, tasks=["1"], steps=1, samples=1, credit=credit, warmup=4, hooks=[steps], **FAST)
    assert sum(steps.metrics[0][f"grad_norm/{name}"] > 0 for name in team.agents) == learn


def test_logs_in_which_no_task_repeats_train_the_router_and_the_proposers(make_model, store):
    team = proposers(make_model)
    list(Rollouts(team, [Task(f"{i:o}", {"row": i}) for i in range(16)], store, "live", seed=0))
    assert set(train("cofi", team, steps=2, **FAST).artifacts) == {"router", "one", "two"}
    assert set(train("cofi", team, router_only=True, **FAST).artifacts) == {"router"}


def test_a_resumed_training_of_a_router_equals_an_unbroken_one(make_model, store):
    team, settings = proposers(make_model), {"tasks": ["1", "2"], "steps": 4, "warmup": 1, **FAST}
    unbroken = train("cofi", team, store=Store("other.db"), **settings)
    with pytest.raises(KeyboardInterrupt):
        train("cofi", team, hooks=[StopAfter(2)], **settings)
    resumed = train("cofi", team, resume=True, **settings)
    routers = [team.with_version(one).learned.weights.tolist() for one in (resumed, unbroken)]
    adapters = [weights(replace(one, artifacts={"one": one.artifacts["one"]})) for one in (resumed, unbroken)]
    assert routers[0] == routers[1] and adapters[0] == adapters[1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tau": 0}, '"tau" cannot be.*above 0'),
        ({"epsilon": [0.1, 2]}, "up to 1"),
        ({"encoder": "bert", "tasks": ["1"]}, 'no encoder "bert"'),
        ({"encoder": "local/.", "tasks": ["1"]}, "Cannot load the encoder"),
        ({"credit": "shared", "router_only": True}, "trains no router"),
        ({}, "has 0 logged runs with a random choice"),
    ],
)
def test_unsuitable_settings_are_refused_before_any_call(provider, settings, message):
    with pytest.raises(InputError, match=message):
        train("cofi", specialists(provider), **settings)
    assert not provider.requests
