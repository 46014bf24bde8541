"""The clipped policy-gradient objective, for any rule that gives each agent an advantage."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import torch
from pydantic import Field
from torch import Tensor

from mapl_flow.core.answers import answers_in
from mapl_flow.core.errors import InputError
from mapl_flow.core.failures import fault_of, floored
from mapl_flow.core.records import Run, Task, derive_seed
from mapl_flow.models.agent import Agent, is_plain_draw
from mapl_flow.models.engine.decoding.draws import NOT_FINITE
from mapl_flow.models.engine.weights.lora import AgentWeights
from mapl_flow.teams.team import Team
from mapl_flow.training.trainer import Training
from mapl_trainers.loop.learner import Learner
from mapl_trainers.loop.loop import Learners, LoopSettings, Metrics, NotFinite, Step
from mapl_trainers.loop.tokens import to_example, trainable_agents
from mapl_trainers.objectives.groups import Group, by_task, group_runs
from mapl_trainers.objectives.losses import clipped_policy_loss, group_advantages, kl_penalty

NO_CREDIT = (
    "The runs were rewarded, but no agent that can learn made a difference to that. "
    "See what each adds with: mapl-flow credit"
)


@dataclass(frozen=True)
class Episode:
    run: Run
    advantages: Mapping[str, float]  # by agent, or by a call's id. Calls that have none are not trained on.


@dataclass(frozen=True)
class PolicyGradient:
    """`fresh` says that the present weights sampled the episodes."""

    learners: Learners
    episodes: Sequence[Episode]
    clip: float
    kl: float
    fresh: bool

    def __call__(self) -> Metrics:
        ratios: list[Tensor] = []
        loss = sum(self._backward(learner, ratios) for learner in self.learners.values())
        tokens = max(sum(map(len, ratios)), 1)
        return {
            "loss": loss,
            "ratio": sum(ratio.sum().item() for ratio in ratios) / tokens,
            "clipped": sum(((ratio - 1).abs() > self.clip).sum().item() for ratio in ratios)
            * (not self.fresh)
            / tokens,
        }

    def _backward(self, learner: Learner, ratios: list[Tensor]) -> float:
        agent = learner.agent
        calls = [
            (call, e.advantages[call.id if call.id in e.advantages else agent.name])
            for e in self.episodes
            for call in answers_in(e.run, agent.name)
            if e.advantages.keys() & {call.id, agent.name}
        ]
        calls = [
            (call, advantage)
            for call, advantage in calls
            if call.settings["temperature"] and (advantage or self.kl)
        ]
        examples = [to_example(call, agent, call.settings["temperature"]) for call, _ in calls]
        reference = learner.reference_logprobs(examples) if self.kl else []

        def loss(i: int, logprobs: Tensor) -> Tensor:
            call, advantage = calls[i]
            recorded = logprobs.new_tensor(call.logprobs)
            ratios.append((logprobs.detach() - recorded).exp())
            # On fresh runs the ratio is 1, and what differs from that is rounding.
            total = clipped_policy_loss(
                logprobs, logprobs.detach() if self.fresh else recorded, advantage, self.clip
            )
            if self.kl:
                total = total + self.kl * kl_penalty(logprobs, reference[i])
            return total / len(self.episodes)

        return learner.backward(examples, loss)


class OnPolicy(LoopSettings):
    updates: int = Field(default=1, ge=1)
    """Optimizer steps on each batch."""
    clip: float = Field(default=0.2, gt=0)
    """A token's probability ratio is clipped at 1 +- this."""
    kl: float = Field(default=0.0, ge=0)
    """The weight of the KL penalty to the starting version."""

    @property
    def group_size(self) -> int:
        return self.samples

    def check_can_sample(self, training: Training, agents: Sequence[Agent] | None = None) -> None:
        for agent in trainable_agents(training.team) if agents is None else agents:
            if agent.temperature == 0:
                raise InputError(
                    f'Agent "{agent.name}" has temperature 0, so its samples cannot differ and it cannot be '
                    "trained on them. Raise its temperature, or give it frozen: true."
                )

    def sample(
        self,
        training: Training,
        learners: Learners,
        tasks: Sequence[Task],
        number: int,
        *,
        scored: bool = True,
        team: Team | None = None,
    ) -> list[Run]:
        seed, adapters = derive_seed(self.seed, number), adapters_of(learners)
        runs = training.sample(
            tasks, samples=self.group_size, seed=seed, adapters=adapters, scored=scored, team=team
        )
        if any(NOT_FINITE in (one.error or "") for run in runs for one in run.calls):
            raise NotFinite("A token's probability", number)
        return floored(runs)

    def step_on_episodes(self, learners: Learners, episodes: Sequence[Episode], *, fresh: bool) -> Step:
        updates = [
            PolicyGradient(learners, episodes, self.clip, self.kl, fresh and not i)
            for i in range(self.updates)
        ]
        return Step(updates if episodes else [], [episode.run for episode in episodes])


class GroupRelative(OnPolicy):
    """MAGRPO's step: every agent ascends the team's advantage over the other runs of its task."""

    normalize: bool = False
    """Divide advantages by the group's standard deviation."""

    def step_on_runs(self, learners: Learners, runs: Sequence[Run]) -> Step:
        """For runs that the present weights have just sampled."""
        return reported(self.step_on_groups(learners, group_runs(runs)[0], fresh=True), runs)

    def step_on_groups(self, learners: Learners, groups: Sequence[Group], *, fresh: bool) -> Step:
        episodes = []
        for group in groups:
            advantages = group_advantages(
                torch.tensor(group.rewards, dtype=torch.float64), normalize=self.normalize
            )
            for run, advantage in zip(group.runs, advantages.tolist(), strict=True):
                episodes.append(Episode(run, dict.fromkeys(learners, advantage)))
        return self.step_on_episodes(learners, episodes, fresh=fresh)


def reported(
    step: Step, runs: Sequence[Run], more: Metrics | None = None, *, by_credit: bool = False
) -> Step:
    """With the metrics of the fresh runs that it was made from, and why it may have nothing to learn."""
    counts = group_runs(runs)[1]
    lost = {"failed": counts.failed, "unrewarded": counts.unrewarded, "tied": counts.tied}
    metrics = {**mean_scores(runs), **lost, **(more or {})}
    idle = NO_CREDIT if by_credit and (counts.usable or counts.alone) else counts.explain()
    return replace(step, metrics=metrics, idle=idle, broken="reward" not in metrics)


def centred(runs: Sequence[Run], credits: Mapping[str, Mapping[str, float]]) -> list[Episode]:
    """Each agent's credit, by the run's id, less its mean in the task's other runs, if it has any.

    A task on which no agent is left with an advantage is skipped.
    """
    episodes = []
    for group in by_task(run for run in runs if run.id in credits):
        advantages: dict[str, dict[str, float]] = {run.id: {} for run in group}
        for agent in dict.fromkeys(agent for run in group for agent in credits[run.id]):
            own = [run.id for run in group if agent in credits[run.id]]
            values = torch.tensor([credits[run][agent] for run in own], dtype=torch.float64)
            for run, value in zip(own, group_advantages(values) if len(own) > 1 else values, strict=True):
                advantages[run][agent] = float(value)
        if any(any(own.values()) for own in advantages.values()):
            episodes += [Episode(run, advantages[run.id]) for run in group]
    return episodes


def sampled_by_start(
    training: Training, logged: Sequence[Run], agents: Sequence[Agent]
) -> tuple[list[Run], str]:
    """The logged runs, less those that a policy gradient cannot use, and what is wrong with these."""
    start = training.team.version_name
    ended = [run for run in logged if fault_of(run) in (None, "team")]
    current = [run for run in ended if run.version == start]
    fit, silent = set(), 0
    for run in training.with_calls(current):
        calls = [(call, agent) for agent in agents for call in answers_in(run, agent.name)]
        silent += not calls
        if calls and all(is_plain_draw(call, agent) for call, agent in calls):
            fit.add(run.id)
    left_out = len(ended) - len(fit) - silent
    others = (
        f"A policy gradient cannot use {left_out} of {len(logged)} runs: "
        f"{len(ended) - len(current)} are not of the version {start}, and {len(current) - len(fit) - silent} "
        "were sampled by another model, at temperature 0, or with top-p or top-k. madpo can."
    )
    unfit = {run.id for run in ended} - fit
    return [run for run in logged if run.id not in unfit], others if left_out else ""


def adapters_of(learners: Learners) -> dict[str, AgentWeights]:
    return {name: learner.adapter for name, learner in learners.items()}


def mean_scores(runs: Sequence[Run]) -> dict[str, float]:
    scores = [
        {"reward": run.reward, **{f"reward/{k}": v for k, v in run.metrics.items()}}
        for run in runs
        if run.reward is not None
    ]
    names = dict.fromkeys(name for score in scores for name in score)
    return {name: fmean(score[name] for score in scores if name in score) for name in names}
