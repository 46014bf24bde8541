"""An agent's weights on another device, as for sending them to another process."""

from dataclasses import replace

import torch
from torch import Tensor

from mapl_flow.models.engine.weights.full_weights import FullWeights
from mapl_flow.models.engine.weights.lora import AgentWeights


def moved(
    weights: AgentWeights | None, device: torch.device | str, *, trainable: bool = False
) -> AgentWeights | None:
    """With no gradients. What is on that device already is shared, and not copied."""

    def there(tensor: Tensor) -> Tensor:
        return tensor.detach().to(device).requires_grad_(trainable)

    if isinstance(weights, FullWeights):
        return FullWeights({name: there(tensor) for name, tensor in weights.tensors.items()})
    return weights and replace(
        weights, weights={n: (there(a), there(b)) for n, (a, b) in weights.weights.items()}
    )
