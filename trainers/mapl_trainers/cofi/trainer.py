"""CoFi-PGMA (arXiv 2604.22785): each agent ascends its own marginal contribution, not the team's reward."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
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
from mapl_trainers.cofi.advantages import NO_CREDIT, centred
from mapl_trainers.cofi.choice import TeamCredit, choose_credit, why_no_swap
from mapl_trainers.cofi.leave_one_out import Credits, LeftOut
from mapl_trainers.cofi.routing import RoutedTraining, RoutingSettings
from mapl_trainers.cofi.swap import Swapped
from mapl_trainers.loop.learner import Learners, adapters_of
from mapl_trainers.loop.steps import Metrics, nothing_to_learn
from mapl_trainers.loop.tokens import trainable_agents
from mapl_trainers.objectives.policy_gradient import sampled_by_start

logger = logging.getLogger(__name__)


class CoFi(RoutingSettings):
    """Counterfactual credit: a routing team's router and proposers, or each agent of any other team."""

    learns_from: ClassVar = "draws or replays"
    made_for: ClassVar = "routing"

    credit: (
        Literal["doubly-robust", "marginal", "winner-take-all", "swap", "leave-one-out", "shared"] | None
    ) = None
    """The first three are for a routing team, whose default is doubly-robust.
    For any other team, one of the last three is chosen from its graph.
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
        credit = self.credit or ("doubly-robust" if isinstance(layout, Routing) else None)
        if credit in ("doubly-robust", "marginal", "winner-take-all"):
            if not isinstance(layout, Routing):
                raise InputError(
                    f'--credit {credit} needs the structure "routing", with no cascade. '
                    "Use swap, leave-one-out or shared."
                )
            logger.info("The credit is %s.", credit)
            routed = RoutedTraining(training, self, layout, credit)
            return routed.on_logs() if training.tasks is None else routed.on_tasks()
        if self.router_only or self.cost_weight:
            raise InputError(
                "This credit trains no router, so --router-only and --cost-weight do not apply. "
                'They need the structure "routing" with no cascade, and its default credit.'
            )
        if not credit and (self.baseline, self.replays) != (EMPTY, 1):
            credit = "leave-one-out"
        rules = _Rules(
            credit,
            LeftOut(training.store, baseline_of("", self.baseline), self.replays),
            Swapped(training.store),
        )
        try:
            return (
                self._from_logs(training, rules)
                if training.tasks is None
                else self._from_tasks(training, rules)
            )
        finally:
            rules.left_out.warn()
            rules.swapped.warn()

    def _from_tasks(self, training: Training, rules: "_Rules") -> Mapping[str, Artifact]:
        def make_step(batch: Batch[Task]) -> Step:
            runs = batch.sample()
            team = training.staging.stage(training.team, training.steps, adapters_of(batch.learners))
            credit = rules.choose(team, runs, batch.learners)
            credits, metrics = rules.credits(credit, team, runs, batch.learners)
            step = policy_step(self, batch.learners, centred(runs, credits), runs)
            return replace(step, metrics=metrics, idle=_why_idle(credit, runs))

        return run_loop(training, self, tasks_to_run(training), make_step)

    def _from_logs(self, training: Training, rules: "_Rules") -> Mapping[str, Artifact]:
        """With leave-one-out no task has to repeat, as a run is compared with its own replay."""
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
        known: dict[TeamCredit, Credits] = defaultdict(dict)

        def make_step(batch: Batch[list[Run]]) -> Step:
            whole = [training.store.run(run.id) for group in batch.items for run in group]
            scores = iter(
                score_all(reward, [r for r in whole if not fault_of(r)], training.store, reuse=True)
            )
            whole = floored([r if fault_of(r) else replace(r, feedback=(next(scores),)) for r in whole])
            if not any(run.reward is not None for run in whole):
                return Step([], [], sampled=whole)
            credit = rules.choose(training.team, whole, batch.learners)
            uncredited = [run for run in whole if run.id not in known[credit]]
            new, metrics = rules.credits(credit, training.team, uncredited, batch.learners)
            known[credit] |= new
            step = policy_step(self, batch.learners, centred(whole, known[credit]))
            return replace(step, metrics=metrics, idle=_why_idle(credit, whole))

        return run_loop(training, self, groups, make_step)


@dataclass
class _Rules:
    """The credits of a team that does not route."""

    given: TeamCredit | None
    left_out: LeftOut
    swapped: Swapped
    _said: set[TeamCredit] = field(default_factory=set)

    def choose(self, team: Team, runs: Sequence[Run], learners: Learners) -> TeamCredit:
        """From each step's own runs, as a graph may take other paths, and a resume knows no others."""
        assert team.reward
        if not (rewarded := [run for run in runs if run.reward is not None]):
            return self.given or "shared"
        if self.given == "swap" and (
            reason := next(filter(None, (why_no_swap([run], learners) for run in rewarded)), "")
        ):
            raise InputError(
                f"--credit swap does not suit this team, as {reason}. Use leave-one-out or shared."
            )
        if self.given:
            return self.given
        credit, reason = choose_credit(rewarded, learners, team.reward)
        if credit not in self._said:
            logger.info("The credit is %s, as %s. --credit chooses another.", credit, reason)
            self._said.add(credit)
        return credit

    def credits(
        self, credit: TeamCredit, team: Team, runs: Sequence[Run], learners: Learners
    ) -> tuple[Credits, Metrics]:
        rewarded = [run for run in runs if run.reward is not None]
        calls = sum(call.kind == "model" for run in runs for call in run.calls)
        metrics: dict[str, float] = {f"rule/{credit}": 1, "calls": calls}
        if credit == "shared":
            repeated = [run for group in by_task(rewarded) if len(group) > 1 for run in group]
            return {r.id: dict.fromkeys(learners, r.reward or 0.0) for r in repeated}, metrics
        if credit == "swap":
            return self.swapped.credits(team, rewarded, list(learners)), metrics
        before = self.left_out.calls
        credits = self.left_out.credits(team, rewarded, list(learners))
        for agent in learners:
            if own := [one[agent] for one in credits.values() if agent in one]:
                metrics[f"credit/{agent}"] = fmean(own)
        return credits, metrics | {"replay_calls": self.left_out.calls - before}


def _why_idle(credit: TeamCredit, runs: Sequence[Run]) -> str:
    counts = group_runs(runs)[1]
    has_signal = credit != "shared" and (counts.usable or (credit == "leave-one-out" and counts.alone))
    return NO_CREDIT if has_signal else counts.explain()
