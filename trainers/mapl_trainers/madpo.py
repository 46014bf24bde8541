"""MADPO (arXiv 2609.32827): DPO for a team, with all agents' margins inside one sigmoid."""

import logging
from collections import Counter
from collections.abc import Mapping
from typing import ClassVar

from pydantic import Field

from mapl_flow.core.errors import InputError
from mapl_flow.core.versions import Artifact
from mapl_flow.training.trainer import Training
from mapl_trainers.loop.loop import STEPS, run_loop, shuffled
from mapl_trainers.loop.tokens import trainable_agents
from mapl_trainers.objectives.joint_dpo import JointDPO, TaskPairs, reasons, task_pairs
from mapl_trainers.objectives.labels import PairSource

logger = logging.getLogger(__name__)


class MADPO(JointDPO, PairSource):
    """Joint DPO, from logged rewards, preferences and corrections. With --tasks it collects them first."""

    learns_from: ClassVar = "pairs"

    learning_rate: float = Field(default=2e-4, gt=0)
    """AdamW's learning rate."""

    def fit(self, training: Training) -> Mapping[str, Artifact]:
        trainable_agents(training.team)
        tasks = self._usable_pairs(training)
        steps = self.steps_for_logs(len(tasks))
        return run_loop(
            training, self, tasks, steps, lambda learners, batch, _: self.preference_step(learners, batch)
        )

    def _usable_pairs(self, training: Training) -> list[TaskPairs]:
        by_task = self.offline_pairs(training, "madpo", corrections=True)
        usable: list[TaskPairs] = []
        skipped: Counter[str] = Counter()
        for task in shuffled(sorted(by_task), self.seed, "choose"):
            if len(usable) == self.most_tasks:
                self.note_unused(self.steps or STEPS, len(by_task))
                break
            if found := task_pairs(training, by_task[task], skipped):
                usable.append(found)

        if not usable:
            raise InputError(
                f'Team "{training.team.name}" has no pair of runs that madpo can learn from. '
                f"{reasons(skipped)} Check the agents' names and models."
            )
        if skipped:
            logger.warning("%s", reasons(skipped))
        pairs = sum(len(task.contrasts) for task in usable)
        logger.info("Learning from %d pairs of %d tasks.", pairs, len(usable))
        return usable
