"""CoLLM (arXiv 2601.21972): actor-critic for a team, with one central critic or one for each agent."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from statistics import fmean, pstdev
from typing import ClassVar

from pydantic import Field

from mapl_flow.core.answers import answers_in
from mapl_flow.core.errors import CallError, InputError
from mapl_flow.core.lineage import descendants, in_causal_order, text_of
from mapl_flow.core.records import Call, Run, Task, derive_seed
from mapl_flow.core.versions import Artifact
from mapl_flow.models.agent import Agent
from mapl_flow.models.engine import chat_format, engine_for
from mapl_flow.models.engine.heads import Scorer
from mapl_flow.models.engine.requests import Example
from mapl_flow.training.trainer import Training
from mapl_trainers.loop.loop import STEPS, Learners, Metrics, Step, run_loop
from mapl_trainers.loop.optimizer import Optimized
from mapl_trainers.loop.tokens import trainable_agents
from mapl_trainers.objectives.groups import group_runs
from mapl_trainers.objectives.losses import critic_loss
from mapl_trainers.objectives.policy_gradient import Episode, OnPolicy, PolicyGradient, mean_scores

logger = logging.getLogger(__name__)

# What a critic reads for one call, and the reward that followed.
_Judged = tuple[Call, Example, float]


def observation(run: Run, call: Call, *, central: bool) -> str:
    """A prompt that descends from the call would show the critic the answer that it is to judge."""
    later = descendants(run.calls, {call.id})
    others = [c for c in in_causal_order(run.calls) if c.kind == "model" and c.id not in later]
    return "\n\n".join(f"{one.agent}: {text_of(one.messages)}" for one in (others if central else [call]))


class _CoLLM(OnPolicy):
    learns_from: ClassVar = "tasks"

    central: ClassVar[bool]

    samples: int = Field(default=6, ge=1)
    """Runs of each task. The critic is the baseline, so one will do."""
    critic_learning_rate: float = Field(default=5e-4, gt=0)
    """The critics' learning rate."""

    def fit(self, training: Training) -> Mapping[str, Artifact]:
        if training.tasks is None:
            raise InputError("A critic learns from fresh runs. Give --tasks, or use madpo for logged runs.")
        training.require_reward()
        self.check_can_sample(training)
        agents = trainable_agents(training.team)
        owners = {agent.name: agents[0] if self.central else agent for agent in agents}
        critics = {owner.name: self._critic(owner) for owner in {o.name: o for o in owners.values()}.values()}

        first_rewards: dict[str, list[float]] = defaultdict(list)

        def make_step(learners: Learners, tasks: Sequence[Task], number: int) -> Step:
            runs = self.sample(training, learners, tasks, number)
            judged: dict[str, list[_Judged]] = defaultdict(list)
            unread: list[str] = []
            fix = " collm-dc reads one prompt." * self.central
            for run in runs:
                try:
                    for owner, one in self._observations(run, agents, owners):
                        judged[owner].append(one)
                except CallError as error:
                    unread.append(f"The critic cannot read a run: {error}.{fix}")
            if unread:
                logger.warning("%d of %d runs are left out. %s", len(unread), len(runs), unread[0])
            advantages: dict[str, float] = {}
            for owner, own in judged.items():
                advantages |= self._advantages(critics[owner], own, first_rewards[owner])
            usable = [run for run in runs if any(call.id in advantages for call in run.calls)]
            episodes = [Episode(run, advantages) for run in usable]
            actors = [
                PolicyGradient(learners, episodes, self.clip, self.kl, not i) for i in range(self.updates)
            ]
            updates = [
                partial(self._update, actor, critics, judged) for actor in actors if any(advantages.values())
            ]
            counts = group_runs(runs)[1]
            metrics = {**mean_scores(runs), "failed": counts.failed, "unrewarded": counts.unrewarded}
            return Step(updates, usable, metrics, unread[0] if unread else counts.explain(), not usable)

        optimized = [
            Optimized(f"(critic of {name})", critic.engine, critic.parameters(), self.critic_learning_rate)
            for name, critic in critics.items()
        ]
        return run_loop(training, self, training.tasks, self.steps or STEPS, make_step, others=optimized)

    def _critic(self, agent: Agent) -> Scorer:
        seed = derive_seed(self.seed, "critic", agent.name)
        return Scorer.new(engine_for(agent.model), self.lora_rank, self.lora_alpha, seed).trainable()

    def _observations(
        self, run: Run, agents: Sequence[Agent], owners: Mapping[str, Agent]
    ) -> list[tuple[str, _Judged]]:
        found = []
        for agent in agents if run.reward is not None else ():
            owner = owners[agent.name]
            for call in answers_in(run, agent.name):
                example = chat_format(owner.model).encode_text(
                    "", observation(run, call, central=self.central)
                )
                found.append((owner.name, (call, example, run.reward or 0.0)))
        return found

    def _advantages(self, critic: Scorer, judged: Sequence[_Judged], first: list[float]) -> dict[str, float]:
        """`R - V_old`, by call. A new critic starts at the mean of its `first` rewards, once they differ."""
        if not critic.head.any():
            first += [reward for _, _, reward in judged]
            critic.units.copy_(critic.units.new_tensor([fmean(first), pstdev(first) or 1.0]))
            if len(set(first)) == 1:
                return {call.id: 0.0 for call, _, _ in judged}
        values = critic.values([example for _, example, _ in judged], self.micro_batch_tokens)
        return {call.id: reward - value for (call, _, reward), value in zip(judged, values, strict=True)}

    def _update(
        self, actor: PolicyGradient, critics: Mapping[str, Scorer], judged: Mapping[str, Sequence[_Judged]]
    ) -> Metrics:
        losses = [
            critics[owner].backward(
                [example for _, example, _ in own],
                lambda i, value, own=own: critic_loss(value, own[i][2]) / len(own),  # type: ignore[misc]
                self.micro_batch_tokens,
            )
            for owner, own in judged.items()
        ]
        return {**actor(), "critic_loss": fmean(losses)}


class CoLLMCC(_CoLLM):
    """Actor-critic from --tasks, with one critic that reads all agents' prompts."""

    central = True


class CoLLMDC(_CoLLM):
    """Actor-critic from --tasks, with a critic for each agent that reads that agent's prompt."""

    central = False
