"""One agent in training: its weights, its frozen reference, and an optimizer of its own."""

import copy
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from torch import Tensor

from mapl_flow.core.answers import answers_in
from mapl_flow.core.errors import InputError
from mapl_flow.core.records import Run, derive_seed
from mapl_flow.core.versions import Artifact
from mapl_flow.models.agent import Agent
from mapl_flow.models.engine import engine_for
from mapl_flow.models.engine.requests import Example
from mapl_flow.models.engine.weights.full_weights import FullWeights
from mapl_flow.models.engine.weights.lora import AgentWeights
from mapl_flow.teams.team import Team
from mapl_trainers.loop import processes
from mapl_trainers.loop.optimizer import OnEngine
from mapl_trainers.loop.settings import LoopSettings
from mapl_trainers.loop.tokens import adapter_name, by_adapter, to_example, trainable_agents


class Learner(OnEngine):
    """The reference is the version that the agent starts from. An adapter that it has keeps its rank.

    With the setting `full`, every weight is trained.
    """

    def __init__(self, agent: Agent, settings: LoopSettings) -> None:
        self.agent, self._budget = agent, settings.micro_batch_tokens
        name, engine, start = adapter_name(agent), engine_for(agent.model), agent.weights.adapter
        self._engine = engine
        first = self._reference = engine.adapter_at(start) if isinstance(start, Path) else start
        if isinstance(first, FullWeights):
            if not settings.full:
                raise InputError(f'Agent "{agent.name}" has weights of its own, and no adapter. Add --full.')
        elif settings.full:
            first = engine.call(lambda: engine.adapters.merged(self._reference))
        shape = (settings.lora_rank, settings.lora_alpha, derive_seed(settings.seed, name))
        start_from = first or engine.call(lambda: engine.adapters.new_adapter(*shape))
        self.adapter = engine.call(lambda: start_from.copy(trainable=True))
        super().__init__(name, engine, self.adapter.parameters(), settings.learning_rate)

    def shared_with(self, agent: Agent) -> "Learner":
        """The same weights and optimizer, for another agent's calls."""
        other = copy.copy(self)
        other.agent = agent
        return other

    def examples(self, run: Run, temperature: float | None = None) -> list[Example]:
        """The agent's answers in a run, as tokens to score at `temperature`.

        By default each has the temperature that it was sampled at, and those that were not sampled are
        left out.
        """
        return [
            to_example(call, self.agent, scored_at)
            for call in answers_in(run, self.agent.name)
            if (scored_at := temperature or call.settings.get("temperature"))
        ]

    def logprobs(self, examples: Sequence[Example]) -> list[Tensor]:
        """For each example, the log-probability of each token of its answer, with no gradient."""
        return processes.logprobs(self._engine, self.adapter, examples, self._budget)

    def reference_logprobs(self, examples: Sequence[Example]) -> list[Tensor]:
        """The same under the version that the training started from."""
        return processes.logprobs(self._engine, self._reference, examples, self._budget)

    def backward(self, examples: Sequence[Example], loss: Callable[[int, Tensor], Tensor]) -> float:
        """Add the gradient of the sum of `loss(index, token log-probabilities)`, and return that sum."""
        return processes.backward(self._engine, self.adapter, examples, loss, self._budget)

    def save(self, parent: Path) -> Artifact:
        processes.check()
        folder = parent / self.name
        self._engine.adapters.save(self.adapter, folder)
        if isinstance(self.adapter, FullWeights):
            self._engine.chat.save_tokenizer(folder)
            return Artifact("weights", folder)
        return Artifact("adapter", folder)


# By the agent's name.
Learners = Mapping[str, Learner]


def make_learners(team: Team, settings: LoopSettings, agents: Sequence[Agent] | None = None) -> Learners:
    agents = trainable_agents(team) if agents is None else agents
    learners: dict[str, Learner] = {}
    for sharers in by_adapter(agents):
        first = Learner(sharers[0], settings)
        learners |= {agent.name: first.shared_with(agent) for agent in sharers}
    return {agent.name: learners[agent.name] for agent in agents}


def adapters_of(learners: Learners) -> dict[str, AgentWeights]:
    return {name: learner.adapter for name, learner in learners.items()}
