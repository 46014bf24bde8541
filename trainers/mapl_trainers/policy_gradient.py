"""The clipped policy-gradient objective, for any rule that gives each agent an advantage."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from mapl_flow.records import Run
from mapl_trainers.examples import own_calls, to_example
from mapl_trainers.learner import Learner
from mapl_trainers.loop import Learners, Metrics
from mapl_trainers.losses import clipped_policy_loss, kl_penalty


@dataclass(frozen=True)
class Episode:
    run: Run
    advantages: Mapping[str, float]  # by agent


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
        calls = [(call, e.advantages[agent.name]) for e in self.episodes for call in own_calls(e.run, agent)]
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
