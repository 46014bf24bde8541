"""CoFi-PGMA on a routing team: the reward predictor and the proposing agents learn together."""

import copy
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Literal

from pydantic import Field, ValidationInfo, field_validator

from mapl_flow import Agent, Artifact, InputError, Run, Task, Training
from mapl_flow.core.failures import floored
from mapl_flow.data.feedback.groups import by_task
from mapl_flow.rewards import reward_source
from mapl_graphs.encoders import SENTENCES, encoder_for
from mapl_graphs.layouts import ROUTER, Routing
from mapl_graphs.routers.decisions import Decided, Decision, decided_in
from mapl_graphs.routers.learned import LearnedRouter
from mapl_graphs.routers.measures import best_rewards, routing_measures
from mapl_trainers import Batch, Episode, PolicySettings, Step, policy_step, run_loop, tasks_to_run
from mapl_trainers.cofi.advantages import centred, why_no_credit
from mapl_trainers.cofi.router_fitting import check_prices, decisions_to_learn, held_out_brier, with_handicaps
from mapl_trainers.cofi.routing_credit import (
    RECENT,
    doubly_robust_advantages,
    marginal_credit,
    winner_take_all,
)
from mapl_trainers.loop.batches import batch_at, shuffled
from mapl_trainers.loop.settings import STEPS
from mapl_trainers.objectives.policy_gradient import sampled_by_start

logger = logging.getLogger(__name__)

# The predictor is fitted anew in each step, to the latest decisions, as the agents keep changing.
_WINDOW = 1000

RoutingCredit = Literal["doubly-robust", "marginal", "winner-take-all"]


class RoutingSettings(PolicySettings):
    router_only: bool = False
    """Routing: train the router, and leave the agents as they are."""
    encoder: str | None = None
    """Routing: how the predictor reads texts. A local/ sentence encoder, or words, which needs no download.
    By default the starting version's, or all-MiniLM-L6-v2.
    """
    cost_weight: float = Field(default=0.0, ge=0)
    """Routing: the reward that a dollar is worth. It needs a team with propose: false."""
    warmup: int = Field(default=8, ge=0)
    """Routing: batches that only the predictor learns from, before the first step."""
    tau: tuple[float, float] = (1.0, 0.7)
    """Routing: the router's temperature at the first step and the last, in units of reward."""
    epsilon: tuple[float, float] = (0.05, 0.03)
    """Routing: the share of the probability that is spread evenly, at the first step and the last."""
    oracle: bool | None = None
    """Routing: also score the proposals that were not chosen, for the metrics alone.
    By default yes, unless the reward is a judge.
    """
    category: str = "category"
    """Routing: the column of a task's kind, for the metric specialization."""

    @field_validator("tau", "epsilon", mode="before")
    @classmethod
    def _constant(cls, given: object) -> object:
        return given if isinstance(given, list | tuple) else (given, given)

    @field_validator("tau", "epsilon")
    @classmethod
    def _in_range(cls, ends: tuple[float, float], info: ValidationInfo) -> tuple[float, float]:
        if min(ends) <= 0 or (info.field_name == "epsilon" and max(ends) > 1):
            raise ValueError(
                f"Give a number above 0{' and up to 1' * (info.field_name == 'epsilon')}, or two"
            )
        return ends


class RoutedTraining:
    def __init__(
        self, training: Training, settings: RoutingSettings, layout: Routing, credit: RoutingCredit
    ) -> None:
        self._training, self._settings, self._credit = training, settings, credit
        if settings.cost_weight and layout.propose:
            raise InputError(
                "--cost-weight saves nothing in a team where every agent proposes, as all are paid for. "
                'Give the team the option "propose: false".'
            )
        proposers = (training.team.agents[name] for name in layout.candidates)
        self._agents: list[Agent] = [one for one in proposers if one.trainable and not settings.router_only]
        version, parent = training.team.version, training.team.learned
        assert isinstance(parent, LearnedRouter | None)
        if version and version.config.get("cost_weight") and not settings.cost_weight:
            logger.warning(
                "%s was trained with --cost-weight. Without it, the new router ignores cost.", version
            )
        encoder = settings.encoder or (parent.encoder if parent else SENTENCES)
        self._blank = self._start = LearnedRouter(layout.candidates, layout.propose, encoder)
        if parent and parent.reads_as(self._blank):
            self._start = replace(parent, handicaps={})
        self._seen: list[Decision] | None = None

    def on_tasks(self) -> Mapping[str, Artifact]:
        training, settings = self._training, self._settings
        tasks = tasks_to_run(training, self._agents)
        encoder_for(self._start.encoder)
        steps = settings.steps or STEPS

        def make_step(batch: Batch[Task]) -> Step:
            warm: list[Run] = []
            for extra in range(settings.warmup * (batch.number == 1)):
                early = replace(batch, items=batch_at(tasks, steps + 1 + extra, settings), number=-extra)
                warm += [run for run, _ in self._decide(early, 0)[2]]
            earlier = self._decisions()[-RECENT:]
            router, runs, decided = self._decide(batch, (batch.number - 1) / max(steps - 1, 1))
            episodes, measures = self._episodes(decided, router, earlier, False), self._measures(decided)
            updates = policy_step(settings, batch.learners, episodes, runs).updates
            if not batch.learners and decided:
                updates = [lambda: {"loss": measures["brier"]}]
            return Step(updates, [*warm, *(run for run, _ in decided)], runs, measures, why_no_credit(runs))

        adapters = run_loop(training, settings, tasks, make_step, agents=self._agents)
        decisions = self._decisions()
        return {**adapters, **self._saved(self._start.fitted(decisions), decisions)}

    def on_logs(self) -> Mapping[str, Artifact]:
        """Each run is credited by the predictor that was fitted without its task."""
        training, settings = self._training, self._settings
        decided = decisions_to_learn(training, self._blank, settings.reward_source)
        decisions = [decision for _, decision in decided]
        with training.progress("Reading decisions", len(decisions)) as bar:
            router = self._blank.fitted(decisions, bar.advance)
        artifacts, brier = self._saved(router, decisions), held_out_brier(router, decisions)
        runs = [run for run, _ in decided]
        sampled, others = sampled_by_start(training, runs, self._agents) if self._agents else ([], "")
        if others:
            logger.warning("%s%s", others, "" if sampled else " So only the router is trained.")
        if sampled:
            of_run = {run.id: decision for run, decision in decided}
            mixed = shuffled(decisions, settings.seed, "recent")
            soft = replace(router, tau=settings.tau[1], epsilon=settings.epsilon[1])

            def make_step(batch: Batch[list[Run]]) -> Step:
                whole = [
                    (training.store.run(run.id), of_run[run.id]) for group in batch.items for run in group
                ]
                step = policy_step(settings, batch.learners, self._episodes(whole, soft, mixed, True))
                idle = "No agent had an advantage. To train the router alone, add --router-only."
                return replace(step, metrics={"brier": brier}, idle=idle)

            artifacts |= run_loop(training, settings, by_task(sampled), make_step, agents=self._agents)
        else:
            training.report(1, {"loss": brier, "brier": brier, "runs": len(runs)})
        training.use(runs)
        return artifacts

    def _decisions(self) -> list[Decision]:
        """The latest of this training. A resumed one reads them from the store."""
        if self._seen is None:
            runs = self._training.store.by_id(list(self._training.used)[-_WINDOW:]).values()
            self._seen = [decision for _, decision in decided_in(floored(list(runs)))]
        del self._seen[:-_WINDOW]
        return self._seen

    def _decide(self, batch: Batch[Task], progress: float) -> tuple[LearnedRouter, list[Run], Decided]:
        settings, team = self._settings, copy.copy(self._training.team)
        tau, epsilon = (first + progress * (last - first) for first, last in (settings.tau, settings.epsilon))
        router = team.learned = replace(self._start.fitted(self._decisions()), tau=tau, epsilon=epsilon)
        runs = batch.sample(team=team)
        decided = decided_in(runs)
        self._decisions().extend(decision for _, decision in decided)
        if settings.cost_weight:
            check_prices(self._decisions())
        return router, runs, decided

    def _episodes(
        self, decided: Decided, router: LearnedRouter, others: Sequence[Decision], unseen: bool
    ) -> list[Episode]:
        """The baseline reads the first rewards of `others`. With `unseen`, a task's own are passed over."""
        names, of_run = {agent.name for agent in self._agents}, {run.id: one for run, one in decided}
        episodes = []
        for runs in by_task(run for run, _ in decided if names):
            group = [of_run[run.id] for run in runs]
            if self._credit == "doubly-robust":
                recent = (one.reward for one in others if not (unseen and one.task.id == group[0].task.id))
                predicted = [router.values(one.task, one.options, unseen=unseen) for one in group]
                found = doubly_robust_advantages(group, predicted, list(islice(recent, RECENT)))
            elif self._credit == "marginal":
                found = [marginal_credit(one, router, unseen=unseen) for one in group]
            else:
                found = list(map(winner_take_all, group))
            credits = {
                run.id: {name: value for name, value in own.items() if name in names}
                for run, own in zip(runs, found, strict=True)
            }
            if self._credit == "marginal":
                episodes += centred(runs, credits)
            elif any(any(own.values()) for own in credits.values()):
                episodes += [Episode(run, credits[run.id]) for run in runs]
        return episodes

    def _measures(self, decided: Decided) -> dict[str, float]:
        settings, reward = self._settings, self._training.team.reward
        assert reward
        wanted = reward_source(reward) == "function" if settings.oracle is None else settings.oracle
        best = best_rewards(reward, decided) if wanted else None
        return routing_measures([decision for _, decision in decided], best, settings.category)

    def _saved(self, router: LearnedRouter, decisions: Sequence[Decision]) -> dict[str, Artifact]:
        if len({one.reward for one in decisions}) < 2:
            problem = f"All {len(decisions)} runs have the reward {decisions[0].reward:g}."
            if not (self._settings.cost_weight or self._agents):
                raise InputError(f"{problem} Use a reward that tells their answers apart.")
            logger.warning("%s", problem)
        folder = self._training.artifact_folder(ROUTER)
        with_handicaps(router, decisions, self._settings.cost_weight).save(folder)
        return {folder.name: Artifact(ROUTER, folder)}
