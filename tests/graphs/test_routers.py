"""The learned router, its measures, and off-policy estimates."""

import json
import math
import random
from dataclasses import replace
from statistics import fmean

import numpy as np
import pytest
from langgraph.graph import START, StateGraph

from mapl_flow import (
    InputError,
    Task,
    Team,
    choose,
    evaluate,
    evaluate_router,
)
from mapl_graphs import routing
from mapl_graphs.encoders import SENTENCES, encoder_for
from mapl_graphs.routers.decisions import Decision
from mapl_graphs.routers.estimators import effective_size, estimates
from mapl_graphs.routers.learned import LearnedRouter
from mapl_graphs.routers.measures import routing_measures
from routed_teams import MU, P, decision, log, right, specialists, tasks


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
    monkeypatch.setattr("mapl_graphs.routers.ridge._PENALTIES_OF_MANY", np.ones(1))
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
