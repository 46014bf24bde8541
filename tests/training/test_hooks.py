import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
import yaml

from mapl_flow import EarlyStopping, InputError, Store, Tracker, load_team, record, train
from mapl_flow.data.feedback.splits import HELD_OUT, is_held_out
from mapl_flow.training.hooks.auto_train_process import improve
from mapl_flow.training.hooks.auto_train_schedule import Rounds
from toy_task import TASKS, Steps, toy_team

ROOT = Path(__file__).parents[2]
REWARDS = """
def lower(task, run):
    return run.output.count("a") / 4

def newer(task, run):
    return (run.version != "base") * (1 + len(task.input))

def noisy(task, run):
    return (run.version != "base") * (3 if len(task.input) % 2 else -2)
"""


def write_team(model, hooks=()):
    Path("app").mkdir(exist_ok=True)
    Path("app/reward.py").write_text(REWARDS)
    Path("app/unseen.txt").write_text("\n".join("u" * n for n in range(1, 13)))
    team = {"name": "t", "model": model, "max_tokens": 4, "agents": {"a": {}}, "hooks": list(hooks)}
    Path("app/team.yaml").write_text(yaml.dump(team))
    return load_team("app/team.yaml")


def serve(team, store, n):
    with record(store) as recording:
        team.batch([str(i) for i in range(n)])
    return recording.run_ids


def test_a_live_team_trains_evaluates_and_promotes_itself_in_another_process(make_model, store):
    settings = {"epochs": 10, "learning_rate": 0.02, "holdout": 0}
    job = {
        "algorithm": "sft",
        "every": 4,
        "tasks": "unseen.txt",
        "reward": "reward.py:lower",
        "settings": settings,
    }
    team = write_team(make_model(letters="abcdefghu0123456789"), [{"auto-train": job}])
    (hook,), runs = team.hooks, serve(team, store, 5)
    for run in runs[:3]:
        Store().add_correction(run, "aaaa")
    assert hook._child is None
    Store().add_reward(runs[3], 0)
    child = hook._child
    Store().add_reward(runs[4], 0)
    assert hook._child is child and child.wait(200) == 0
    assert "v1 is live" in Rounds(store, "t").log.read_text()
    assert store.run(serve(team, store, 1)[0]).version == "v1"
    Store().add_reward(runs[0], 0)
    assert hook._child is child and len(store.versions("t")) == 1


@pytest.mark.parametrize(("reward", "live"), [("newer", "v1"), ("noisy", "base")])
def test_only_a_gain_whose_interval_is_above_zero_is_promoted(model, store, reward, live):
    serve(write_team(model), store, 2)
    job = {"algorithm": "sft", "tasks": "unseen.txt", "agent": None, "settings": {"steps": 1, "holdout": 0}}
    improve(Path("app/team.yaml"), store, reward=f"reward.py:{reward}", **job)
    ours, theirs = (sum(map(sum, one.outcomes.values())) for one in store.releases.scores("t"))
    assert ours > theirs and store.releases.live("t") == live


def test_a_later_round_needs_a_surer_gain_also_after_a_restart(model, store, caplog):
    caplog.set_level("INFO", "mapl_flow")
    serve(write_team(model), store, 2)
    for number in range(29):
        Rounds(store, "t").count_test(f"v{number}")
    job = {"algorithm": "sft", "tasks": "unseen.txt", "agent": None, "settings": {"steps": 1, "holdout": 0}}
    assert not improve(Path("app/team.yaml"), store, reward="reward.py:newer", **job)
    assert "Test 30 needs a 99.964% interval above 0" in caplog.text


def test_a_round_on_tasks_learns_from_no_label_of_a_held_out_thread(model, store):
    team = write_team(model)
    with record(store) as recording:
        for thread, turn in product(range(16), "12"):
            team.invoke(f"{thread}.{turn}", {"configurable": {"thread_id": str(thread)}})
    first_turns = [store.run(run) for run in recording.run_ids[::2]]
    for run in first_turns:
        store.add_correction(run.id, "aaaa")
    settings = {"tasks": "unseen.txt", "steps": 1, "batch_size": 16, "lora_rank": 1}
    job = {"algorithm": "madpo", "tasks": None, "agent": None, "settings": settings}
    improve(Path("app/team.yaml"), store, reward="reward.py:lower", **job)
    held_out = [run for run in first_turns if is_held_out(run, HELD_OUT)]
    assert set(store.version("t", "v1").runs) == {run.id for run in first_turns if run not in held_out}
    assert len({run.input for run in store.runs(origin="eval")}) == 2 * len(held_out) > 0


def test_a_hook_that_fails_on_feedback_is_named_and_loses_nothing(model, store, cli, caplog):
    Path("hooks.py").write_text(
        "from mapl_flow import Hooks\n"
        "class Broken(Hooks):\n"
        "    def on_feedback(self, run, feedback): raise SystemExit('no')\n"
        "class Loud(Hooks):\n"
        "    def on_feedback(self, run, feedback): print('heard', run.reward)\n"
    )
    (run,) = serve(write_team(model), store, 1)
    Path("team.yaml").write_text(
        f"name: t\nmodel: {model}\nagents:\n  a:\nhooks: [hooks.py:Broken, hooks.py:Loud]"
    )
    result = cli("feedback", run, "--reward", 1, "--team", "team.yaml")
    assert (result.code, store.run(run).reward) == (0, 1)
    assert "heard 1.0" in result.out and "The hook Broken.on_feedback failed" in result.err


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        ({"auto-train": {"every": 0}}, "every must be a whole number"),
        ({"auto-train": {"algorithm": "ktoo"}}, 'Did you mean "kto"'),
        ({"early-stopping": {"patients": 1}}, "patients"),
        ({"early-stopping": None, "patience": 1}, "Indent the settings"),
        ("tensorbord", 'Did you mean "tensorboard"'),
    ],
)
def test_a_hook_that_is_set_up_wrongly_is_refused_with_its_line(model, hook, message):
    with pytest.raises(InputError, match=f"team.yaml, line 3: .*{message}"):
        write_team(model, [hook])


class Stops:
    reason = None

    def stop(self, reason):
        self.reason = reason


@pytest.mark.parametrize(
    ("name", "values", "settings", "stopped_at"),
    [
        ("reward", [1, 2, 3, 3, 2, 9], {}, 5),
        ("loss/a", [3, 2, 1, 1, 2, 0], {}, 5),
        ("loss", [3, 2.99, 2.98, 2.97], {"min_delta": 0.1}, 3),
        ("reward", [1, 9, 1, 1, 12, 1, 1], {"window": 2, "patience": 3}, None),
    ],
)
def test_early_stopping_waits_for_its_patience(name, values, settings, stopped_at):
    hook, training = EarlyStopping(**{"patience": 2, "window": 1, **settings}), Stops()
    hook.on_train_start(training)
    steps = (
        step for step, value in enumerate(values, 1) if hook.on_step(step, {name: value}) or training.reason
    )
    assert next(steps, None) == stopped_at


def test_a_stopped_training_ends_in_a_version_and_each_agent_gets_its_turn(model, store):
    def never_better():
        return EarlyStopping(patience=1, window=1, min_delta=1e9)

    assert train("magrpo", toy_team(model), tasks=TASKS, steps=9, hooks=[never_better()]).steps == 2
    version = train("sft", toy_team(model), steps=9, hooks=[never_better()])
    assert version.steps == 4 and list(version.artifacts) == ["low", "up"]


def test_tensorboard_gets_every_steps_metrics_and_a_missing_tracker_stops_nothing(
    model, store, caplog, monkeypatch
):
    from tensorboardX.proto.event_pb2 import Event

    monkeypatch.setitem(sys.modules, "wandb", None)
    steps, hooks = Steps(), [Tracker("wandb"), Tracker("tensorboard")]
    train("magrpo", toy_team(model), tasks=TASKS, steps=2, hooks=[*hooks, steps])
    assert "The hook Tracker.on_train_start failed: It needs a package" in caplog.text
    (file,) = Path(".mapl-flow/tensorboard/toy").glob("magrpo-*/events.*")
    data, logged = file.read_bytes(), {}
    while data:
        # A record is its length, a checksum, an event and another checksum.
        size = int.from_bytes(data[:8], "little")
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        logged.update((event.step, one.simple_value) for one in event.summary.value if one.tag == "reward")
    assert logged == pytest.approx({step: metrics["reward"] for step, metrics in enumerate(steps.metrics, 1)})


@pytest.mark.filterwarnings("ignore")
def test_the_example_plugin_installs_with_pip_gets_its_flags_and_trains(model, store, cli, monkeypatch):
    example = ROOT / "examples" / "plugin"
    assert max(len(file.read_text().splitlines()) for file in example.glob("*.py")) < 60
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
    ]
    subprocess.run([*pip, "--target", "site", example], check=True)
    monkeypatch.syspath_prepend(Path("site").resolve())
    listed = cli("plugins").out
    assert "DPO for one agent alone" in listed and "REINFORCE, with" in listed
    assert "How sharply" in cli("train", "agent-dpo", "--help").out
    team = write_team(model)
    assert "agent-dpo" not in cli("check", "sft", "app/team.yaml", "--json").lines[0]["fits"]
    for run in serve(team, store, 2):
        store.add_correction(run, "ok")
    assert "agent-dpo" in cli("check", "sft", "app/team.yaml", "--json").json["fits"]
    made = cli(
        "train", "agent-dpo", "app/team.yaml", "--agent", "a", "--steps", 2, "--beta", 0.2, "--json"
    ).json
    version = store.version("t", made["version"])
    assert (version.steps, len(version.runs), version.config["beta"]) == (2, 2, 0.2)
    assert cli("run", "app/team.yaml", "--input", "x", "--version", "v1", "--json").json["status"] == "ok"
