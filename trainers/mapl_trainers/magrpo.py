"""MAGRPO (arXiv 2508.04652): every agent ascends the team's group-relative advantage."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean

import torch
from pydantic import Field

from mapl_flow.agent import Agent
from mapl_flow.engine.sampling import NOT_FINITE
from mapl_flow.errors import InputError
from mapl_flow.records import Run, Task, derive_seed
from mapl_flow.trainer import Training
from mapl_flow.versions import Artifact
from mapl_trainers.examples import own_calls, sampled_by, trainable_agents
from mapl_trainers.groups import Group, group_runs
from mapl_trainers.loop import STEPS, Learners, LoopSettings, NotFinite, Step, run_loop
from mapl_trainers.losses import group_advantages
from mapl_trainers.policy_gradient import Episode, PolicyGradient

logger = logging.getLogger(__name__)


class MAGRPO(LoopSettings):
    """Policy gradient on the team's reward, from fresh runs of --tasks or from logged samples."""

    normalize: bool = False
    """Divide advantages by the group's standard deviation."""
    updates: int = Field(default=1, ge=1)
    """Optimizer steps on each batch."""
    clip: float = Field(default=0.2, gt=0)
    """A token's probability ratio is clipped at 1 +- this."""
    kl: float = Field(default=0.0, ge=0)
    """The weight of the KL penalty to the starting version."""

    def fit(self, training: Training) -> Mapping[str, Artifact]:
        agents = trainable_agents(training.team)
        return (
            self._from_logs(training, agents)
            if training.tasks is None
            else self._from_rollouts(training, agents)
        )

    def _step(self, learners: Learners, groups: Sequence[Group], *, fresh: bool) -> Step:
        episodes = []
        for group in groups:
            advantages = group_advantages(
                torch.tensor(group.rewards, dtype=torch.float64), normalize=self.normalize
            )
            for run, advantage in zip(group.runs, advantages.tolist(), strict=True):
                episodes.append(Episode(run, dict.fromkeys(learners, advantage)))
        updates = [
            PolicyGradient(learners, episodes, self.clip, self.kl, fresh and not i)
            for i in range(self.updates)
        ]
        return Step(updates if episodes else [], [episode.run for episode in episodes])

    def _from_rollouts(self, training: Training, agents: Sequence[Agent]) -> Mapping[str, Artifact]:
        training.require_reward()
        for agent in agents:
            if agent.temperature == 0:
                raise InputError(
                    f'Agent "{agent.name}" has temperature 0, so its samples cannot differ and magrpo cannot '
                    "train it. Raise its temperature, or give it frozen: true."
                )

        def make_step(learners: Learners, tasks: Sequence[Task], number: int) -> Step:
            adapters = {name: learner.adapter for name, learner in learners.items()}
            runs = training.roll_out(
                tasks, samples=self.samples, seed=derive_seed(self.seed, number), adapters=adapters
            )
            if any(NOT_FINITE in (run.error or "") for run in runs):
                raise NotFinite("A token's probability", number)
            groups, counts = group_runs(runs)
            metrics = {
                **_mean_scores(runs),
                "failed": counts.failed,
                "unrewarded": counts.unrewarded,
                "tied": counts.tied,
            }
            step = self._step(learners, groups, fresh=True)
            return replace(step, metrics=metrics, idle=counts.explain(), broken="reward" not in metrics)

        return run_loop(training, self, training.tasks or (), self.steps or STEPS, make_step)

    def _from_logs(self, training: Training, agents: Sequence[Agent]) -> Mapping[str, Artifact]:
        def whole(run: Run) -> Run:
            return training.store.run(run.id)

        def on_policy(run: Run) -> bool:
            made = whole(run)
            calls = [(call, agent) for agent in agents for call in own_calls(made, agent)]
            return bool(calls) and all(sampled_by(call, agent) for call, agent in calls)

        logged = training.logged_runs()
        start = training.team._version_name
        runs = [run for run in logged if run.status != "ok" or (run.version == start and on_policy(run))]
        groups, counts = group_runs(runs, self.reward_source)
        stale = sum(run.status == "ok" and run.version != start for run in logged)
        unusable = len(logged) - len(runs)
        others = bool(unusable) * (
            f"A policy gradient cannot use {unusable} of {len(logged)} runs: {stale} are not of the "
            f"version {start}, and {unusable - stale} were sampled by another model, at temperature 0, "
            "or with top-p or top-k. madpo can."
        )
        if not groups:
            reasons = " ".join(filter(None, [others, counts.explain()]))
            raise InputError(
                f'Team "{training.team.name}" has no logged runs that magrpo can learn from. {reasons}'
            )
        if others:
            logger.warning("%s", others)

        def make_step(learners: Learners, batch: Sequence[Group], _: int) -> Step:
            return self._step(
                learners, [Group(tuple(map(whole, g.runs)), g.rewards) for g in batch], fresh=False
            )

        return run_loop(training, self, groups, self.steps_for_logs(len(groups)), make_step)


def _mean_scores(runs: Sequence[Run]) -> dict[str, float]:
    scores = [
        {"reward": run.reward, **{f"reward/{k}": v for k, v in run.metrics.items()}}
        for run in runs
        if run.reward is not None
    ]
    names = dict.fromkeys(name for score in scores for name in score)
    return {name: fmean(score[name] for score in scores if name in score) for name in names}
