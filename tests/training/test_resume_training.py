"""`train --resume` goes on only with the team that the training began with."""

import shutil
from pathlib import Path

import pytest

from mapl_flow import Hooks, InputError, load_team, train
from mapl_graphs import sequential
from toy_task import TASKS, toy_team

SHORT = {"tasks": TASKS[:2], "steps": 2, "samples": 4, "batch_size": 1, "lora_rank": 1, "progress": False}
TEAM = (
    "name: t\nmodel: local/model\nmax_tokens: 6\nreward: r.py:lower\nagents: {a: {prompt: 'Say {input}'}}\n"
)
REWARD = (
    "def count(text): return sum(map(str.islower, text))\ndef lower(task, run): return count(run.output)\n"
)


class Stop(Hooks):
    def on_step(self, step, metrics):
        raise KeyboardInterrupt


def stopped(algorithm, model, store):
    shutil.copytree(model.removeprefix("local/"), "project/model")
    Path("project/team.yaml").write_text(TEAM)
    Path("project/r.py").write_text(REWARD)
    Path("tasks.txt").write_text("\n".join(SHORT["tasks"]))
    with pytest.raises(KeyboardInterrupt):
        train(algorithm, load_team("project/team.yaml"), store=store, hooks=[Stop()], **SHORT)


def test_from_python_an_edit_is_named_and_the_checkpoint_is_kept(model, store):
    with pytest.raises(KeyboardInterrupt):
        train("magrpo", toy_team(model), store=store, hooks=[Stop()], **SHORT)
    edited = {
        '"prompt" of agent "up"': toy_team(model, up={"prompt": "Shout {input}"}),
        '"frozen" of agent "up"': toy_team(model, up={"frozen": True}),
        "the structure": toy_team(model, sequential),
    }
    for said, team in edited.items():
        with pytest.raises(InputError, match=f"stopped: {said}. Undo"):
            train("magrpo", team, store=store, resume=True, **SHORT)
    assert train("magrpo", toy_team(model, timeout=1), store=store, resume=True, **SHORT).steps == 2


def test_the_command_refuses_other_weights_and_takes_a_moved_folder(model, store, cli):
    stopped("magrpo", model, store)
    Path("project").rename("moved")
    command = ("train", "magrpo", "moved/team.yaml", "--tasks", "tasks.txt", "--resume", "--json")
    file = Path("moved/model/model.safetensors")
    weights = file.read_bytes()
    file.write_bytes(weights[:-4] + b"edit")
    refused = cli(*command)
    assert refused.code == 2 and '"model" of agent "a"' in " ".join(refused.err.split())
    file.write_bytes(weights)
    assert cli(*command).json["steps"] == 2


def test_pairs_that_an_unmended_reward_ranked_are_not_trained_on(model, store):
    stopped("madpo", model, store)
    Path("project/r.py").write_text(REWARD.replace("islower", "isidentifier"))
    with pytest.raises(InputError, match="ranked by the old one"):
        train("madpo", load_team("project/team.yaml"), store=store, resume=True, **SHORT)
