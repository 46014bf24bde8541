"""CoLLM (arXiv 2601.21972): actor-critic for a team, with one central critic or one for each agent."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from statistics import fmean, pstdev
from typing import ClassVar

from pydantic import Field
from torch import Tensor

from mapl_flow import Agent, Artifact, Call, Run, Task, Training, group_runs
from mapl_flow.core.answers import answers_in
from mapl_flow.core.errors import CallError
from mapl_flow.core.lineage import descendants, in_causal_order, text_of
from mapl_flow.core.records import derive_seed
from mapl_flow.models.engine import chat_format, engine_for
from mapl_flow.models.engine.heads import Scorer
from mapl_flow.models.engine.requests import Example
from mapl_trainers import Batch, Episode, PolicySettings, Step, policy_step, run_loop, tasks_to_run
from mapl_trainers.loop.lengths import lengths
from mapl_trainers.loop.optimizer import OnEngine
from mapl_trainers.loop.steps import Metrics, mean_scores
from mapl_trainers.loop.tokens import trainable_agents

logger = logging.getLogger(__name__)

# What a critic reads for one call, and the reward that followed.
_Judged = tuple[Call, Example, float]


def critic_loss(value: Tensor, reward: float) -> Tensor:
    """CoLLM's weight of 0.6 on the squared error."""
    return 0.6 * (value - reward) ** 2


def observation(run: Run, call: Call, *, central: bool) -> str:
    """A prompt that descends from the call would show the critic the answer that it is to judge."""
    later = descendants(run.calls, {call.id})
    others = [c for c in in_causal_order(run.calls) if c.kind == "model" and c.id not in later]
    return "\n\n".join(f"{one.agent}: {text_of(one.messages)}" for one in (others if central else [call]))


class _Critic(OnEngine):
    """An agent's model with a scalar head, which estimates the reward that will follow a call."""

    def __init__(self, agent: Agent, settings: PolicySettings, learning_rate: float) -> None:
        self.encode = partial(chat_format(agent.model).encode_text, "")
        self._budget = settings.micro_batch_tokens
        engine, seed = engine_for(agent.model), derive_seed(settings.seed, "critic", agent.name)
        self._scorer = Scorer.new(engine, settings.lora_rank, settings.lora_alpha, seed).trainable()
        self._first: list[float] = []
        super().__init__(f"(critic of {agent.name})", engine, self._scorer.parameters(), learning_rate)

    def advantages(self, judged: Sequence[_Judged]) -> dict[str, float]:
        """`R - V_old`, by call. A new critic starts at the mean of its first rewards, once they differ."""
        scorer, first = self._scorer, self._first
        if not scorer.head.any():
            first += [reward for _, _, reward in judged]
            scorer.units.copy_(scorer.units.new_tensor([fmean(first), pstdev(first) or 1.0]))
            if len(set(first)) == 1:
                return {call.id: 0.0 for call, _, _ in judged}
        values = scorer.values([example for _, example, _ in judged], self._budget)
        return {call.id: reward - value for (call, _, reward), value in zip(judged, values, strict=True)}

    def backward(self, judged: Sequence[_Judged]) -> float:
        _, examples, rewards = zip(*judged, strict=True)
        return self._scorer.backward(
            examples, lambda i, value: critic_loss(value, rewards[i]) / len(judged), self._budget
        )


class _CoLLM(PolicySettings):
    learns_from: ClassVar = "tasks"

    central: ClassVar[bool]

    samples: int = Field(default=6, ge=1)
    """Runs of each task. The critic is the baseline, so one will do."""
    critic_learning_rate: float = Field(default=5e-4, gt=0)
    """The critics' learning rate."""

    def fit(self, training: Training) -> Mapping[str, Artifact]:
        tasks, agents = tasks_to_run(training), trainable_agents(training.team)
        critics = [
            _Critic(one, self, self.critic_learning_rate) for one in (agents[:1] if self.central else agents)
        ]
        critic_of = {agent.name: critics[0 if self.central else i] for i, agent in enumerate(agents)}
        return run_loop(training, self, tasks, partial(self._step, critic_of), others=critics)

    def _step(self, critic_of: Mapping[str, _Critic], batch: Batch[Task]) -> Step:
        runs = batch.sample()
        judged, unread = self._read(runs, critic_of)
        advantages = {
            call: value for critic, own in judged.items() for call, value in critic.advantages(own).items()
        }
        usable = [run for run in runs if any(call.id in advantages for call in run.calls)]
        actors = policy_step(self, batch.learners, [Episode(run, advantages) for run in usable], runs)

        def update(actor: Callable[[], Metrics]) -> Metrics:
            losses = [critic.backward(own) for critic, own in judged.items()]
            return {**actor(), "critic_loss": fmean(losses)}

        updates = [partial(update, actor) for actor in actors.updates if any(advantages.values())]
        # A tie is no loss here, as the critic is the baseline.
        counts = group_runs(runs)[1]
        metrics = (
            mean_scores(runs) | lengths(runs) | {"failed": counts.failed, "unrewarded": counts.unrewarded}
        )
        return Step(updates, usable, metrics=metrics, idle=unread or counts.explain(), broken=not usable)

    def _read(
        self, runs: Sequence[Run], critic_of: Mapping[str, _Critic]
    ) -> tuple[dict[_Critic, list[_Judged]], str]:
        """What each critic is to judge, and why a run could not be read, if one could not."""
        judged: dict[_Critic, list[_Judged]] = defaultdict(list)
        unread: list[str] = []
        for run, reward in ((run, run.reward) for run in runs if run.reward is not None):
            try:
                read = [
                    (critic, call, critic.encode(observation(run, call, central=self.central)))
                    for agent, critic in critic_of.items()
                    for call in answers_in(run, agent)
                ]
            except CallError as error:
                fix = " collm-dc reads one prompt." * self.central
                unread.append(f"The critic cannot read a run: {error}.{fix}")
                continue
            for critic, call, example in read:
                judged[critic].append((call, example, reward))
        if unread:
            logger.warning("%d of %d runs are left out. %s", len(unread), len(runs), unread[0])
        return judged, unread[0] if unread else ""


class CoLLMCC(_CoLLM):
    """Actor-critic from --tasks, with one critic that reads all agents' prompts."""

    central = True


class CoLLMDC(_CoLLM):
    """Actor-critic from --tasks, with a critic for each agent that reads that agent's prompt."""

    central = False
