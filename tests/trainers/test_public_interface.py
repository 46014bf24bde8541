"""An outsider can write a trainer from the names in the reference alone."""

import ast
import re
import runpy
from pathlib import Path

import pytest
import torch

from letter_task import FAST, LETTERS, SMALL, TASK, assert_learned, team_of, varied
from manual import DOCS, ROOT, blocks
from mapl_flow import Artifact, InputError, Pair, Trainer, group_runs, train
from mapl_flow.training.train import load_trainer
from mapl_trainers import (
    Episode,
    LoopSettings,
    Optimized,
    PolicySettings,
    Step,
    logged_groups,
    policy_step,
    preference_step,
    run_loop,
)
from toy_task import Steps, StopAfter, live_runs, weights

EXAMPLE = ROOT / "examples" / "plugin" / "reinforce.py"
BUILT_IN = ROOT / "trainers" / "mapl_trainers"


@pytest.fixture(scope="module")
def model(make_model):
    return make_model(letters=LETTERS)


@pytest.fixture
def install(monkeypatch):
    """Makes a class the trainer "mine". test_hooks.py installs the example for real."""
    return lambda kind: monkeypatch.setattr("mapl_flow.training.train.load_plugin", lambda *_: kind)


@pytest.mark.parametrize(
    "file", [BUILT_IN / "magrpo.py", BUILT_IN / "madpo.py", EXAMPLE], ids=lambda f: f.name
)
def test_a_trainer_imports_only_names_in_the_reference(file):
    named = set(
        re.findall(r"`(\w+)[`(]", (DOCS / "python.md").read_text("utf-8").partition("## Attributes")[0])
    )
    nodes = list(ast.walk(ast.parse(file.read_text("utf-8"))))
    ours = [
        node for node in nodes if isinstance(node, ast.ImportFrom) and (node.level or "mapl_" in node.module)
    ]
    assert {node.module for node in ours} == {"mapl_flow", "mapl_trainers"}
    assert {one.name for node in ours for one in node.names} <= named
    assert not [
        one for node in nodes if isinstance(node, ast.Import) for one in node.names if "mapl_" in one.name
    ]


def test_the_example_learns(model, install):
    install(runpy.run_path(str(EXAMPLE))["Reinforce"])
    team, steps = team_of(model), Steps()
    assert_learned(team, train("mine", team, tasks=TASK, steps=10, samples=16, hooks=[steps], **FAST))
    assert steps.metrics[-1]["reward"] > steps.metrics[0]["reward"]


def test_a_resumed_training_of_the_example_equals_an_unbroken_one(model, install):
    install(runpy.run_path(str(EXAMPLE))["Reinforce"])
    team, settings = team_of(model, reward=varied), {**SMALL, "steps": 4, "kl": 0.5}
    unbroken = train("mine", team, store="whole.db", **settings)
    with pytest.raises(KeyboardInterrupt):
        train("mine", team, hooks=[StopAfter(2)], **settings)
    resumed = train("mine", team, tasks=TASK, resume=True, hooks=[steps := Steps()], progress=False)
    assert len(steps.metrics) == 2
    assert weights(resumed) == weights(unbroken) != weights(train("mine", team, **{**settings, "kl": 0}))


@pytest.mark.parametrize(
    ("file", "name", "samples"), [("best_of_n.py", "BestOfN", 16), ("hinge.py", "Hinge", 32)]
)
def test_a_trainer_of_the_manual_learns(model, install, file, name, samples):
    (block,) = (block for block in blocks(DOCS / "plugins.md") if block.file == file)
    Path(file).write_text(block.text, "utf-8")
    install(runpy.run_path(file)[name])
    assert_learned(team := team_of(model), train("mine", team, tasks=TASK, steps=12, samples=samples, **FAST))


def test_a_learner_scores_an_answer_as_it_was_sampled_and_the_reference_stays(model, install):
    gaps = []

    class Watcher(runpy.run_path(str(EXAMPLE))["Reinforce"]):
        def make_step(self, batch):
            step, learner = super().make_step(batch), batch.learners["low"]
            (call,) = (call for call in step.runs[0].calls if call.agent == "low")
            examples = learner.examples(step.runs[0])
            scores = (*learner.logprobs(examples), *learner.reference_logprobs(examples))
            gaps.append([abs(score.item() - call.logprobs[0]) > 1e-4 for score in scores])
            return step

    install(Watcher)
    train("mine", team_of(model, reward=varied, temperature=0.8), **SMALL)
    assert gaps == [[False, False], [False, True]]


class Counting(LoopSettings):
    """Its own tensor rises by the learning rate in each step, as Adam does on a constant slope."""

    kept_as: str = "count"

    def fit(self, training):
        count = torch.zeros(1, requires_grad=True)

        def update():
            (-count).sum().backward()
            return {"loss": -count.item()}

        others = [Optimized(self.kept_as, [count], 1)]
        return run_loop(training, self, training.tasks, lambda batch: Step([update], []), others=others)


def test_a_trainers_own_tensors_are_stepped_and_resumed(model, install):
    install(Counting)
    team, steps = team_of(model), Steps()
    with pytest.raises(KeyboardInterrupt):
        train("mine", team, tasks=TASK, steps=4, hooks=[steps, StopAfter(2)], progress=False)
    train("mine", team, tasks=TASK, resume=True, hooks=[steps], progress=False)
    assert [step["loss"] for step in steps.metrics] == pytest.approx([0, -1, -2, -3], abs=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({}, "has nothing to train on"), ({"tasks": TASK, "kept_as": "up"}, "name of its own")],
)
def test_the_loop_refuses_no_items_and_a_name_that_is_taken(model, install, settings, message):
    install(Counting)
    with pytest.raises(InputError, match=message):
        train("mine", team_of(model), **settings)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda own, learners, a, b: policy_step(own, learners, [Episode(a, {"up": 1})]), "have no calls"),
        (
            lambda own, learners, a, b: preference_step(learners, [Pair(a, b)], torch.sum),
            "No learner's calls",
        ),
    ],
)
def test_a_step_refuses_runs_that_were_read_without_their_calls(model, store, install, step, message):
    class Forgetful(PolicySettings):
        def fit(self, training):
            groups = logged_groups(training)
            return run_loop(training, self, groups, lambda b: step(self, b.learners, *b.items[0].runs))

    install(Forgetful)
    team = team_of(model, reward=lambda task, run: int(run.id, 16) % 10**9)
    for _ in range(2):
        live_runs(team, store, TASK)
    with pytest.raises(InputError, match=message):
        train("mine", team, progress=False)


def on_fresh_runs(step, others=()):
    class Mine(PolicySettings):
        def fit(self, training):
            return run_loop(
                training, self, training.tasks, lambda b: step(self, b.learners, b.sample()), others=others
            )

    return Mine


def best_and_worst(runs):
    ranked = (sorted(group.runs, key=lambda run: run.reward) for group in group_runs(runs)[0])
    return [Pair(own[-1], own[0]) for own in ranked]


def test_a_preference_loss_trains_the_trainers_own_tensor_and_fresh_runs_are_reported(model, install):
    offset = torch.zeros(1, requires_grad=True)

    def step(_, learners, runs):
        return preference_step(learners, best_and_worst(runs), lambda m: -(m.sum(1) + offset).mean(), runs)

    install(on_fresh_runs(step, [Optimized("offset", [offset], 1)]))
    train("mine", team_of(model, reward=varied), hooks=[steps := Steps()], **SMALL)
    assert offset.item() == pytest.approx(len(steps.metrics), abs=1e-4)
    assert all("reward" in metrics for metrics in steps.metrics)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (
            lambda own, learners, runs: policy_step(
                own, learners, [Episode(run, {"up": 1, "lwo": 1}) for run in runs], runs
            ),
            'advantage for "lwo", which is no agent and no call of its run. Did you mean "low"',
        ),
        (lambda *_: Step([lambda: {"policy_loss": 1}], []), 'must return a "loss", and gave: policy_loss'),
        (lambda *_: Step([], []), r"nothing to learn from in 2 steps\.$"),
    ],
)
def test_a_step_that_would_teach_nothing_is_an_error_that_names_the_cause(model, install, step, message):
    install(on_fresh_runs(step))
    with pytest.raises(InputError, match=message):
        train("mine", team_of(model, reward=varied), **SMALL)


def test_a_plugins_setting_may_have_any_name_that_the_reference_does_not_list(model, install):
    def added(kind):
        return {name for name in dir(kind) if name[0] != "_"} - set(dir(Trainer.__base__))

    assert added(Trainer) == added(LoopSettings) == {"fit", "learns_from"}

    class Mine(Trainer):
        selection: str = "best"
        held_out_share: float = 0.5
        team_to_train: str = "toy"

        def fit(self, training):
            training.logged_runs()
            (training.folder / "notes").mkdir()
            return {"notes": Artifact("notes", training.folder / "notes")}

    install(Mine)
    assert train("mine", team_of(model), selection="worst").config["selection"] == "worst"


@pytest.mark.parametrize("name", ["magrpo", "madpo", "marlhf", "mapl", "collm-cc", "cofi", "scma", "mmoa"])
def test_a_trainers_settings_come_down_one_line(name):
    line = load_trainer(name).__mro__
    assert [len(kind.__bases__) for kind in line[:-1]] == [1] * (len(line) - 1)
