"""A task that a tiny model can learn in a few steps: one agent writes lower case, and the other upper."""

from copy import copy
from string import ascii_lowercase, ascii_uppercase

from mapl_flow import Agent, Hooks, Task
from mapl_flow.jobs.rollouts import Rollouts
from mapl_graphs import parallel

TASKS = ["one", "two", "three", "four"]
UNSEEN = [f"task {i}" for i in range(24)]


def share(text, letters):
    return sum(character in letters for character in text) / max(len(text), 1)


def cases(task, run):
    return (share(run.outputs["low"], ascii_lowercase) + share(run.outputs["up"], ascii_uppercase)) / 2


def toy_team(model, structure=parallel, reward=cases, up=None, **settings):
    settings = {"max_tokens": 6, **settings}
    agents = [Agent("low", model, **settings), Agent("up", **{"model": model, **settings, **(up or {})})]
    return structure(agents, name="toy", reward=reward)


def weights(version):
    from safetensors.torch import load_file

    return {
        (name, key): tensor.tolist()
        for name, artifact in version.artifacts.items()
        for key, tensor in load_file(artifact.path / "adapter_model.safetensors").items()
    }


class Steps(Hooks):
    def __init__(self):
        self.metrics = []

    def on_step(self, step, metrics):
        self.metrics.append(metrics)


def live_runs(team, store, inputs):
    """As an app would log them, with no reward, but from a seed."""
    team = copy(team)
    team.reward = None
    return list(Rollouts(team, [Task(input) for input in inputs], store, "live", seed=0))


class StopAfter(Hooks):
    def __init__(self, step):
        self.step = step

    def on_step(self, step, metrics):
        if step == self.step:
            raise KeyboardInterrupt
