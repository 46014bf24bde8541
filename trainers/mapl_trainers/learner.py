"""One agent in training: its adapter, its frozen reference, and an optimizer of its own."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from mapl_flow.agent import Agent
from mapl_flow.engine import engine_for
from mapl_flow.engine.work import Example
from mapl_flow.errors import InputError
from mapl_flow.records import derive_seed


class Learner:
    """The reference is the version that the agent starts from. An adapter that it has keeps its rank."""

    def __init__(
        self,
        agent: Agent,
        *,
        rank: int,
        alpha: float,
        learning_rate: float,
        seed: int,
        micro_batch_tokens: int | None,
    ) -> None:
        self.agent = agent
        self._engine = engine = engine_for(agent.model)
        self._budget = micro_batch_tokens
        start = agent._weights.adapter
        self._reference = engine.adapter_at(start) if isinstance(start, Path) else start
        first = self._reference or engine.call(
            lambda: engine.adapters.new_adapter(rank, alpha, derive_seed(seed, agent.name))
        )
        self.adapter = engine.call(lambda: first.copy(trainable=True))
        self.optimizer = torch.optim.AdamW(self.adapter.parameters(), lr=learning_rate, weight_decay=0.0)

    def logprobs(self, examples: Sequence[Example]) -> list[Tensor]:
        return self._engine.logprobs(self.adapter, examples, self._budget)

    def reference_logprobs(self, examples: Sequence[Example]) -> list[Tensor]:
        return self._engine.logprobs(self._reference, examples, self._budget)

    def backward(self, examples: Sequence[Example], loss: Callable[[int, Tensor], Tensor]) -> float:
        """Add the gradient of the sum of `loss(index, token log-probabilities)`, and return that sum."""
        return self._engine.backward(self.adapter, examples, loss, self._budget)

    def clip_gradient(self, max_norm: float) -> float:
        """Returns the norm before clipping."""
        return self._engine.call(
            lambda: torch.nn.utils.clip_grad_norm_(self.adapter.parameters(), max_norm).item()
        )

    def step(self) -> None:
        """An agent that got no gradient keeps its weights and its optimizer's state."""
        self._engine.call(self.optimizer.step)
        self.optimizer.zero_grad()

    def save_adapter(self, folder: Path) -> None:
        self._engine.adapters.save(self.adapter, folder)

    def state(self) -> dict[str, Tensor]:
        tensors = {}
        for i, parameter in enumerate(self.adapter.parameters()):
            for key, value in {"weight": parameter, **self.optimizer.state.get(parameter, {})}.items():
                tensors[f"{self.agent.name}/{i}/{key}"] = value.detach().cpu()
        return tensors

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        self._engine.call(lambda: self._restore(tensors))

    @torch.no_grad()
    def _restore(self, tensors: Mapping[str, Tensor]) -> None:
        moments = {}
        for i, parameter in enumerate(self.adapter.parameters()):
            prefix = f"{self.agent.name}/{i}/"
            weight = tensors.get(f"{prefix}weight")
            if weight is None or weight.shape != parameter.shape:
                raise InputError(
                    f'The checkpoint does not fit agent "{self.agent.name}". '
                    "Resume with the same agents, models and rank, or leave out --resume."
                )
            parameter.copy_(weight)
            if f"{prefix}step" in tensors:
                moments[i] = {key: tensors[prefix + key] for key in ("step", "exp_avg", "exp_avg_sq")}
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": moments})
