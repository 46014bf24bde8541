"""What the loop gives a trainer for one step: some items, and the agents as they are now."""

import logging
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from mapl_flow.core.errors import InputError
from mapl_flow.core.failures import floored
from mapl_flow.core.records import Run, Task, derive_seed
from mapl_flow.core.tally import counted
from mapl_flow.models.agent import Agent
from mapl_flow.models.engine.decoding.draws import NOT_FINITE
from mapl_flow.teams.team import Team
from mapl_flow.training.trainer import Training
from mapl_trainers.loop import processes
from mapl_trainers.loop.learner import Learners, adapters_of
from mapl_trainers.loop.served import check_served
from mapl_trainers.loop.settings import STEPS, LoopSettings, Schedule
from mapl_trainers.loop.steps import NotFinite
from mapl_trainers.loop.tokens import trainable_agents

logger = logging.getLogger(__name__)

Item = TypeVar("Item")


@dataclass(frozen=True)
class Batch(Generic[Item]):
    """The items of the step `number`, which counts from 1, and each learning agent by its name."""

    training: Training
    settings: LoopSettings
    learners: Learners
    items: Sequence[Item]
    number: int

    def sample(
        self: "Batch[Task]", samples: int | None = None, *, scored: bool = True, team: Team | None = None
    ) -> list[Run]:
        """Fresh runs of each task by the weights as they are now. One that the team fails gets the floor.

        `team` takes the place of the training's. Its agents get the learners' weights by their names.
        """
        runs = self.training.sample(
            self.items,
            samples=samples or self.settings.samples,
            seed=derive_seed(self.settings.seed, self.number),
            adapters=adapters_of(self.learners),
            scored=scored,
            team=team,
        )
        processes.check()
        if any(NOT_FINITE in (call.error or "") for run in runs for call in run.calls):
            raise NotFinite("A token's probability", self.number)
        check_served(self.learners, runs, fresh=True)
        return floored(runs)


def tasks_to_run(training: Training, agents: Sequence[Agent] | None = None) -> Sequence[Task]:
    """The training's tasks, once it is sure that `agents` can be sampled on them and scored."""
    if training.tasks is None:
        raise InputError(
            f"{training.record.algorithm} learns from fresh runs. Give --tasks, or use madpo for logged runs."
        )
    check_can_sample(trainable_agents(training.team) if agents is None else agents)
    training.require_reward()
    training.say_no_labels_used()
    return training.tasks


def check_can_sample(agents: Sequence[Agent]) -> None:
    for agent in agents:
        given = agent.weights.settings.given if agent.weights.settings else {}
        if given.get("temperature", agent.temperature) == 0:
            raise InputError(
                f'Agent "{agent.name}" has temperature 0, so its samples cannot differ and it cannot be '
                "trained on them. Raise its temperature, or give it frozen: true."
            )


def step_count(settings: Schedule, items: Sequence[object]) -> int:
    """A task gives new runs each time. Any other item is the same in every pass, so two are enough."""
    two_passes = 2 * math.ceil(len(items) / settings.batch_size)
    return settings.steps or (STEPS if isinstance(items[0], Task) else min(STEPS, two_passes))


def note_unused(settings: Schedule, steps: int, tasks: int) -> None:
    if (used := steps * settings.batch_size) < tasks:
        needed = math.ceil(tasks / settings.batch_size)
        said = "%d of the %d tasks are used in %s. --steps %d would use all."
        logger.info(said, used, tasks, counted(steps, "step"), needed)


def shuffled(items: Sequence[Item], *seed: object) -> list[Item]:
    return random.Random(derive_seed(*seed)).sample(items, len(items))


def batch_at(items: Sequence[Item], step: int, settings: Schedule) -> Sequence[Item]:
    """A function of the step's number, so that a resumed training needs no saved order."""
    passes, within = divmod(step - 1, math.ceil(len(items) / settings.batch_size))
    start = within * settings.batch_size
    return shuffled(items, settings.seed, "pass", passes)[start : start + settings.batch_size]
