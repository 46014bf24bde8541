"""MAGRPO (arXiv 2508.04652): every agent ascends the team's group-relative advantage."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import torch
from torch import Tensor

from mapl_flow import Artifact, Group, Run, Task, Training, group_runs
from mapl_trainers import (
    Batch,
    Episode,
    Learner,
    PolicySettings,
    Step,
    logged_groups,
    policy_step,
    run_loop,
    tasks_to_run,
)


def advantages(rewards: Tensor, *, normalize: bool = False) -> Tensor:
    """Each of a group's G rewards less the mean of the others: `G / (G - 1) * (R - mean R)`."""
    centred = len(rewards) / (len(rewards) - 1) * (rewards - rewards.mean())
    return centred / rewards.std().clamp(min=1e-9) if normalize else centred


class MAGRPO(PolicySettings):
    """Policy gradient on the team's reward, from fresh runs of --tasks or from logged samples."""

    learns_from: ClassVar = "samples"

    normalize: bool | None = None
    """Divide advantages by the group's standard deviation. By default only for logged runs."""

    def fit(self, training: Training) -> Mapping[str, Artifact]:
        if training.tasks is None:
            return run_loop(training, self, logged_groups(training, self.reward_source), self._on_logs)
        return run_loop(training, self, tasks_to_run(training), self._on_tasks)

    def _on_tasks(self, batch: Batch[Task]) -> Step:
        runs = batch.sample()
        groups, _ = group_runs(runs)
        return self._ascend(batch.learners, groups, sampled=runs)

    def _on_logs(self, batch: Batch[Group]) -> Step:
        with_calls = batch.training.store.run
        groups = [Group(tuple(with_calls(run.id) for run in own.runs), own.rewards) for own in batch.items]
        return self._ascend(batch.learners, groups, sampled=())

    def _ascend(
        self, learners: Mapping[str, Learner], groups: Sequence[Group], sampled: Sequence[Run]
    ) -> Step:
        episodes, normalize = [], not sampled if self.normalize is None else self.normalize
        for group in groups:
            found = advantages(torch.tensor(group.rewards, dtype=torch.float64), normalize=normalize)
            for run, advantage in zip(group.runs, found.tolist(), strict=True):
                episodes.append(Episode(run, dict.fromkeys(learners, advantage)))
        return policy_step(self, learners, episodes, sampled)
