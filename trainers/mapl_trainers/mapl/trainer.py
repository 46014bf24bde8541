"""MAPL (arXiv 2609.32827): MADPO or MARLHF, iterated on fresh comparisons with a comparator."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from torch import Tensor
from torch.nn.functional import logsigmoid

from mapl_flow import Artifact, InputError, Task, Training
from mapl_trainers import Batch, Step, preference_step, run_loop
from mapl_trainers.loop.batches import check_can_sample
from mapl_trainers.loop.tokens import trainable_agents
from mapl_trainers.mapl.comparators import CENTRALIZED
from mapl_trainers.mapl.rounds import Rounds
from mapl_trainers.mapl.settings import RoundSettings
from mapl_trainers.objectives.reward_models import base_model, step_on_scores

logger = logging.getLogger(__name__)


class MAPL(RoundSettings):
    """Iterated preference learning: fresh runs against a comparator's, and a buffer of the best pairs."""

    learns_from: ClassVar = "tasks"

    def fit(self, training: Training) -> Mapping[str, Artifact]:
        training.require_reward()
        self._set_paradigm(training)
        check_can_sample(agents := trainable_agents(training.team))
        # It guards what a start has learned.
        is_trained = all(agent.weights.adapter for agent in agents)
        imitation = float(is_trained) if self.imitation is None else self.imitation
        if self.objective == "marlhf":
            base_model(training, self)
        rounds = Rounds(self, training)

        def make_step(batch: Batch[Task]) -> Step:
            iteration = rounds.of_step(batch.number)
            metrics = rounds.compare(iteration, batch.learners)
            if self.objective == "marlhf":
                step = step_on_scores(self, rounds.reward_model(iteration), self.policy_samples, batch)
            else:
                pairs = rounds.drawn_for(batch.number)
                step = preference_step(
                    batch.learners,
                    pairs,
                    self._madpo_loss,
                    reference=self.reference,
                    imitation=imitation,
                )
                step = replace(step, idle=rounds.why_empty)
            return replace(step, metrics={**metrics, **step.metrics, "iteration": iteration + 1})

        ends = [own[-1] for own in rounds.steps]
        return run_loop(training, self, rounds.tasks, make_step, iteration_ends=ends) | rounds.finish()

    def _madpo_loss(self, margins: Tensor) -> Tensor:
        """That of madpo.py, as no algorithm imports another. A test holds the two to the same values."""
        return -logsigmoid(self.beta * margins.sum(dim=1)).mean()

    def _set_paradigm(self, training: Training) -> None:
        centralized = training.team.built_in and training.team.roles != list(training.team.agents)
        if centralized and self.paradigm not in (None, "cen-cen"):
            raise InputError(f"The team is centralized, so its paradigm is cen-cen and not {self.paradigm}.")
        if self.paradigm == "cen-cen" and not centralized:
            training.restructure(CENTRALIZED)
        if self.paradigm == "dec-cen":
            logger.warning("In the MAPL paper, dec-cen was usually the worst of the three paradigms.")
