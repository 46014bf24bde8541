"""A language model with a scalar head: a reward model, or a critic."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.functional import layer_norm

from mapl_flow.core.errors import InputError
from mapl_flow.models.engine.requests import Example
from mapl_flow.models.engine.weights.lora import Adapter
from mapl_flow.models.engine.worker import Engine

_HEAD_FILE = "head.safetensors"
# Makes a step of Adam move the value by the same amount in a model of any width.
_WIDTH = 512


@dataclass(frozen=True, eq=False)
class Scorer:
    """Its head reads the mean of the last layer over an example's completion."""

    engine: Engine
    adapter: Adapter
    head: Tensor  # (width,)
    # The offset and the scale of its values. They are set, and not learned.
    units: Tensor

    @classmethod
    def new(cls, engine: Engine, rank: int, alpha: float, seed: int) -> "Scorer":
        """It gives every text 0."""
        adapter = engine.call(lambda: engine.adapters.new_adapter(rank, alpha, seed))
        head = torch.zeros(engine.chat.config.get_text_config().hidden_size, device=engine.device)
        return cls(engine, adapter, head, head.new_tensor([0.0, 1.0]))

    @classmethod
    def load(cls, engine: Engine, folder: Path) -> "Scorer":
        try:
            tensors = load_file(folder / _HEAD_FILE)
            head, units = (tensors[name].to(engine.device) for name in ("head", "units"))
        except (OSError, KeyError, SafetensorError) as error:
            raise InputError(f"Cannot read {folder / _HEAD_FILE}: {error}.") from error
        return cls(engine, engine.adapters.load_lora(folder), head, units)

    def save(self, folder: Path) -> None:
        self.engine.adapters.save(self.adapter, folder)
        save_file({"head": self.head.detach().cpu(), "units": self.units.cpu()}, folder / _HEAD_FILE)

    def trainable(self) -> "Scorer":
        adapter = self.engine.call(lambda: self.adapter.copy(trainable=True))
        return Scorer(self.engine, adapter, self.head.detach().clone().requires_grad_(), self.units.clone())

    def parameters(self) -> list[Tensor]:
        return [*self.adapter.parameters(), self.head, self.units]

    def values(self, examples: Sequence[Example], budget: int | None = None) -> list[float]:
        states = self.engine.logprobs(self.adapter, examples, budget, states=True)
        return self.engine.call(lambda: [self._value(state).item() for state in states])

    def backward(
        self, examples: Sequence[Example], loss: Callable[[int, Tensor], Tensor], budget: int | None = None
    ) -> float:
        """Add the gradient of the sum of `loss(index, value)`, and return that sum."""
        return self.engine.backward(
            self.adapter,
            examples,
            lambda i, state: loss(i, self._value(state)),
            budget,
            states=True,
            others=[self.head],
        )

    def _value(self, state: Tensor) -> Tensor:
        return self.units[0] + self.units[1] * (layer_norm(state, state.shape) @ self.head) * _WIDTH / len(
            state
        )
