"""MAPL's settings: those of its rounds, and of both its objectives."""

import logging
from typing import Literal, Self

from pydantic import Field, model_validator

from mapl_trainers import LoopSettings
from mapl_trainers.mapl.buffers import Buffer
from mapl_trainers.mapl.comparators import CURRENT
from mapl_trainers.objectives.reward_models import RewardModelSettings

logger = logging.getLogger(__name__)


class RoundSettings(RewardModelSettings):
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
    beta: float = Field(default=0.1, gt=0)
    """With madpo, how sharply the loss turns on the team's margin."""
    reference: bool = True
    """With madpo, measure margins from the starting version. Without, they are raw log-probabilities."""
    imitation: float | None = Field(default=None, ge=0)
    """With madpo, how much the winners are also imitated. By default 1 from trained weights, and else 0."""

    @model_validator(mode="after")
    def _warn_of_idle_settings(self) -> Self:
        of_both = {*LoopSettings.model_fields, "pairs_per_task", "rank_pairs_by"}
        of_marlhf = {*RewardModelSettings.model_fields, "policy_samples"} - of_both
        idle = of_marlhf if self.objective == "madpo" else {"beta", "reference", "imitation"}
        fields = type(self).model_fields
        if changed := sorted(name for name in idle if getattr(self, name) != fields[name].default):
            logger.warning("The objective %s does not use: %s.", self.objective, ", ".join(changed))
        return self
