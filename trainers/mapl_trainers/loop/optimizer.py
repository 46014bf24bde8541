"""Some parameters with an optimizer of their own: an agent's, a critic's, a reward model's or a gate's."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from mapl_flow.core.errors import InputError
from mapl_flow.models.engine.worker import Engine


class Optimized:
    """Tensors that the loop clips, steps with AdamW and keeps in its checkpoints, under `name`."""

    def __init__(self, name: str, parameters: Iterable[Tensor], learning_rate: float) -> None:
        self.name, self._parameters = name, list(parameters)
        self._call: Callable[[Callable[[], Any]], Any] = lambda work: work()
        self.optimizer = torch.optim.AdamW(self._parameters, lr=learning_rate, weight_decay=0.0)

    def clip_gradient(self, max_norm: float) -> float:
        """Returns the norm before clipping."""
        return float(self._call(lambda: torch.nn.utils.clip_grad_norm_(self._parameters, max_norm)))

    def step(self) -> None:
        """What got no gradient keeps its weights and its optimizer's state."""
        self._call(self.optimizer.step)
        self.optimizer.zero_grad()

    def state(self) -> dict[str, Tensor]:
        tensors = {}
        for i, parameter in enumerate(self._parameters):
            for key, value in {"weight": parameter, **self.optimizer.state.get(parameter, {})}.items():
                tensors[f"{self.name}/{i}/{key}"] = value.detach().cpu()
        return tensors

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        self._call(lambda: self._restore(tensors))

    @torch.no_grad()
    def _restore(self, tensors: Mapping[str, Tensor]) -> None:
        moments = {}
        for i, parameter in enumerate(self._parameters):
            prefix = f"{self.name}/{i}/"
            weight = tensors.get(f"{prefix}weight")
            if weight is None or weight.shape != parameter.shape:
                raise InputError(
                    f'The checkpoint does not fit "{self.name}". '
                    "Resume with the same agents, models and rank, or leave out --resume."
                )
            parameter.copy_(weight)
            if f"{prefix}step" in tensors:
                moments[i] = {key: tensors[prefix + key] for key in ("step", "exp_avg", "exp_avg_sq")}
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": moments})


class OnEngine(Optimized):
    """Parameters that an engine computes with, so that all work on them is done on its thread."""

    def __init__(self, name: str, engine: Engine, parameters: Iterable[Tensor], learning_rate: float) -> None:
        super().__init__(name, parameters, learning_rate)
        self._call = engine.call
