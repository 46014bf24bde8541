"""Two CPU processes under accelerate's launcher. A launch is slow, so each is put to many uses."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

import launched
from launched import ON_LOGS, ON_TASKS, all_trainings, trained
from mapl_flow import InputError, Store, train
from mapl_flow.models.engine import chat_format
from mapl_flow.models.engine.weights.loading import load_model
from mapl_trainers.loop.launch import connect
from toy_task import StopAfter, live_runs, toy_team

pytestmark = pytest.mark.filterwarnings("ignore")


def launch(kind, *program):
    # accelerate's own CPU mode needs MPI. These kinds start the processes themselves, which find no GPU.
    command = [Path(sys.executable).with_name("accelerate"), "launch", kind, "--num_processes", "2"]
    place = ["--main_process_ip", "127.0.0.1", "--main_process_port", "0", "--mixed_precision", "fp16"]
    hidden = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    with subprocess.Popen(
        [*command, *place, *program], stderr=subprocess.PIPE, text=True, env=hidden
    ) as started:
        try:
            return started.communicate()[1], started.returncode
        finally:
            if started.poll() is None:
                started.terminate()


def assert_same(one, two):
    assert len(one["gradients"]) >= 1
    for ours, theirs in zip(one["gradients"], two["gradients"], strict=True):
        assert (torch.tensor(ours) - torch.tensor(theirs)).norm() <= 2e-3 * torch.tensor(ours).norm()
    for ours, theirs in zip(one["metrics"], two["metrics"], strict=True):
        assert theirs == pytest.approx(ours, rel=2e-3, abs=1e-4)


def last_step(found):
    steps = len(found["metrics"])
    return {key: own[-(len(own) // steps) :] for key, own in found.items()}


@pytest.mark.parametrize("kind", ["--multi_gpu", "--use_fsdp"])
def test_two_processes_train_resume_and_fail_as_one_does(model, kind):
    sharded = kind == "--use_fsdp"
    with Store("logs.db") as store:
        for i, run in enumerate(live_runs(toy_team(model), store, (f"task {i**3}" for i in range(8)))):
            store.add_reward(run.id, i % 2)
    for name in ("logs-one", "logs-two", "stopped", "broken"):
        shutil.copy("logs.db", f"{name}.db")
    one = all_trainings(model, "one.db", sharded)
    kto = {"agent": "low", "steps": 2, **ON_LOGS["kto"]}
    one["resumed"] = last_step(trained("kto", model, "logs.db", **kto))
    with pytest.raises(KeyboardInterrupt):
        trained("kto", model, "stopped.db", [StopAfter(1)], **kto)

    said, code = launch(kind, launched.__file__, model, kind)

    assert Path("share-1.json").exists(), said
    assert sharded or "Memory ran out" in said
    two = json.loads(Path("two.json").read_text())
    for name in one:
        assert_same(one[name], two[name])
    for name in ("{}.db", "logs-{}.db"):
        with Store(name.format("one")) as ours, Store(name.format("two")) as theirs:
            assert len(list(theirs.runs())) == len(list(ours.runs()))
            assert len(theirs.versions("toy")) == len(ours.versions("toy")) >= 2
    for rank in (0, 1):
        share, examples = json.loads(Path(f"share-{rank}.json").read_text())
        assert examples > 0 and share == (0.5 if sharded else 1)

    # The launch ended in a training that the second process broke off. One process goes on with it.
    why = "was interrupted." if sharded else "failed: ValueError: a cable came loose"
    assert code != 0 and f"MaplFlowError: Process 1 of the training {why}" in said, said
    assert not any(psutil.pid_exists(int(file.read_text())) for file in Path().glob("pid-*"))
    assert Store("broken.db").versions("toy") == []
    if sharded:
        resumed = trained("magrpo", model, "broken.db", tasks=ON_TASKS["tasks"], resume=True)
        unbroken = trained("magrpo", model, "logs.db", **ON_TASKS)
    else:
        resumed = trained("sft", model, "broken.db", resume=True)
        unbroken = trained("sft", model, "logs.db", agent="low", steps=3, **ON_LOGS["sft"])
    assert_same(last_step(unbroken), resumed)


@pytest.fixture
def as_second_process(monkeypatch):
    for name, value in {"WORLD_SIZE": 2, "RANK": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1}.items():
        monkeypatch.setenv(name, str(value))
    connect.cache_clear()
    yield
    connect.cache_clear()


def test_a_trainer_that_cannot_share_its_work_says_so(model, as_second_process):
    with pytest.raises(InputError, match="runs in one process"):
        train("mmoa", toy_team(model))


def test_deepspeed_is_refused(model, as_second_process, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    with pytest.raises(InputError, match="cannot be launched with DeepSpeed"):
        train("sft", toy_team(model))


def test_a_quantized_model_is_not_sharded(model, monkeypatch):
    monkeypatch.setenv("MAPL_FLOW_DTYPE", "4bit")
    chat = chat_format(model)
    with pytest.raises(InputError, match="FSDP cannot shard"):
        load_model(chat.name, chat.config, torch.device("cpu"), shards=2)
