"""The trainer that fits an mmoa team's gate."""

import logging
import math
import random
import re
from pathlib import Path

import pytest
import torch

from mapl_flow import CapError, InputError, Store, Task, evaluate, train
from mapl_flow.jobs.rollouts import Rollouts
from mapl_flow.runtime.choose import subset_probability
from mapl_graphs import moa
from mapl_trainers.mmoa import losses
from panels import draws, panel, shown, speaker
from provider import error
from toy_task import StopAfter

FAST = {"encoder": "words", "steps": 60, "learning_rate": 0.01, "progress": False}


def test_the_terms_of_the_loss_have_their_hand_worked_values():
    logits = torch.tensor([[0.5, 0.3, 0.2], [0.6, 0.2, 0.2]]).log()
    scores = torch.tensor([[1, 0, 0.5], [1, math.nan, 0]])
    assert losses.score_loss(logits, scores) == pytest.approx((0.4 + 0.25) / 2)
    assert losses.entropy(torch.zeros(2, 3)) == pytest.approx(math.log(3))
    assert losses.imbalance(logits) == pytest.approx(3 * 0.55)
    offered, drawn = torch.tensor([[[1, 1, 1], [1, 1, 0]], [[1, 1, 0], [0, 1, 0]]]).bool()
    first = subset_probability([0.95 * 0.5 + 0.05 / 3, 0.95 * 0.3 + 0.05 / 3])
    found = losses.log_set_probabilities(logits, offered, drawn).exp()
    assert found.tolist() == pytest.approx([first, 0.95 * 0.25 + 0.025])

    # The ratios are 2 and, clipped, 5. They scale the gradient and add none.
    now = torch.tensor([0.2, 0.8]).log().requires_grad_()
    losses.reward_loss(now, torch.tensor([0.1, 0.1]).log(), torch.tensor([1.0, -0.5]), 5).backward()
    assert now.grad.tolist() == pytest.approx([-1, 1.25])


def topics(numbers):
    return [Task(f"about {name} number {i}", {"best": name}) for i in numbers for name in "abc"]


def is_best(task, run):
    return float(run.output == task.fields["best"])


def test_a_gate_that_has_only_its_own_runs_and_the_teams_rewards_beats_uniform_choice(provider, store):
    team = panel(provider, "abc", active=1, reward=is_best)
    list(Rollouts(team, topics(range(25)), store, "live", seed=0))
    version = train("mmoa", team, **FAST)
    result = evaluate(team, topics(range(90, 95)), version=version, against="base", progress=False)
    assert result.mean > 0.9 and result.difference.ci95[0] > 0
    assert {call.settings["probability"] for run in result.runs for call in draws(run)} == {1}
    prompt = next(call for call in result.runs[0].calls if "layer 2" in call.address).messages[-1]["content"]
    labels = [float(weight) for weight in re.findall(r"\(weight (.*?)\)", prompt)]
    assert labels == sorted(labels, reverse=True) and sum(labels) == pytest.approx(1, abs=0.02)

    # Its own live runs explore only if the team is told to.
    exploring = panel(provider, "abc", active=1, reward=is_best, explore=True).with_version(version)
    (run,) = Rollouts(exploring, topics([7])[:1], store, "live")
    (draw,) = draws(run)
    assert draw.settings["probabilities"] == pytest.approx(
        [0.95 * g + 0.05 / 3 for g in draw.settings["gate"]]
    )
    list(Rollouts(team.with_version(version), topics([7]), other := Store("other.db"), "live"))
    with pytest.raises(
        InputError, match=r'3 lack a reward, or draws in which the gate explored.*"explore: true"'
    ):
        train("mmoa", team, store=other, **FAST)


def test_only_the_lstm_finds_an_agent_that_depends_on_an_earlier_layer(provider, store):
    """The first layer's answers say who will be right in the second, whose answers do not."""
    rng = random.Random(0)
    cues = {f"task {i}": cue for i, cue in enumerate([*rng.sample("ab" * 15, 30), *rng.sample("ab" * 8, 16)])}
    team = panel(provider, "ab", active=2, reward=lambda task, run: float(run.output == cues[task.input]))
    others = provider.answer
    provider.answer = lambda r: others(r) if shown(r) else f"trust {cues[r['messages'][-1]['content']]} later"
    list(Rollouts(team, [Task(text) for text in list(cues)[:30]], store, "live"))
    with pytest.raises(InputError, match=r"skips no agent.*--score-answers"):
        train("mmoa", team, **FAST)
    found = {}
    for gate in ("lstm", "linear"):
        version = train("mmoa", team, gate=gate, score_answers=True, **FAST)
        found[gate] = evaluate(team, list(cues)[30:], version=version, progress=False).mean
    assert found["lstm"] == 1 and found["linear"] <= 0.75


def test_ratings_of_agents_train_a_gate_and_a_resumed_training_equals_an_unbroken_one(
    provider, store, caplog
):
    caplog.set_level(logging.INFO)
    team = panel(provider, "ab", layers=2)
    for run in Rollouts(team, [Task(f"task {i}") for i in range(20)], store, "live"):
        for agent in "ab":
            store.add_reward(run.id, agent == "b", agent=agent)
    settings = {**FAST, "steps": 12, "batch_size": 4}
    unbroken = train("mmoa", team, **settings)
    assert "It learns from 20 of the 20 runs that people labelled." in caplog.text
    with pytest.raises(KeyboardInterrupt):
        train("mmoa", team, hooks=[StopAfter(7)], **settings)
    resumed = train("mmoa", team, resume=True, **settings)
    files = [(one.artifacts["gate"].path / "gate.safetensors").read_bytes() for one in (unbroken, resumed)]
    assert files[0] == files[1]
    assert [one.invoke("new")["output"] for one in (team, team.with_version(resumed))] == ["a", "b"]


def test_the_commands_collect_runs_train_a_gate_and_set_it_beside_moa(cli, provider):
    panel(provider, "ab")
    Path("reward.py").write_text("def second(task, run):\n    return run.output == 'b'\n")
    Path("team.yaml").write_text(
        f"structure: mmoa\nmodel: openai/test-model\napi_base: {provider.url}\nreward: reward.py:second\n"
        "agents:\n  a: {system: a}\n  b: {system: b}\n  last: {system: last}\n"
    )
    Path("tasks.txt").write_text("\n".join(f"task {i}" for i in range(14)))
    given = ("team.yaml", "--tasks", "tasks.txt")
    assert cli("train", "mmoa", *given, "--limit", 10, "--encoder", "words", "--steps", 20).code == 0
    teams = cli("report", *given, "--skip", 10, "--json").json["teams"]
    assert [(one["label"], one["calls"], one["tokens"]) for one in teams] == [
        ("moa", 5, 50),
        ("base", 4, 40),
        ("v1", 4, 40),
    ]
    assert teams[-1]["mean"] == 1


def test_a_team_with_no_gate_is_refused(provider):
    with pytest.raises(InputError, match='Give it the structure "mmoa"'):
        train("mmoa", panel(provider, "ab", moa))


def test_a_collection_that_could_not_train_a_gate_is_refused_before_any_call(provider):
    for options, count, message in (({"layers": 2}, 20, "skips no agent"), ({}, 9, "raise --samples")):
        with pytest.raises(InputError, match=message):
            train(
                "mmoa",
                panel(provider, "ab", reward=is_best, **options),
                tasks=topics(range(9))[:count],
                **FAST,
            )
    assert not provider.requests


def test_scores_that_tie_or_fail_make_no_version(provider, store):
    team = panel(provider, "ab", layers=2)
    list(Rollouts(team, [Task(f"task {i}") for i in range(20)], store, "live"))
    for reward, message in (
        (lambda *_: 0, "answers of each layer tie"),
        (is_best, "the reward failed: KeyError"),
    ):
        with pytest.raises(InputError, match=message):
            train("mmoa", team, reward=reward, score_answers=True, **FAST)
        with pytest.raises(InputError, match="no unfinished mmoa training"):
            train("mmoa", team, reward=reward, resume=True)


def test_a_resumed_training_scores_no_answer_twice(provider, store):
    team = panel(provider, "ab", layers=2)
    list(Rollouts(team, [Task(f"task {i}") for i in range(20)], store, "live"))
    scored, caps = [], [CapError("The cap was reached.")]

    def noisy(task, run):
        if (task.input, run.output) == ("task 10", "b") and len(scored) >= 20 and caps:
            raise caps.pop()
        scored.append((task.input, run.output))
        return (run.output == "b") + len(scored) / 100

    settings = {**FAST, "steps": 12, "reward": noisy, "score_answers": True}
    with pytest.raises(CapError):
        train("mmoa", team, **settings)
    assert 0 < len(scored) - 20 < 40
    with pytest.raises(KeyboardInterrupt):
        train("mmoa", team, resume=True, hooks=[StopAfter(7)], **settings)
    version = train("mmoa", team, resume=True, **settings)
    # Each run once as a whole, and then each of its two answers.
    assert len(scored) == 20 + 40
    assert [file.name for file in version.artifacts["gate"].path.parent.glob("(*")] == []


@pytest.mark.parametrize(
    ("down", "said", "runs"), [("proposer", "24 failed and 0 lack", 48), ("reward", "0 failed and 24", 24)]
)
def test_a_resumed_collection_makes_up_for_an_outage(provider, store, down, said, runs):
    def reward(task, run):
        assert down != "reward" or Path("mended").exists()
        return is_best(task, run)

    team, settings = panel(provider, "abc", active=1, reward=reward), {**FAST, "tasks": topics(range(4))}
    answer = provider.answer
    provider.answer = lambda one: error(500) if (down, speaker(one)) == ("proposer", "c") else answer(one)
    with pytest.raises(InputError, match=said):
        train("mmoa", team, **settings)
    provider.answer = answer
    Path("mended").touch()
    assert len(train("mmoa", team, resume=True, **settings).runs) == 24
    assert len(list(store.runs(calls=False))) == runs
