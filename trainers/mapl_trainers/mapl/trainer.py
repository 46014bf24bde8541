"""MAPL (arXiv 2609.32827): MADPO or MARLHF, iterated on fresh comparisons with a comparator."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from mapl_flow.core.errors import InputError
from mapl_flow.core.records import Task
from mapl_flow.core.versions import Artifact
from mapl_flow.training.trainer import Training
from mapl_trainers.loop.loop import STEPS, Learners, Step, run_loop
from mapl_trainers.mapl.buffers import Buffer
from mapl_trainers.mapl.comparators import CENTRALIZED, CURRENT
from mapl_trainers.mapl.rounds import Rounds
from mapl_trainers.objectives.joint_dpo import JointDPO, task_pairs
from mapl_trainers.objectives.labels import PairSource
from mapl_trainers.objectives.reward_models import RewardModelling

logger = logging.getLogger(__name__)


class MAPL(JointDPO, RewardModelling, PairSource):
    """Iterated preference learning: fresh runs against a comparator's, and a buffer of the best pairs."""

    learns_from: ClassVar = "tasks"

    objective: Literal["madpo", "marlhf"] = "madpo"
    """What learns from the buffer."""
    iterations: int = Field(default=4, ge=1)
    """Rounds of comparing. They share the steps."""
    samples: int = Field(default=20, ge=1)
    """Runs of each task by the team in a round, and as many by the comparator."""
    policy_samples: int = Field(default=6, ge=2)
    """With marlhf, the runs of each task in a policy step."""
    pairs_per_task: int = Field(default=4, ge=1)
    """The top k: how many of a task's pairs enter the buffer. A judge's are all kept."""
    buffer: Buffer = "decay"
    """Which rounds' pairs are trained on."""
    decay: float = Field(default=0.8, gt=0, le=1)
    """With the decay buffer, a round's weight is this to the power of its age."""
    nearest: int = Field(default=2, ge=1)
    """With the nearest-k buffer, how many rounds are kept."""
    comparator: str = Field(default=CURRENT, min_length=1)
    """current, previous (the team one round ago), a version, a local/ model or an API model."""
    comparator_api_base: str | None = None
    """The server of an API comparator. Its key comes from the environment."""
    paradigm: Literal["dec-dec", "cen-cen", "dec-cen"] | None = None
    """Whether the agents, then the comparator, are decentralized or centralized. By default as the team."""

    @model_validator(mode="after")
    def _warn_of_idle_settings(self) -> Self:
        of_marlhf = {*RewardModelling.model_fields, "policy_samples"}
        of_madpo = set(JointDPO.model_fields)
        fields = type(self).model_fields
        idle = of_marlhf - of_madpo if self.objective == "madpo" else of_madpo - of_marlhf
        if changed := sorted(name for name in idle if getattr(self, name) != fields[name].default):
            logger.warning("The objective %s does not use: %s.", self.objective, ", ".join(changed))
        return self

    @property
    def group_size(self) -> int:
        return self.policy_samples

    def fit(self, training: Training) -> Mapping[str, Artifact]:
        training.require_reward()
        self._set_paradigm(training)
        self.check_can_sample(training)
        if self.objective == "marlhf":
            self.reward_models_base(training)
        steps = self.steps or STEPS
        rounds = Rounds(self, training, steps)

        def make_step(learners: Learners, batch: Sequence[Task], number: int) -> Step:
            iteration = rounds.of_step(number)
            metrics = rounds.compare(iteration, learners)
            if self.objective == "marlhf":
                step = self.step_on_scores(training, learners, batch, number, rounds.reward_model(iteration))
            else:
                within = rounds.steps[iteration].index(number)
                drawn = rounds.sample(iteration)[within * self.batch_size :][: self.batch_size]
                usable = [own for pairs in drawn if (own := task_pairs(training, pairs, rounds.skipped))]
                step = replace(self.preference_step(learners, usable), idle=rounds.why_empty)
            return replace(step, metrics={**metrics, **step.metrics, "iteration": iteration + 1})

        ends = [own[-1] for own in rounds.steps]
        artifacts = run_loop(training, self, rounds.tasks, steps, make_step, iteration_ends=ends)
        return artifacts | rounds.finish()

    def _set_paradigm(self, training: Training) -> None:
        centralized = training.team.roles != list(training.team.agents)
        if centralized and self.paradigm not in (None, "cen-cen"):
            raise InputError(f"The team is centralized, so its paradigm is cen-cen and not {self.paradigm}.")
        if self.paradigm == "cen-cen" and not centralized:
            training.restructure(CENTRALIZED)
        if self.paradigm == "dec-cen":
            logger.warning("In the MAPL paper, dec-cen was usually the worst of the three paradigms.")
