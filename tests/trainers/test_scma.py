"""SCMA's training: constrained replies, and the penalty."""

import re
from itertools import combinations, product
from pathlib import Path
from statistics import fmean

import pytest
import torch

from engines import assert_same, gradient, random_adapter
from mapl_flow import Agent, InputError, Task, Team, evaluate, read_tasks, train
from mapl_flow.jobs.rollouts import Rollouts
from mapl_flow.models.engine import engine_for
from mapl_flow.models.engine.number_lists import NumberTokens
from mapl_graphs import parallel, scma, single
from mapl_graphs.reasoners.chain import chain_in
from mapl_trainers.loop.tokens import to_example
from mapl_trainers.scma import penalized, waste
from provider import error
from toy_task import Steps

FAST = {"tasks": ["1"], "learning_rate": 0.01, "progress": False}


@pytest.fixture(scope="module")
def model(make_model):
    """Ċ is a line break."""
    return make_model(letters="0123456789,aĊ")


def test_the_penalty_has_its_hand_worked_values():
    assert waste([10, 20, 30], [5, 3, 1]) == 160
    assert penalized([1, 1], [160, 80], 0.1, 1) == pytest.approx([0.90, 0.95])
    # A wrong run gains nothing by being short, and does not set the scale by being long.
    assert penalized([0, 0, 1, 1], [0, 900, 40, 80], 0.1, 1) == pytest.approx([-0.1, -0.1, 0.95, 0.9])
    assert penalized([1, 1, 0], [0, 0, 5], 0.1, 1) == [1, 1, -0.1]


@pytest.mark.parametrize("form", [{"most": 11}, {"most": 5, "count": 3}])
def test_the_constraint_allows_every_valid_list_and_nothing_else(form):
    pieces = [*"0123456789,", "10", "12", "01", ",1"]
    tokens, found, begun = NumberTokens({piece: i for i, piece in enumerate(pieces)}, [99]), set(), {"": ()}
    while begun:
        text, ids = begun.popitem()
        for token in tokens.after(form, ids):
            if token == 99:
                found.add(text)
            else:
                begun[text + pieces[token]] = (*ids, token)
    rising = (own for size in range(1, 12) for own in combinations(range(1, 12), size))
    lists = product(range(1, 6), repeat=3) if "count" in form else rising
    assert found == {",".join(map(str, own)) for own in lists}


def test_a_scorers_refused_key_stops_the_training(model, provider):
    provider.answer = lambda _: error(401)
    team = scma([reasoner(model, max_tokens=2), provider.agent("scorer")], reward=lambda *_: 1)
    with pytest.raises(InputError, match="refused the API key"):
        train("scma", team, steps=1, samples=2, **FAST)


def reasoner(model, **settings):
    return Agent("solver", model, **{"max_tokens": 16, **settings})


def test_constrained_replies_are_usable_and_are_scored_as_they_were_sampled(model, store, monkeypatch):
    team, engine = scma([reasoner(model, max_tokens=60, temperature=0.7)]), engine_for(model)
    runs = list(Rollouts(team, [Task("1")], store, "rollout", 12, seed=0))
    chains = [chain_in(run, team.layout) for run in runs]
    assert any(len(chain.chunks) > 1 for chain in chains)
    assert not any(False in (chain.segmenter_usable, chain.scorer_usable) for chain in chains)

    calls = [call for run in runs for call in store.run(run.id).calls]
    examples = [to_example(call, team.agents[call.agent], 0.7) for call in calls]
    sampled, adapter, found = (
        torch.tensor([lp for call in calls for lp in call.logprobs]),
        random_adapter(engine, 1),
        [],
    )
    for tuned in (True, False):
        monkeypatch.setattr(engine.paths, "is_tuned", tuned)
        assert_same(torch.cat(engine.logprobs(None, examples)), sampled)
        found.append(gradient(engine, adapter, examples))
    assert_same(*found)


def answers(team, version):
    runs = evaluate(team, ["1"], version=version, samples=32, progress=False).runs
    return [run.output for run in runs], {call.agent for run in runs for call in run.calls}


def test_what_the_scorer_rates_low_is_dropped_and_the_version_runs_the_reasoner_alone(model, provider):
    def odd_digits_are_waste(request):
        chunks = re.findall(r"^\[\d+\](.*)", request["messages"][-1]["content"], re.M)
        return ",".join("1" if re.search("[13579]", chunk) else "5" for chunk in chunks)

    provider.answer = odd_digits_are_waste
    team = scma([reasoner(model, max_tokens=2), provider.agent("scorer")], reward=lambda *_: 1)
    version = train("scma", team, steps=6, samples=10, **FAST)
    (before, _), (after, agents) = answers(team, "base"), answers(team, version)
    wasteful = [fmean(bool(re.search("[13579]", text)) for text in texts) for texts in (before, after)]
    assert wasteful[1] < 0.5 * wasteful[0]
    assert (agents, list(version.artifacts)) == ({"solver"}, ["solver"])


def test_a_flat_penalty_shortens_the_reasoning_and_calls_no_other_role(model, store):
    team = scma([reasoner(model)], reward=lambda *_: 1)
    version = train("scma", team, steps=5, samples=10, penalty="flat", **FAST)
    assert {call.agent for run in store.runs() for call in run.calls} == {"solver"}
    before, after = (len("".join(answers(team, one)[0])) for one in ("base", version))
    assert after < 0.8 * before
    assert list(parallel([reasoner(model), Agent("new", model)]).with_version(version).agents) == [
        "solver",
        "new",
    ]


def test_the_penalty_weighs_the_same_at_any_alpha_unless_advantages_are_left_raw(model):
    def gradient_norm(**settings):
        team, steps = single([reasoner(model)], reward=lambda *_: 1), Steps()
        train("scma", team, steps=1, penalty="flat", cut_off_cost=0, hooks=[steps], **settings, **FAST)
        return steps.metrics[0]["grad_norm/solver"]

    assert gradient_norm() == pytest.approx(gradient_norm(alpha=1), rel=1e-4)
    assert gradient_norm() > 10 * gradient_norm(normalize=False)


def test_plain_grpo_has_no_penalty(model):
    with pytest.raises(InputError, match="nothing to learn from"):
        train("scma", single([reasoner(model)], reward=lambda *_: 1), steps=1, penalty="none", **FAST)


@pytest.mark.parametrize("frozen", [False, True])
def test_all_roles_train_one_adapter_unless_frozen_and_the_stored_reward_is_the_teams(model, store, frozen):
    team, steps = single([reasoner(model, max_tokens=40)], reward=lambda *_: 1), Steps()
    first = train("scma", team, steps=1, **FAST)
    version = train("scma", team, start=first, steps=1, frozen_scorer=frozen, hooks=[steps], **FAST)
    runs = [store.run(run) for run in version.runs]
    trained = {call.agent: call.version != "base" for run in runs for call in run.calls}
    assert trained == {"solver": True, "segmenter": not frozen, "scorer": not frozen}
    assert {run.reward for run in runs} == {1}
    (metrics,) = steps.metrics
    assert [key for key in metrics if key.startswith("grad_norm")] == ["grad_norm/solver"]
    assert sum(metrics[f"ratings/{rating}"] for rating in range(1, 6)) == pytest.approx(1)


def test_an_api_model_can_score_and_a_collapse_is_warned_of(model, provider, caplog):
    def all_fives(request):
        return ",".join("5" for _ in re.findall(r"^\[\d+\]", request["messages"][-1]["content"], re.M))

    provider.answer = all_fives
    team = scma([reasoner(model), provider.agent("scorer")], reward=lambda _, run: len(run.output) % 2)
    train("scma", team, steps=2, samples=32, **FAST)
    assert caplog.text.count("The scorer has collapsed") == 1
    assert not any("number_list" in request for request in provider.requests)


def test_unusable_replies_and_rewards_that_are_never_correct_are_warned_of(model, caplog):
    roles = [reasoner(model, max_tokens=40), Agent("scorer", model, max_tokens=8)]
    train(
        "scma",
        scma(roles, reward=lambda _, run: len(run.output) / 999, constrain=False),
        steps=1,
        samples=12,
        **FAST,
    )
    assert "replies were usable" in caplog.text and "No run's reward reached 1" in caplog.text


def test_a_trained_scorer_is_reported_beside_a_frozen_one(cli, model):
    Path("team.yaml").write_text(
        f"structure: scma\nreward: reward.py:one\nmodel: {model}\nmax_tokens: 12\nagents:\n  a:\n"
    )
    Path("reward.py").write_text("def one(task, run):\n    return 1\n")
    Path("tasks.txt").write_text("1\n2\n3\n")
    assert cli("train", "scma", "team.yaml", "--tasks", "tasks.txt", "--steps", 1).code == 0
    out = cli("report", "team.yaml", "--tasks", "tasks.txt").out
    assert re.search(r"importance/own +- +\d\.\d+\n", out) and re.search(
        r"importance/frozen +\d\.\d+ +\d\.\d+\n", out
    )
    assert "v1, with its own scorer" in Path("team.report.html").read_text()


def test_it_trains_on_gsm8ks_file_and_is_evaluated_on_math500s(model, shared_data):
    """No answer of this model is right, so all count as correct, and only their length differs."""
    team = single([reasoner(model, max_tokens=6)], reward="math")
    problems = read_tasks(shared_data / "gsm8k" / "train.jsonl", limit=2)
    version = train("scma", team, tasks=problems, steps=1, correct_at=0, progress=False)
    unseen = read_tasks(shared_data / "math500" / "test.jsonl", limit=2)
    result = evaluate(team, unseen, version=version, progress=False)
    assert (len(version.runs), result.n, result.failed) == (12, 2, 0)


def test_unsuitable_teams_are_refused(model, provider):
    two = [reasoner(model), Agent("other", model)]
    with pytest.raises(InputError, match="takes one reasoner, and has 2"):
        scma(two)
    for team, tasks, message in (
        (parallel(two), ["1"], "is not one reasoner"),
        (
            Team(single(two[:1]).graph, name="own", agents=two[:1], check_task=bool),
            ["1"],
            "is not one reasoner",
        ),
        (single([reasoner(model, tools=[waste])], reward=lambda *_: 1), ["1"], "cannot run tools"),
        (single([provider.agent("a")]), ["1"], "starts with local/"),
        (single(two[:1]), None, "needs --tasks"),
    ):
        with pytest.raises(InputError, match=message):
            train("scma", team, tasks=tasks)
