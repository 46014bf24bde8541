import torch

from held_memory import growth, held, tracing
from mapl_flow import Hooks, train
from toy_task import TASKS, toy_team

# A version keeps the ids of a step's runs, and bounded caches fill. The runs, or an adapter, take more.
MOST_BYTES_A_STEP = 15_000


def test_a_process_that_trains_keeps_nothing_of_its_steps(store, model):
    readings, leaked = [], []

    class Measure(Hooks):
        def on_step(self, step, metrics):
            # On purpose, to show that a leak is seen.
            if step > 8:
                leaked.append(torch.zeros(3 * MOST_BYTES_A_STEP, dtype=torch.uint8))
            readings.append(held())

    team = toy_team(model, max_tokens=3)
    settings = {"tasks": TASKS[:1], "samples": 4, "checkpoint_every": 1, "store": store, "progress": False}
    # Tracing would slow what is imported and loaded once.
    train("magrpo", team, steps=1, **settings)
    with tracing():
        train("magrpo", team, steps=11, hooks=[Measure()], **settings)
    assert growth(readings[2:8]) < MOST_BYTES_A_STEP < growth(readings[7:])
