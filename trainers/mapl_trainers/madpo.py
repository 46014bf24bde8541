"""MADPO (arXiv 2609.32827): DPO for a team, with all agents' margins inside one sigmoid."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial

import torch
from pydantic import Field
from torch import Tensor

from mapl_flow.agent import Agent
from mapl_flow.engine.work import Example
from mapl_flow.errors import CallError, InputError
from mapl_flow.records import Run
from mapl_flow.trainer import Training
from mapl_flow.versions import Artifact
from mapl_trainers.examples import trainable_agents
from mapl_trainers.groups import group_runs
from mapl_trainers.learner import Learner
from mapl_trainers.loop import STEPS, Learners, LoopSettings, Metrics, Step, run_loop, shuffled
from mapl_trainers.losses import joint_dpo_loss
from mapl_trainers.pairs import Contrast, Pair, Ranking, contrast, pairs_by_task

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _TaskPairs:
    contrasts: Sequence[Contrast]
    runs: Sequence[Run]


class MADPO(LoopSettings):
    """Joint DPO, from logged rewards and preferences. With --tasks it collects them first."""

    learning_rate: float = Field(default=2e-4, gt=0)
    """AdamW's learning rate."""
    beta: float = Field(default=0.1, gt=0)
    """How sharply the loss turns on the team's margin."""
    pairs_per_task: int = Field(default=16, ge=1)
    """How many of the pairs that rewards give are kept for a task. Stored preferences are all kept."""
    rank_pairs_by: Ranking = "winner"
    """Keep the pairs with the best winner, or with the widest gap."""
    reference: bool = True
    """Measure margins from the starting version. Without, they are raw log-probabilities."""

    def fit(self, training: Training) -> Mapping[str, Artifact]:
        tasks = self._usable_pairs(training, trainable_agents(training.team))

        def make_step(learners: Learners, batch: Sequence[_TaskPairs], _: int) -> Step:
            contrasts = [one for task in batch for one in task.contrasts]
            return Step(
                [partial(self.update, learners, contrasts)], [run for task in batch for run in task.runs]
            )

        return run_loop(training, self, tasks, self.steps_for_logs(len(tasks)), make_step)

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

    def _runs(self, training: Training) -> list[Run]:
        if training.tasks is None:
            return training.logged_runs()
        if training.checkpoint.exists():
            return list(training.store.runs(training=training.id, calls=False))
        training.require_reward()
        tasks = shuffled(training.tasks, self.seed, "collect")[: self._most_tasks]
        self.note_unused(self.steps or STEPS, len(training.tasks))
        with training.progress("Collecting runs", len(tasks) * self.samples) as bar:
            collect = partial(training.roll_out, samples=self.samples, seed=self.seed, bar=bar)
            trial = self.patience * self.batch_size
            runs = collect(tasks[:trial])
            # If those give no pair, the rest would only make the user wait for the same message.
            return runs + collect(tasks[trial:]) if tasks[trial:] and group_runs(runs)[0] else runs

    def _usable_pairs(self, training: Training, agents: Sequence[Agent]) -> list[_TaskPairs]:
        runs = self._runs(training)
        groups, counts = group_runs(runs, self.reward_source)
        preferences = training.store.preferences(team=training.team.name)
        by_task = pairs_by_task(runs, groups, preferences, self.pairs_per_task, self.rank_pairs_by)
        nothing = f'Team "{training.team.name}" has no pair of runs that madpo can learn from.'
        if not by_task:
            raise InputError(f"{nothing} {counts.explain()}")

        usable: list[_TaskPairs] = []
        skipped: Counter[str] = Counter()
        for task in shuffled(sorted(by_task), self.seed, "choose"):
            if len(usable) == self._most_tasks:
                self.note_unused(self.steps or STEPS, len(by_task))
                break
            whole = cache(training.store.run)
            kept = []
            for pair in by_task[task]:
                try:
                    if found := contrast(Pair(whole(pair.winner.id), whole(pair.loser.id)), agents):
                        kept.append((pair, found))
                    else:
                        skipped["the trainable agents made the same calls, or none, in both runs"] += 1
                except CallError as error:
                    skipped[str(error)] += 1
            if kept:
                usable.append(
                    _TaskPairs([c for _, c in kept], [run for p, _ in kept for run in (p.winner, p.loser)])
                )

        reasons = "; ".join(f"{count} because {reason}" for reason, count in skipped.items())
        if not usable:
            raise InputError(f"{nothing} Pairs were left out: {reasons}. Check the agents' names and models.")
        if skipped:
            logger.warning("Pairs were left out: %s.", reasons)
        logger.info(
            "Learning from %d pairs of %d tasks.", sum(len(task.contrasts) for task in usable), len(usable)
        )
        return usable

    @property
    def _most_tasks(self) -> int:
        return (self.steps or STEPS) * self.batch_size


def _weighted(weights: Sequence[float], i: int, logprobs: Tensor) -> Tensor:
    return weights[i] * logprobs.sum()
