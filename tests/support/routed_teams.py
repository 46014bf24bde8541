"""Logged choices of a router, and a team of two specialists that it routes between."""

import numpy as np

from mapl_flow import (
    Task,
)
from mapl_flow.jobs.rollouts import Rollouts
from mapl_graphs import routing
from mapl_graphs.routers.decisions import Decision

P, MU = np.array([0.5, 0.3, 0.2]), np.array([0.6, 0.4, 0.2])


def decision(chosen, reward, probabilities=P, task=None, **more):
    return Decision(
        task or Task("x"), dict.fromkeys("abc"), tuple(probabilities), "abc"[chosen], reward, **more
    )


def tasks(numbers):
    return [Task(f"{kind} number {i}", {"category": kind}) for i in numbers for kind in ("sum", "poem")]


def right(task, run):
    return float(run.output == task.fields["category"])


def specialists(provider, prices=(1e-6, 1e-6), **options):
    provider.answer = lambda request: request["messages"][0]["content"]
    agents = [
        provider.agent(kind, system=kind, input_cost_per_token=price, output_cost_per_token=price)
        for kind, price in zip(("sum", "poem"), prices, strict=True)
    ]
    return routing(agents, **{"name": "desk", "reward": right, "propose": False, **options})


def log(team, store, count=20):
    return list(Rollouts(team, tasks(range(count)), store, "live", seed=0))
