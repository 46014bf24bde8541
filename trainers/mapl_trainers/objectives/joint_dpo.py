"""The joint DPO objective, for any source of pairs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from pydantic import Field
from torch import Tensor

from mapl_flow.core.answers import as_corrected
from mapl_flow.core.errors import CallError
from mapl_flow.core.records import Run
from mapl_flow.models.engine.requests import Example
from mapl_flow.training.trainer import Training
from mapl_trainers.loop.learner import Learner
from mapl_trainers.loop.loop import Learners, LoopSettings, Metrics, Step
from mapl_trainers.loop.tokens import trainable_agents
from mapl_trainers.objectives.losses import joint_dpo_loss
from mapl_trainers.objectives.pairs import Contrast, Pair, contrast


@dataclass(frozen=True)
class TaskPairs:
    contrasts: Sequence[Contrast]
    runs: Sequence[Run]


def task_pairs(training: Training, pairs: Sequence[Pair], skipped: Counter[str]) -> TaskPairs | None:
    """One task's pairs as tokens. `skipped` counts those that cannot be used, by the reason."""
    whole = training.store.by_id(run.id for pair in pairs for run in (pair.winner, pair.loser))
    agents = trainable_agents(training.team)
    contrasts: list[Contrast] = []
    runs: list[Run] = []
    for pair in pairs:
        won, lost = whole[pair.winner.id], whole[pair.loser.id]
        won = as_corrected(won) if won.id == lost.id else won
        try:
            # Such as a centralized run beside a decentralized one. The margin would have one side only.
            if sum(any(call.agent in training.team.agents for call in run.calls) for run in (won, lost)) == 1:
                skipped["none of the team's agents took part in one of the two runs"] += 1
            elif found := contrast(Pair(won, lost), agents):
                contrasts.append(found)
                runs += [pair.winner, pair.loser]
            else:
                skipped["the trainable agents made the same calls, or none, in both runs"] += 1
        except CallError as error:
            skipped[str(error)] += 1
    return TaskPairs(contrasts, runs) if contrasts else None


def reasons(skipped: Counter[str]) -> str:
    return f"Pairs were left out: {'; '.join(f'{count} because {why}' for why, count in skipped.items())}."


class JointDPO(LoopSettings):
    beta: float = Field(default=0.1, gt=0)
    """How sharply the loss turns on the team's margin."""
    reference: bool = True
    """Measure margins from the starting version. Without, they are raw log-probabilities."""

    def preference_step(self, learners: Learners, batch: Sequence[TaskPairs]) -> Step:
        contrasts = [one for task in batch for one in task.contrasts]
        updates = [partial(self.update, learners, contrasts)] if contrasts else []
        return Step(updates, [run for task in batch for run in task.runs])

    def update(self, learners: Learners, pairs: Sequence[Contrast]) -> Metrics:
        """The loss couples the agents. So margins are first found with no gradient, and each agent then
        backpropagates its log-probabilities, weighted by the loss's derivative, a micro-batch at a time.
        """
        examples, signs, scores = {}, {}, {}
        for name, learner in learners.items():
            examples[name] = list(dict.fromkeys(e for pair in pairs for e in pair.get(name, ())))
            signs[name] = torch.tensor(
                [[p.get(name, {}).get(e, 0) for e in examples[name]] for p in pairs], dtype=torch.float64
            )
            scores[name] = self._log_ratios(learner, examples[name]).requires_grad_()

        margins = torch.stack([signs[name] @ scores[name] for name in learners], dim=1)  # (pairs, agents)
        loss = joint_dpo_loss(margins, self.beta)
        for (name, learner), slopes in zip(
            learners.items(), torch.autograd.grad(loss, list(scores.values())), strict=True
        ):
            learner.backward(examples[name], partial(_weighted, slopes.tolist()))
        return {
            "loss": loss.item(),
            "accuracy": (margins.sum(dim=1) > 0).double().mean().item(),
            "pairs": len(pairs),
            **{
                f"margin/{name}": mean
                for name, mean in zip(learners, margins.mean(dim=0).tolist(), strict=True)
            },
        }

    def _log_ratios(self, learner: Learner, examples: Sequence[Example]) -> Tensor:
        def sums(logprobs: list[Tensor]) -> Tensor:
            return torch.tensor([tokens.sum().item() for tokens in logprobs], dtype=torch.float64)

        own = sums(learner.logprobs(examples))
        return own - sums(learner.reference_logprobs(examples)) if self.reference else own


def _weighted(weights: Sequence[float], i: int, logprobs: Tensor) -> Tensor:
    return weights[i] * logprobs.sum()
