"""MADPO (arXiv 2609.32827): DPO for a team, with all agents' margins inside one sigmoid."""

from collections.abc import Mapping
from functools import partial
from typing import ClassVar, Literal

from pydantic import Field
from torch import Tensor
from torch.nn.functional import logsigmoid

from mapl_flow import Artifact, Pair, Training
from mapl_trainers import Batch, LoopSettings, Step, offline_pairs, preference_step, run_loop


def joint_dpo_loss(margins: Tensor, beta: float) -> Tensor:
    """MADPO's loss for `margins` of shape (pairs, agents).

    Agent i's margin is `(lp_i(win) - ref_i(win)) - (lp_i(lose) - ref_i(lose))`. One sigmoid covers their
    sum, so a pair that the team already ranks rightly pushes no agent further.
    """
    return -logsigmoid(beta * margins.sum(dim=1)).mean()


class MADPO(LoopSettings):
    """Joint DPO, from logged rewards, preferences and corrections. With --tasks it collects them first."""

    learns_from: ClassVar = "pairs"

    learning_rate: float = Field(default=2e-4, gt=0)
    """AdamW's learning rate."""
    pairs_per_task: int = Field(default=16, ge=1)
    """How many of the pairs that rewards give are kept for a task. Other preferences are all kept."""
    rank_pairs_by: Literal["winner", "gap", "spread"] = "winner"
    """Keep the pairs with the best winner, those with the widest gap, or some of every gap."""
    beta: float = Field(default=0.1, gt=0)
    """How sharply the loss turns on the team's margin."""
    reference: bool = True
    """Measure margins from the starting version. Without, they are raw log-probabilities."""

    def fit(self, training: Training) -> Mapping[str, Artifact]:
        by_task = offline_pairs(training, self, self.pairs_per_task, self.rank_pairs_by)
        return run_loop(training, self, by_task, self._step)

    def _step(self, batch: Batch[list[Pair]]) -> Step:
        pairs = [pair for of_task in batch.items for pair in of_task]
        loss = partial(joint_dpo_loss, beta=self.beta)
        return preference_step(batch.learners, pairs, loss, reference=self.reference)
