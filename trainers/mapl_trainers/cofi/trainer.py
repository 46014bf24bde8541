"""CoFi-PGMA (arXiv 2604.22785): each agent ascends its own marginal contribution, not the team's reward."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import ClassVar, Literal

from pydantic import Field

from mapl_flow import Artifact, InputError, Run, Task, Team, Training, group_runs
from mapl_flow.core.failures import fault_of, floored
from mapl_flow.data.feedback.groups import by_task
from mapl_flow.evaluation.counterfactual.changes import EMPTY, baseline_of
from mapl_flow.jobs.scores import score_all
from mapl_graphs.layouts import Routing
from mapl_trainers import Batch, Step, policy_step, run_loop, tasks_to_run
from mapl_trainers.cofi.advantages import NO_CREDIT, centred, why_no_credit
from mapl_trainers.cofi.leave_one_out import Credits, LeftOut
from mapl_trainers.cofi.routing import RoutedTraining, RoutingSettings
from mapl_trainers.loop.learner import Learners, adapters_of
from mapl_trainers.loop.steps import Metrics, nothing_to_learn
from mapl_trainers.loop.tokens import trainable_agents
from mapl_trainers.objectives.policy_gradient import sampled_by_start

logger = logging.getLogger(__name__)


class CoFi(RoutingSettings):
    """Counterfactual credit: a routing team's router and proposers, or any team's agents through replay."""

    learns_from: ClassVar = "draws or replays"
    made_for: ClassVar = "routing"

    credit: Literal["doubly-robust", "winner-take-all", "leave-one-out", "shared"] | None = None
    """By default doubly-robust in a routing team and leave-one-out in any other.
    winner-take-all and shared are their baselines.
    """
    baseline: str = EMPTY
    """Leave-one-out: what an agent that is left out says. empty, resample, or any other text."""
    replays: int = Field(default=1, ge=1)
    """Leave-one-out: replays that are averaged, for each agent in each run."""
    samples: int = Field(default=4, ge=1)
    """Runs of each task, when --tasks is given."""
    kl: float = Field(default=0.02, ge=0)
    """The weight of the KL penalty to the starting version."""

    def fit(self, training: Training) -> Mapping[str, Artifact]:
        layout = training.team.layout
        credit = self.credit or ("doubly-robust" if isinstance(layout, Routing) else "leave-one-out")
        if credit in ("doubly-robust", "winner-take-all"):
            if not isinstance(layout, Routing):
                raise InputError(
                    f'--credit {credit} needs the structure "routing". Use leave-one-out or shared.'
                )
            routed = RoutedTraining(training, self, layout, robust=credit == "doubly-robust")
            return routed.on_logs() if training.tasks is None else routed.on_tasks()
        if self.router_only or self.cost_weight:
            raise InputError(
                f"--credit {credit} trains no router, so --router-only and --cost-weight do not apply. "
                'They need the structure "routing", and its default credit.'
            )
        left_out = LeftOut(training.store, baseline_of("", self.baseline), self.replays)
        replays = left_out if credit == "leave-one-out" else None
        try:
            if training.tasks is None:
                return self._from_logs(training, replays)
            return self._from_tasks(training, replays)
        finally:
            left_out.warn()

    def _from_tasks(self, training: Training, replays: LeftOut | None) -> Mapping[str, Artifact]:
        def make_step(batch: Batch[Task]) -> Step:
            runs = batch.sample()
            team = training.team.with_adapters(runs[0].version, adapters_of(batch.learners))
            credits, metrics = _credits(team, runs, batch.learners, replays)
            step = policy_step(self, batch.learners, centred(runs, credits), runs)
            return replace(step, metrics=metrics, idle=why_no_credit(runs) if replays else "")

        return run_loop(training, self, tasks_to_run(training), make_step)

    def _from_logs(self, training: Training, replays: LeftOut | None) -> Mapping[str, Artifact]:
        """No task has to repeat, as a run is compared with its own replay."""
        agents, reward = trainable_agents(training.team), training.team.reward
        if not reward or self.reward_source:
            raise InputError(
                "A run and its replays must be scored alike, so only the team's own reward will do. "
                'Add "reward:" to its file or give --reward, and leave out --reward-source.'
            )
        runs, others = sampled_by_start(training, training.logged_runs(score=False), agents)
        if not (groups := by_task(run for run in runs if fault_of(run) in (None, "team"))):
            advice = others or "Record some with: mapl-flow run TEAM --tasks FILE, or give --tasks here."
            raise nothing_to_learn(training, "logged runs", advice)
        if others:
            logger.warning("%s", others)
        known: Credits = {}

        def make_step(batch: Batch[list[Run]]) -> Step:
            whole = [training.store.run(run.id) for group in batch.items for run in group]
            scores = iter(
                score_all(reward, [r for r in whole if not fault_of(r)], training.store, reuse=True)
            )
            whole = floored([r if fault_of(r) else replace(r, feedback=(next(scores),)) for r in whole])
            if not any(run.reward is not None for run in whole):
                return Step([], [], sampled=whole)
            uncredited = [run for run in whole if run.id not in known]
            new, metrics = _credits(training.team, uncredited, batch.learners, replays)
            known.update(new)
            idle = NO_CREDIT if replays else group_runs(whole)[1].explain()
            return replace(
                policy_step(self, batch.learners, centred(whole, known)), metrics=metrics, idle=idle
            )

        return run_loop(training, self, groups, make_step)


def _credits(
    team: Team, runs: Sequence[Run], learners: Learners, replays: LeftOut | None
) -> tuple[Credits, Metrics]:
    """With no replays, every agent's credit is the team's reward."""
    rewarded = [run for run in runs if run.reward is not None]
    metrics: dict[str, float] = {"calls": sum(call.kind == "model" for run in runs for call in run.calls)}
    if not replays:
        repeated = [run for group in by_task(rewarded) if len(group) > 1 for run in group]
        return {r.id: dict.fromkeys(learners, r.reward or 0.0) for r in repeated}, metrics
    before = replays.calls
    credits = replays.credits(team, rewarded, list(learners))
    for agent in learners:
        if own := [one[agent] for one in credits.values() if agent in one]:
            metrics[f"credit/{agent}"] = fmean(own)
    return credits, metrics | {"replay_calls": replays.calls - before}
