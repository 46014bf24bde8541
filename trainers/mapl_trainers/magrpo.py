"""MAGRPO (arXiv 2508.04652): every agent ascends the team's group-relative advantage."""

import logging
from collections.abc import Mapping, Sequence
from typing import ClassVar

from mapl_flow.core.errors import InputError
from mapl_flow.core.records import Task
from mapl_flow.core.versions import Artifact
from mapl_flow.models.agent import Agent
from mapl_flow.training.trainer import Training
from mapl_trainers.loop.loop import STEPS, Learners, Step, run_loop
from mapl_trainers.loop.tokens import trainable_agents
from mapl_trainers.objectives.groups import Group, group_runs
from mapl_trainers.objectives.policy_gradient import GroupRelative, sampled_by_start

logger = logging.getLogger(__name__)


class MAGRPO(GroupRelative):
    """Policy gradient on the team's reward, from fresh runs of --tasks or from logged samples."""

    learns_from: ClassVar = "samples"

    def fit(self, training: Training) -> Mapping[str, Artifact]:
        if training.tasks is None:
            return self._from_logs(training, trainable_agents(training.team))
        self.check_can_sample(training)
        training.require_reward()

        def make_step(learners: Learners, tasks: Sequence[Task], number: int) -> Step:
            return self.step_on_runs(learners, self.sample(training, learners, tasks, number))

        return run_loop(training, self, training.tasks, self.steps or STEPS, make_step)

    def _from_logs(self, training: Training, agents: Sequence[Agent]) -> Mapping[str, Artifact]:
        runs, others = sampled_by_start(training, training.logged_runs(), agents)
        groups, counts = group_runs(runs, self.reward_source)
        if not groups:
            reasons = " ".join(filter(None, [others, counts.explain()]))
            raise InputError(
                f'Team "{training.team.name}" has no logged runs that magrpo can learn from. {reasons}'
            )
        if others:
            logger.warning("%s", others)

        def make_step(learners: Learners, batch: Sequence[Group], _: int) -> Step:
            whole = training.store.by_id(run.id for group in batch for run in group.runs)
            groups = [Group(tuple(whole[run.id] for run in own.runs), own.rewards) for own in batch]
            return self.step_on_groups(learners, groups, fresh=False)

        return run_loop(training, self, groups, self.steps_for_logs(len(groups)), make_step)
