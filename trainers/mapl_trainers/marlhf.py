"""MARLHF (arXiv 2609.32827): a reward model from preferences, and then MAGRPO on its scores."""

from collections.abc import Mapping
from functools import partial
from typing import ClassVar

from pydantic import Field

from mapl_flow import Artifact, Team, Training
from mapl_flow.data.feedback.pairs import Ranking
from mapl_flow.rewards.names import is_built_in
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

PAPERS_SAMPLES = 80


def _may_pay(team: Team) -> bool:
    """A graph or a reward of the user's own may ask models that the team does not declare."""
    is_local = team.built_in and all(agent.is_local for agent in team.agents.values())
    return not (is_local and team.reward and is_built_in(team.reward))


class MARLHF(RewardModelSettings):
    """A reward model from logged rewards, preferences and corrections, or --tasks, and then MAGRPO on it."""

    learns_from: ClassVar = "pairs"

    normalize: bool = True
    """Divide advantages by the group's standard deviation, as the reward model's scores have no unit."""
    labelled_samples: int | None = Field(default=None, ge=2)
    """Runs of each task to choose pairs from. By default 80, or --samples where a call may be paid for."""
    rank_pairs_by: Ranking = "spread"
    """Keep the pairs with the best winner, those with the widest gap, or some of every gap."""
    reward_epochs: int = Field(default=4, ge=1)
    """The reward model's passes over its pairs."""

    def fit(self, training: Training) -> Mapping[str, Artifact]:
        check_can_sample(trainable_agents(training.team))
        base_model(training, self)
        samples = self.labelled_samples or (self.samples if _may_pay(training.team) else PAPERS_SAMPLES)
        labelling = self.model_copy(update={"samples": samples})
        by_task = all_pairs(training, labelling, self.pairs_per_task, self.rank_pairs_by)
        groups = [by_task[task] for task in shuffled(sorted(by_task), self.seed, "choose")]

        folder = training.folder / REWARD_MODEL
        fitted = fit_reward_model(training, self, split_pairs(self, groups), folder)

        tasks = training.tasks or [pairs[0].winner.task for pairs in groups]
        adapters = run_loop(training, self, tasks, partial(step_on_scores, self, fitted, self.samples))
        return {**adapters, REWARD_MODEL: Artifact(REWARD_MODEL, folder)}
