"""MARLHF (arXiv 2609.32827): a reward model from preferences, and then MAGRPO on its scores."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from mapl_flow.core.records import Task
from mapl_flow.core.versions import Artifact
from mapl_flow.training.trainer import Training
from mapl_trainers.loop.loop import STEPS, Learners, Step, run_loop, shuffled
from mapl_trainers.objectives.labels import PairSource, stated_pairs
from mapl_trainers.objectives.reward_models import REWARD_MODEL, RewardModelling


class MARLHF(RewardModelling, PairSource):
    """A reward model from logged rewards and preferences, or from --tasks, and then MAGRPO on it."""

    learns_from: ClassVar = "pairs"

    def fit(self, training: Training) -> Mapping[str, Artifact]:
        self.check_can_sample(training)
        self.reward_models_base(training)
        by_task = stated_pairs(training) if training.tasks else {}
        # With people's preferences and no reward, --tasks are only for the policy to practise on.
        if training.team.reward or not by_task:
            for task, pairs in self.offline_pairs(training, "marlhf", required=not by_task).items():
                by_task[task] = [*by_task.get(task, ()), *pairs]
        groups = [by_task[task] for task in shuffled(sorted(by_task), self.seed, "choose")]
        folder = training.folder / REWARD_MODEL
        model = self.reward_model_of(training, self.split(groups), folder)
        tasks = training.tasks or [pairs[0].winner.task for pairs in groups]

        def make_step(learners: Learners, batch: Sequence[Task], number: int) -> Step:
            return self.step_on_scores(training, learners, batch, number, model)

        adapters = run_loop(training, self, tasks, self.steps or STEPS, make_step)
        return {**adapters, REWARD_MODEL: Artifact(REWARD_MODEL, folder)}
