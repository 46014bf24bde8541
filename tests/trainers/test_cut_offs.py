"""What agents pay for being cut off, and the warning of a reward that rises with length."""

import random

import pytest

from letter_task import FAST, LETTERS
from mapl_flow import Agent, Call, Feedback, Run, Task, evaluate, train
from mapl_flow.core.records import new_id
from mapl_graphs import single
from mapl_trainers import Episode
from mapl_trainers.loop.lengths import LengthWatch
from mapl_trainers.magrpo import MAGRPO
from mapl_trainers.objectives.policy_gradient import charged
from toy_task import Steps


def run_of(task, reward=0, **answers):
    """Each answer is its length, which is below 0 if it was cut off."""
    calls = tuple(
        Call(
            new_id(),
            name,
            name,
            output="x" * abs(n),
            output_tokens=abs(n),
            finish_reason="length" if n < 0 else "stop",
        )
        for name, n in answers.items()
    )
    return Run(new_id(), "t", Task(str(task)), calls=calls, feedback=(Feedback(reward, "function", "r"),))


def left(episodes, **settings):
    return [one.advantages for one in charged(episodes, "ab", MAGRPO(**settings).cut_off_cost)]


def test_an_agent_pays_a_quarter_for_being_cut_off_more_than_in_the_tasks_other_runs():
    runs = [run_of(1, a=-5, b=-5), run_of(1, a=3, b=-5), run_of(1, a=3, b=-5), run_of(2, a=-5, b=3)]
    episodes = [Episode(run, {"a": 1, "b": 1}) for run in runs]
    assert left(episodes) == [{"a": 0.75, "b": 1}, *[{"a": 1.125, "b": 1}] * 2, {"a": 1, "b": 1}]
    assert left(episodes, cut_off_cost=0) == [{"a": 1, "b": 1}] * 4
    by_call = [Episode(run, {run.calls[0].id: 0}) for run in runs[:2]]
    assert [[*own.values()] for own in left(by_call)] == [[-0.25], [0.25]]


def test_saying_nothing_earns_nothing():
    assert left([Episode(run_of(1, a=n), {"a": 0}) for n in (0, -1, -1)]) == [{"a": 0}] * 3


def writer(make_model, reward):
    return single([Agent("a", make_model(letters=LETTERS), max_tokens=12)], reward=reward)


def test_the_cost_stops_a_drift_to_the_limit_which_is_logged(make_model):
    team, shares = writer(make_model, lambda _, run: len(run.output) / 200), {}
    for cost in (0, 0.25):
        steps = Steps()
        version = train(
            "magrpo", team, tasks=["1"], steps=5, samples=16, cut_off_cost=cost, hooks=[steps], **FAST
        )
        runs = evaluate(team, ["1"], version=version, samples=24, progress=False).runs
        shares[cost] = sum(run.calls[0].finish_reason == "length" for run in runs) / 24
    assert shares[0.25] < steps.metrics[0]["cut_off"] < shares[0]


def test_collm_logs_the_share_that_is_cut_off(make_model, store):
    team, steps = writer(make_model, lambda _, run: len(run.output)), Steps()
    train("collm-dc", team, tasks=["1"], steps=1, samples=16, hooks=[steps], **FAST)
    cut = sum(run.calls[0].finish_reason == "length" for run in store.runs())
    assert steps.metrics[0]["cut_off"] == cut / 16 > 0


@pytest.mark.parametrize(
    ("trainer", "said"), [("magrpo", "By step"), ("madpo", "From a task's worst runs to its best")]
)
def test_a_training_warns_once_of_a_reward_that_pays_for_length(make_model, caplog, trainer, said):
    team = writer(make_model, lambda _, run: len(run.output))
    train(trainer, team, tasks=[f"{i:o}" for i in range(8)], steps=4, batch_size=4, **FAST)
    assert caplog.text.count(f"The reward rises along with length. {said}") == 1


@pytest.mark.parametrize(
    ("gain", "growth", "cuts", "said"),
    [
        (1, 0, 0, ""),
        (0, 5, 1, ""),
        (1, -2, 0, ""),
        (1, 0.3, 0, ""),
        (1, 5, 0, '"a" grow from'),
        (1, 0, 1, "% cut off"),
    ],
)
def test_only_a_clear_rise_of_both_is_warned_of(caplog, gain, growth, cuts, said):
    watch, rng = LengthWatch(), random.Random(0)
    for step in range(12):
        runs = [
            run_of(task, gain * step + rng.random(), a=round(rng.uniform(30, 50) + growth * step) * sign)
            for task in range(4)
            for sign in [-1 if rng.random() < cuts * step / 10 else 1]
        ]
        watch.sampled(step, runs)
    assert said in caplog.text and len(caplog.records) == bool(said)
