"""Trainings that give the same results in one process and in several. As a script, it is what is launched."""

import json
import os
import signal
import sys
from itertools import count
from pathlib import Path

import pytest
import torch

from mapl_flow import Hooks, InputError, Store, train
from mapl_flow.models.engine import engine_for
from mapl_flow.models.engine.requests import Example
from mapl_flow.models.engine.worker import Engine
from mapl_trainers.loop.launch import connect
from mapl_trainers.loop.optimizer import Optimized
from mapl_trainers.loop.processes import _Share
from mapl_trainers.on_trl import run
from toy_task import TASKS, Steps, toy_team

# Small enough that the processes have several micro-batches, and not equally many.
ON_TASKS = {"tasks": TASKS[:3], "steps": 2, "samples": 3, "micro_batch_tokens": 80}
# The first shares out its batch, and the second has to repeat it.
ON_LOGS = {"sft": {"batch_size": 4}, "kto": {"batch_size": 3, "learning_rate": 5e-3}}


def trained(algorithm, model, store, hooks=(), **settings):
    """The metrics, and each step's gradients as the optimizers are about to use them."""
    gradients, steps, clip = [], Steps(), Optimized.clip_gradient

    def noting(self, norm):
        gradients.append(
            [x for p in self._parameters if p.grad is not None for x in p.grad.flatten().tolist()]
        )
        return clip(self, norm)

    team = toy_team(model) if "tasks" in settings else toy_team(model, reward=None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Optimized, "clip_gradient", noting)
        train(algorithm, team, store=store, hooks=[steps, *hooks], progress=False, **settings)
    return {"gradients": gradients, "metrics": [{**own, "seconds": 0} for own in steps.metrics]}


class Scoring(Hooks):
    """It uses the engine between TRL's steps, and ends the training early."""

    def __init__(self, model):
        self.model = model

    def on_train_start(self, training):
        self.training = training

    def on_step(self, step, metrics):
        engine_for(self.model).logprobs(None, [Example((1, 2), (3,))])
        if step == 2:
            self.training.stop("enough")


def all_trainings(model, store, sharded):
    loops = {"magrpo": {"kl": 0.1}, "collm-cc": {}} if sharded else {"madpo": {}, "magrpo": {"full": True}}
    found = {name: trained(name, model, store, **ON_TASKS, **own) for name, own in loops.items()}
    for name, own in ON_LOGS.items():
        found[name] = trained(name, model, "logs-" + store, [Scoring(model)], agent="low", steps=3, **own)
    return found


def note_share(model):
    """The share of the layers' weights that this process holds, and the examples that it has scored."""
    layers = engine_for(model).paths.plain._model.get_decoder().layers
    held = sum(getattr(p, "_local_tensor", p).numel() for p in layers.parameters())
    share = held / sum(p.numel() for p in layers.parameters())
    Path(f"share-{os.environ['RANK']}.json").write_text(json.dumps([share, len(scored)]))


def in_each(work, *arguments):
    launch = connect()
    with launch.together():
        launch.order(work, *arguments)
        work(*arguments)


def break_backward(number, error):
    """In the second process, once."""
    backward, calls = torch.Tensor.backward, count(1)

    def breaking(*given, **named):
        if next(calls) == number:
            raise error
        backward(*given, **named)

    if os.environ["RANK"] == "1":
        torch.Tensor.backward = breaking


class Interrupting(Hooks):
    def on_step(self, step, metrics):
        if step == 1:
            os.kill(int(Path("pid-1").read_text()), signal.SIGINT)


def as_on_a_gpu():
    """There, TRL computes layers again, and a backward pass has its own thread unless that is turned off."""
    arguments, meet = run._arguments, _Share.meet

    def meeting(share, need):
        assert not (isinstance(need, dict) and torch.autograd.is_multithreading_enabled())
        return meet(share, need)

    _Share.meet = meeting
    run._arguments = lambda *given: arguments(*given) | {"activation_checkpointing": True}


scored = []


def main(model, kind):
    backward = Engine.backward

    def counting(engine, adapter, examples, *rest, **named):
        scored.extend(examples)
        return backward(engine, adapter, examples, *rest, **named)

    Engine.backward = counting
    as_on_a_gpu()
    Path(f"pid-{os.environ['RANK']}").write_text(str(os.getpid()))
    if kind != "--use_fsdp":
        break_backward(2, torch.OutOfMemoryError())
    found = all_trainings(model, "two.db", kind == "--use_fsdp")
    found["resumed"] = trained("kto", model, "stopped.db", resume=True)
    Path("two.json").write_text(json.dumps(found))
    in_each(note_share, model)
    if kind == "--use_fsdp":
        with pytest.raises(InputError, match="is sharded"):
            trained("magrpo", model, Store("refused.db"), full=True, **ON_TASKS)
        trained("magrpo", model, "broken.db", [Interrupting()], **ON_TASKS)
    else:
        in_each(break_backward, 3, ValueError("a cable came loose"))
        trained("sft", model, "broken.db", agent="low", steps=3, **ON_LOGS["sft"])


if __name__ == "__main__":
    main(*sys.argv[1:])
