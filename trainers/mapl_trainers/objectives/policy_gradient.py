"""The policy-gradient objective, for any rule that gives each agent an advantage."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from pydantic import Field
from torch import Tensor

from mapl_flow.core.answers import answers_in
from mapl_flow.core.errors import InputError, suggest
from mapl_flow.core.failures import fault_of
from mapl_flow.core.records import Run
from mapl_flow.data.feedback.groups import Group, group_runs
from mapl_flow.models.agent import Agent, is_plain_draw
from mapl_flow.models.api.draws import SERVED
from mapl_flow.training.trainer import Training
from mapl_trainers.loop.learner import Learner, Learners
from mapl_trainers.loop.served import check_served, with_sampler_logprobs
from mapl_trainers.loop.settings import LoopSettings
from mapl_trainers.loop.steps import Metrics, Step, nothing_to_learn
from mapl_trainers.loop.tokens import to_example, trainable_agents
from mapl_trainers.objectives.cut_offs import excess_cut_offs
from mapl_trainers.objectives.losses import (
    RATIO_CAP,
    capped_ratio,
    clipped_policy_loss,
    group_advantages,
    kl_penalty,
)

logger = logging.getLogger(__name__)


class PolicySettings(LoopSettings):
    """The settings of every trainer that takes a `policy_step`."""

    updates: int = Field(default=1, ge=1)
    """Optimizer steps on each batch."""
    clip: float = Field(default=0.2, gt=0)
    """In a batch's later updates, a token's probability over what it was at first is clipped at 1 +- this."""
    kl: float = Field(default=0.0, ge=0)
    """The weight of the KL penalty to the starting version."""
    cut_off_cost: float = Field(default=0.25, ge=0)
    """Taken off an agent's advantage if it reaches max_tokens. Give 0 if that is meant to end answers."""


@dataclass(frozen=True)
class Episode:
    """A run, and advantages by an agent's name or a call's id. A call that has none is not trained on."""

    run: Run
    advantages: Mapping[str, float]


def policy_step(
    settings: PolicySettings, learners: Learners, episodes: Sequence[Episode], sampled: Sequence[Run] = ()
) -> Step:
    """Each agent ascends `advantage * log-probability` of its own calls, as a mean over the episodes.

    `sampled` are the runs that the present weights have just made. Without, the episodes are logged ones.
    """
    if episodes and not sampled and not any(episode.run.calls for episode in episodes):
        raise InputError("The episodes' runs have no calls. Read each whole, with store.run(run.id).")
    for episode in episodes:
        _check_names(episode, learners)
    runs = [episode.run for episode in episodes]
    if not sampled:
        check_served(learners, runs, fresh=False)
    scored = with_sampler_logprobs(learners, runs, fresh=bool(sampled))
    episodes = [Episode(run, episode.advantages) for run, episode in zip(scored, episodes, strict=True)]
    episodes = charged(episodes, learners, settings.cut_off_cost)
    updates = [partial(_update, settings, learners, episodes, bool(sampled), {})] * settings.updates
    return Step(updates if episodes else [], runs, sampled)


def charged(episodes: Sequence[Episode], agents: Collection[str], cost: float) -> list[Episode]:
    """`A_i = A - cost * (cut_i - the mean of cut_i in the task's other runs)`."""
    excess, found = excess_cut_offs((episode.run for episode in episodes), agents), []
    for run, advantages in ((episode.run, episode.advantages) for episode in episodes):
        agent_of = {call.id: call.agent for call in run.calls}
        owed = {key: cost * excess.get((run.id, agent_of.get(key, key)), 0) for key in advantages}
        found.append(Episode(run, {key: own - owed[key] for key, own in advantages.items()}))
    return found


def _check_names(episode: Episode, learners: Learners) -> None:
    """A misspelt name would leave its agent untrained, with no sign of it."""
    calls, given = episode.run.calls, episode.advantages.keys()
    unknown = given - {*learners, *(key for call in calls for key in (call.id, call.agent))}
    if unknown and any(call.agent in learners and given.isdisjoint((call.id, call.agent)) for call in calls):
        key = str(min(unknown, key=str))
        raise InputError(
            f'An episode has an advantage for "{key}", which is no agent and no call of its run. '
            + suggest(key, learners)
        )


def _update(
    settings: PolicySettings,
    learners: Learners,
    episodes: Sequence[Episode],
    fresh: bool,
    at_first: dict[tuple[str, int], Tensor],
) -> Metrics:
    """`at_first` keeps each call's log-probabilities from the batch's first update, for its later ones."""
    # For each token, its probability now over the sampler's, and over that in the first update.
    ratios: dict[tuple[str, int], Tensor] = {}

    def backward(learner: Learner) -> float:
        agent = learner.agent
        calls = [
            (call, advantage)
            for episode in episodes
            for call in answers_in(episode.run, agent.name)
            if (advantage := episode.advantages.get(call.id, episode.advantages.get(agent.name))) is not None
            if call.settings["temperature"] and (advantage or settings.kl)
        ]
        examples = [to_example(call, agent, call.settings["temperature"]) for call, _ in calls]
        reference = learner.reference_logprobs(examples) if settings.kl else []

        def loss(i: int, logprobs: Tensor) -> Tensor:
            call, advantage = calls[i]
            recorded, now = logprobs.new_tensor(call.logprobs), logprobs.detach()
            first = at_first.setdefault((agent.name, i), now).to(now)
            ratios[agent.name, i] = (now - torch.stack([recorded, first])).exp().cpu()
            # The engine's rounding depends on what shared a batch, and must not reach the weights.
            weight = 1.0 if fresh and SERVED not in call.settings else capped_ratio(first, recorded)
            total = clipped_policy_loss(logprobs, first, weight * advantage, settings.clip)
            if settings.kl:
                total = total + settings.kl * kl_penalty(logprobs, reference[i])
            return total / len(episodes)

        return learner.backward(examples, loss)

    loss = sum(map(backward, learners.values()))
    to_sampler, to_first = torch.cat([torch.empty(2, 0), *(ratios[key] for key in sorted(ratios))], dim=1)
    each = {
        "ratio": to_sampler,
        "capped": to_sampler > RATIO_CAP,
        "clipped": (to_first - 1).abs() > settings.clip,
    }
    return {"loss": loss} | {name: own.sum().item() / max(len(own), 1) for name, own in each.items()}


def shared_episodes(groups: Sequence[Group], learners: Learners, *, normalize: bool) -> list[Episode]:
    """Every agent has the team's advantage over the other runs of its group."""
    episodes = []
    for group in groups:
        advantages = group_advantages(torch.tensor(group.rewards, dtype=torch.float64), normalize=normalize)
        for run, advantage in zip(group.runs, advantages.tolist(), strict=True):
            episodes.append(Episode(run, dict.fromkeys(learners, advantage)))
    return episodes


def logged_groups(training: Training, source: str | None = None) -> list[Group]:
    """The logged runs that a policy gradient can use, without their calls, by the rewards of `source`."""
    agents = trainable_agents(training.team)
    runs, others = sampled_by_start(training, training.logged_runs(), agents)
    groups, counts = group_runs(runs, source)
    if not groups:
        raise nothing_to_learn(training, "logged runs", f"{others} {counts.explain()}".strip())
    if others:
        logger.warning("%s", others)
    return groups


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
    if len(current) > len(fit) + silent and any(agent.served_by for agent in agents):
        others += " A served call counts only if the server gave its token ids and log-probabilities."
    unfit = {run.id for run in ended} - fit
    return [run for run in logged if run.id not in unfit], others if left_out else ""
