"""One agent in training: its weights, its frozen reference, and an optimizer of its own."""

import copy
from collections.abc import Callable, Sequence
from pathlib import Path

from torch import Tensor

from mapl_flow.core.errors import InputError
from mapl_flow.core.records import derive_seed
from mapl_flow.core.versions import Artifact
from mapl_flow.models.agent import Agent
from mapl_flow.models.engine import engine_for
from mapl_flow.models.engine.requests import Example
from mapl_flow.models.engine.weights.full_weights import FullWeights
from mapl_trainers.loop import processes
from mapl_trainers.loop.optimizer import Optimized


class Learner(Optimized):
    """The reference is the version that the agent starts from. An adapter that it has keeps its rank.

    With `full`, or if the agent already has weights of its own, every weight is trained.
    """

    def __init__(
        self,
        agent: Agent,
        *,
        rank: int,
        alpha: float,
        learning_rate: float,
        seed: int,
        micro_batch_tokens: int | None,
        full: bool = False,
    ) -> None:
        self.agent, self._budget = agent, micro_batch_tokens
        name, engine, start = agent.adapter or agent.name, engine_for(agent.model), agent.weights.adapter
        self._engine = engine
        first = self._reference = engine.adapter_at(start) if isinstance(start, Path) else start
        if isinstance(first, FullWeights):
            if not full:
                raise InputError(f'Agent "{agent.name}" has weights of its own, and no adapter. Add --full.')
        elif full:
            first = engine.call(lambda: engine.adapters.merged(self._reference))
        start_from = first or engine.call(
            lambda: engine.adapters.new_adapter(rank, alpha, derive_seed(seed, name))
        )
        self.adapter = engine.call(lambda: start_from.copy(trainable=True))
        super().__init__(name, engine, self.adapter.parameters(), learning_rate)

    def shared_with(self, agent: Agent) -> "Learner":
        """The same weights and optimizer, for another agent's calls."""
        if (agent.model, agent.weights.adapter) != (self.agent.model, self.agent.weights.adapter):
            raise InputError(
                f'Agents "{self.agent.name}" and "{agent.name}" share the adapter "{self.name}". They need '
                "the same model, and to start from base or a version in which they shared it."
            )
        other = copy.copy(self)
        other.agent = agent
        return other

    def logprobs(self, examples: Sequence[Example]) -> list[Tensor]:
        return processes.logprobs(self._engine, self.adapter, examples, self._budget)

    def reference_logprobs(self, examples: Sequence[Example]) -> list[Tensor]:
        return processes.logprobs(self._engine, self._reference, examples, self._budget)

    def backward(self, examples: Sequence[Example], loss: Callable[[int, Tensor], Tensor]) -> float:
        """Add the gradient of the sum of `loss(index, token log-probabilities)`, and return that sum."""
        return processes.backward(self._engine, self.adapter, examples, loss, self._budget)

    def save(self, parent: Path) -> Artifact:
        folder = parent / self.name
        self._engine.adapters.save(self.adapter, folder)
        if isinstance(self.adapter, FullWeights):
            self._engine.chat.save_tokenizer(folder)
            return Artifact("weights", folder)
        return Artifact("adapter", folder)
