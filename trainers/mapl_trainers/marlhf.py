"""MARLHF (arXiv 2609.32827): a reward model from preferences, and then MAGRPO on its scores."""

from collections.abc import Mapping
from functools import partial
from typing import ClassVar

from mapl_flow import Artifact, Training
from mapl_trainers import run_loop
from mapl_trainers.loop.batches import check_can_sample, shuffled
from mapl_trainers.loop.tokens import trainable_agents
from mapl_trainers.objectives.labels import all_pairs
from mapl_trainers.objectives.reward_models import (
    REWARD_MODEL,
    RewardModelSettings,
    base_model,
    fit_reward_model,
    split_pairs,
    step_on_scores,
)


class MARLHF(RewardModelSettings):
    """A reward model from logged rewards, preferences and corrections, or --tasks, and then MAGRPO on it."""

    learns_from: ClassVar = "pairs"

    def fit(self, training: Training) -> Mapping[str, Artifact]:
        check_can_sample(trainable_agents(training.team))
        base_model(training, self)
        by_task = all_pairs(training, self, self.pairs_per_task, self.rank_pairs_by)
        groups = [by_task[task] for task in shuffled(sorted(by_task), self.seed, "choose")]

        folder = training.folder / REWARD_MODEL
        fitted = fit_reward_model(training, self, split_pairs(self, groups), folder)

        tasks = training.tasks or [pairs[0].winner.task for pairs in groups]
        adapters = run_loop(training, self, tasks, partial(step_on_scores, self, fitted, self.samples))
        return {**adapters, REWARD_MODEL: Artifact(REWARD_MODEL, folder)}
