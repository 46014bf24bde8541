"""Doubly robust credit, the learned router, and off-policy estimates."""

import itertools
import json
import math
import random
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import torch
from langgraph.graph import START, StateGraph

from letter_task import LETTERS
from mapl_flow import (
    Agent,
    InputError,
    Store,
    Task,
    Team,
    choose,
    evaluate,
    evaluate_router,
    load_team,
    record,
    replay,
    train,
)
from mapl_flow.evaluation.routers.estimators import doubly_robust, effective_size, estimates
from mapl_flow.evaluation.routers.measures import routing_measures
from mapl_flow.jobs.rollouts import Rollouts
from mapl_flow.models.encoders import SENTENCES, encoder_for
from mapl_flow.teams.structures.router.decisions import Decision
from mapl_flow.teams.structures.router.learned import LearnedRouter
from mapl_graphs import parallel, routing
from mapl_trainers.cofi.routing_credit import doubly_robust_credit, marginal_contributions, winner_take_all
from toy_task import Steps, StopAfter, weights

P, MU = np.array([0.5, 0.3, 0.2]), np.array([0.6, 0.4, 0.2])
WORDS = {"encoder": "words", "progress": False}


def decision(chosen, reward, probabilities=P, task=None, **more):
    return Decision(
        task or Task("x"), dict.fromkeys("abc"), tuple(probabilities), "abc"[chosen], reward, **more
    )


def deltas(chosen, reward, mu):
    without = [np.delete(P, i) / (1 - P[i]) for i in range(3)]
    return marginal_contributions(doubly_robust(decision(chosen, reward), mu), P, without)


def test_doubly_robust_credit_has_its_hand_worked_values():
    values = doubly_robust(decision(1, 1), MU)
    assert (values.tolist(), P @ values) == (pytest.approx([0.6, 2.4, 0.2]), pytest.approx(1.06))
    assert deltas(1, 1, MU) == pytest.approx([-0.46, 0.574286, -0.215], abs=1e-6)


@pytest.mark.parametrize("mu", [MU, np.array([-3.0, 9.0, 0.0])])
def test_its_mean_over_the_routers_choice_is_the_same_whatever_is_predicted(mu):
    mean = sum(P[j] * deltas(j, reward, mu) for j, reward in enumerate([1, 0, 1]))
    assert mean == pytest.approx([0.3, -0.3, 0.075])


def test_the_expected_doubly_robust_gradient_is_the_teams_and_winner_take_alls_is_not():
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
                "robust": doubly_robust_credit(seen, router, unseen=False),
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


def test_the_router_mixes_a_softmax_with_a_uniform_draw_and_at_tau_0_takes_the_best():
    router, options = LearnedRouter(tuple("ab"), False, "words"), dict.fromkeys("ab")
    soft = replace(router, tau=0.5, epsilon=0.1).probabilities(options, np.array([math.log(3) / 2, 0]))
    assert soft == pytest.approx([0.725, 0.275])
    assert router.probabilities(options, np.array([0.2, 0.3])).tolist() == [0, 1]
    assert router.route(Task("x"), options).tolist() == [0.5, 0.5]


def test_the_measures_have_their_hand_worked_values():
    def of(kind, chosen, reward, probabilities):
        return decision(chosen, reward, probabilities, Task("x", {"kind": kind}), values=(0.5, 0.9, 0))

    apart = routing_measures([of("sum", 0, 1, (1, 0, 0)), of("poem", 1, 0, (0, 1, 0))], [1, 0.5], "kind")
    assert apart == pytest.approx(
        {
            "accuracy": 0.5,
            "oracle": 0.75,
            "regret": 0.25,
            "brier": 0.53,
            "entropy": math.log(2),
            "specialization": 1,
        }
        | {"share/a": 0.5, "share/b": 0.5, "share/c": 0}
    )
    alike = routing_measures([of("sum", 0, 1, P), of("poem", 1, 0, P)], None, "kind")
    assert (alike["specialization"], "oracle" in alike) == (pytest.approx(0, abs=1e-9), False)


def test_the_estimators_have_their_hand_worked_values():
    log = [decision(0, 1, task=Task("x")), decision(1, 0, task=Task("y")), decision(2, 1, task=Task("z"))]
    found = estimates(log, [np.array([0, 0.6, 0.4])] * 3, [MU] * 3)
    # The weights are 0, 2 and 2, and the predictor says 0.32.
    expected = {
        "direct": 0.32,
        "inverse_propensity": 2 / 3,
        "self_normalized": 0.5,
        "doubly_robust": 0.32 + 0.8 / 3,
    }
    assert {name: found[name].mean for name in expected} == pytest.approx(expected)
    assert effective_size(np.array([0.0, 2, 2])) == 2


def test_logs_in_which_every_run_passed_leave_room_for_doubt_within_0_and_1():
    log = [decision(i % 3, 1.0, task=Task(str(i))) for i in range(30)]
    found = dict(estimates(log, [np.array([0, 0, 1.0])] * 30, [np.ones(3)] * 30))
    # Ten of the runs made that router's choice.
    assert found["doubly_robust"].ci95 == pytest.approx((0.025 ** (1 / 10), 1))
    assert found["logged"].ci95 == pytest.approx((0.025 ** (1 / 30), 1))
    assert found.pop("difference").ci95[0] < 0
    assert all(0 <= one.ci95[0] < one.ci95[1] <= 1 for one in found.values())


def test_over_200_logs_the_doubly_robust_interval_covers_the_truth_and_errs_less(shared_data):
    """On GSM8K's real solutions. The predictor is wrong, and each question is asked twice."""
    lines = (shared_data / "gsm8k" / "example_model_solutions.jsonl").read_text().splitlines()
    models = ("6b_finetuning", "6b_verification", "175b_verification")
    correct = np.array([[json.loads(line)[model]["is_correct"] for model in models] for line in lines], float)
    tasks, rng, target = (
        [Task(str(i)) for i in range(len(lines))],
        np.random.default_rng(0),
        np.array([0, 0.1, 0.9]),
    )
    truth, found = (correct @ target).mean(), []
    for _ in range(200):
        asked = zip(rng.integers(len(tasks), size=80).repeat(2), rng.choice(3, 160, p=P), strict=True)
        log = [decision(j, correct[i, j], task=tasks[i]) for i, j in asked]
        found.append(estimates(log, [target] * 160, [np.array([0.4, 0.4, 0.45])] * 160))
    robust, weighted = ([one[name] for one in found] for name in ("doubly_robust", "inverse_propensity"))
    assert 0.9 <= fmean(one.ci95[0] <= truth <= one.ci95[1] for one in robust) < 1
    assert fmean((one.mean - truth) ** 2 for one in robust) < fmean(
        (one.mean - truth) ** 2 for one in weighted
    )


def test_at_one_penalty_a_prediction_for_an_unseen_task_does_not_depend_on_its_reward(monkeypatch):
    monkeypatch.setattr("mapl_flow.teams.structures.router.ridge._PENALTIES_OF_MANY", np.ones(1))
    rng = random.Random(0)
    log = [decision(rng.randrange(3), rng.random(), task=Task(f"task {i % 12}")) for i in range(40)]
    other = [replace(one, reward=one.reward + 5 * (one.task == log[0].task)) for one in log]
    first, second = (LearnedRouter(tuple("abc"), False, "words").fitted(one) for one in (log, other))
    asked = (log[0].task, log[0].options)
    assert first.values(*asked, unseen=True) == pytest.approx(second.values(*asked, unseen=True), abs=1e-12)
    assert first.values(*asked) != pytest.approx(second.values(*asked), abs=1e-12)


def test_an_agent_that_was_given_the_easy_tasks_does_not_look_like_the_best():
    rng, log = random.Random(0), []
    rewards, chances = {"easy": (0.9, 0.95), "hard": (0.2, 0.6)}, {"easy": (0.95, 0.05), "hard": (0.05, 0.95)}
    for i, kind in enumerate(["easy", "hard"] * 150):
        (j,) = rng.choices(range(2), chances[kind])
        log.append(
            Decision(Task(f"{kind} {i}"), dict.fromkeys("ab"), chances[kind], "ab"[j], rewards[kind][j])
        )
    router = LearnedRouter(("a", "b"), False, "words").fitted(log)
    assert router.route(Task("hard one"), dict.fromkeys("ab")).tolist() == [0, 1]


@pytest.mark.real_model
def test_sentence_embeddings_carry_a_router_over_to_words_that_it_never_saw():
    seen = {"a": ["bake bread", "roast a chicken", "boil pasta", "fry eggs", "grill fish", "make a cake"]}
    seen["b"] = [
        "book a flight",
        "find a hotel",
        "get a visa",
        "visit Rome",
        "take a train",
        "pack for a trip",
    ]
    log = [
        Decision(Task(f"How do I {text}?"), dict.fromkeys("ab"), (0.5, 0.5), chosen, float(chosen == right))
        for right, texts in seen.items()
        for text in texts
        for chosen in "ab"
    ]
    router = LearnedRouter(("a", "b"), False, SENTENCES).fitted(log)
    chosen = [
        router.route(Task(text), dict.fromkeys("ab")).argmax() for text in ("Soup recipes", "Cheap airlines")
    ]
    assert chosen == [0, 1]
    assert np.linalg.norm(encoder_for(SENTENCES)("long \ud800 text " * 900)) == pytest.approx(1)


def tasks(numbers):
    return [Task(f"{kind} number {i}", {"category": kind}) for i in numbers for kind in ("sum", "poem")]


def right(task, run):
    return float(run.output == task.fields["category"])


def specialists(provider, prices=(1e-6, 1e-6), **options):
    provider.answer = lambda request: request["messages"][0]["content"]
    agents = [
        provider.agent(kind, system=kind, input_cost_per_token=price, output_cost_per_token=price)
        for kind, price in zip(("sum", "poem"), prices, strict=True)
    ]
    return routing(agents, **{"name": "desk", "reward": right, "propose": False, **options})


def log(team, store, count=20):
    return list(Rollouts(team, tasks(range(count)), store, "live", seed=0))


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


def test_runs_from_before_an_agent_joined_say_nothing_of_it(provider, store):
    team = specialists(provider)
    log(team, store, 1)
    larger = routing([*team.agents.values(), provider.agent("new")], name="desk", propose=False)
    with pytest.raises(InputError, match="2 chose among other agents"):
        evaluate_router(larger, "new")
    with pytest.raises(InputError, match='no version "v9"'):
        evaluate_router(team, "sum", logged_by="v9")


def test_an_evaluation_does_not_explore_whatever_the_router(provider):
    team = specialists(provider, router=lambda task, _: {task.fields["category"]: 1}, explore=1)
    assert evaluate(team, tasks(range(4)), progress=False).mean == 1


def test_a_missing_price_and_a_constant_reward_make_no_version(provider):
    team = routing([provider.agent("a"), provider.agent("b")], propose=False, reward=lambda *_: 0)
    with pytest.raises(InputError, match="needs each agent's price"):
        train("cofi", team, tasks=["x"], cost_weight=1, **WORDS)
    assert len(provider.requests) == 4
    with pytest.raises(InputError, match="All 4 runs have the reward 0"):
        train("cofi", team, tasks=["x"], steps=1, warmup=0, **WORDS)


def test_a_choice_in_a_graph_of_your_own_is_evaluated_against_a_function(store):
    graph = StateGraph(dict).add_node("pick", lambda _: {"output": choose(["sum", "poem"], name="desk")})
    team = Team(
        graph.add_edge(START, "pick").compile(),
        name="own",
        reward=right,
        input=lambda task: {"input": task.input},
        output="output",
    )
    log(team, store)
    result = evaluate_router(
        team, lambda task, _: {task.fields["category"]: 1}, choice="desk", progress=False
    )
    assert result.estimates["self_normalized"].mean == 1
    assert result.logged.mean < 0.75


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
    good, poor = (
        doubly_robust_credit(chose_a(99, "so so", b), router, unseen=False) for b in ("good", "poor")
    )
    assert good["b"] > poor["b"] + 0.2


@pytest.mark.parametrize(("credit", "learn"), [("doubly-robust", 2), ("winner-take-all", 1)])
def test_only_doubly_robust_credit_reaches_an_agent_that_was_not_chosen(make_model, credit, learn):
    team, steps = proposers(make_model), Steps()
    team.reward = lambda _, run: 1.0 + (run.output == "b")
    train("cofi", team, tasks=["1"], steps=1, samples=1, credit=credit, warmup=0, hooks=[steps], **FAST)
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
