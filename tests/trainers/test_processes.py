import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from mapl_flow import InputError, Store, train
from toy_task import toy_team

# Each step's gradients, as the optimizers are about to use them.
SCRIPT = """
import json, sys
from pathlib import Path
sys.path.insert(0, {tests!r})
from mapl_flow import train
from mapl_trainers.loop import processes
from mapl_trainers.loop.optimizer import Optimized
from toy_task import TASKS, toy_team

def main(name, model):
    seen, clip, answer = dict(gradients=[], answers=0), Optimized.clip_gradient, processes._answer

    def noting(self, norm):
        seen["gradients"].append([x for p in self._parameters for x in p.grad.flatten().tolist()])
        return clip(self, norm)

    def counting(line):
        seen["answers"] += 1
        return answer(line)

    Optimized.clip_gradient, processes._answer = noting, counting
    try:
        for algorithm, own in (("madpo", dict()), ("magrpo", dict(kl=0.1))):
            train(algorithm, toy_team(model), tasks=TASKS, store=name + ".db", steps=2, samples=3, **own)
    finally:
        Optimized.clip_gradient, processes._answer = clip, answer
    Path(name + ".json").write_text(json.dumps(seen))

if __name__ == "__main__":
    main(*sys.argv[1:])
"""


def test_two_processes_give_the_gradients_of_one_for_madpos_joint_loss_and_magrpo(model):
    import runpy

    import torch

    Path("script.py").write_text(SCRIPT.format(tests=str(Path(__file__).parents[1] / "support")))
    runpy.run_path("script.py")["main"]("one", model)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    # accelerate's own CPU mode needs MPI. This one starts the processes itself, and they find no GPU.
    launch = [Path(sys.executable).with_name("accelerate"), "launch", "--multi_gpu", "--num_processes", "2"]
    place = ["--main_process_ip", "127.0.0.1", "--main_process_port", port]
    ended = subprocess.run([*launch, *place, "script.py", "two", model], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr

    one, two = (json.loads(Path(f"{name}.json").read_text()) for name in ("one", "two"))
    assert len(one["gradients"]) == 8 and two["answers"] > 20 > one["answers"]
    for ours, theirs in zip(one["gradients"], two["gradients"], strict=True):
        assert (torch.tensor(ours) - torch.tensor(theirs)).norm() < 1e-3 * torch.tensor(ours).norm()
    assert len(list(Store("two.db").runs())) == len(list(Store("one.db").runs()))
    assert len(Store("two.db").versions("toy")) == 2


def test_a_trainer_that_cannot_share_its_work_says_so(model, monkeypatch):
    for name, value in {
        "WORLD_SIZE": "2",
        "RANK": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "1",
    }.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match="runs in one process"):
        train("sft", toy_team(model))
