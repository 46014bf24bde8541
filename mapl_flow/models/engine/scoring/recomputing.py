"""Gradient checkpointing, for those micro-batches alone whose activations would not fit."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from mapl_flow.models.engine.weights.memory import free_bytes
from mapl_flow.models.engine.weights.sizes import Shape

# The share of the free memory that activations may take. The rest is for logits, gradients and slack.
_SHARE = 0.6


class Recomputing:
    """It changes no gradient. transformers' own switch needs training mode, which turns dropout on."""

    def __init__(self, model: Any) -> None:
        from transformers.modeling_layers import GradientCheckpointingLayer

        self._device, self._on = model.device, False
        self._bytes_per_token = Shape.of(model.config).activation_bytes(model.dtype.itemsize)
        # Set once memory has run out, as the estimate was then too low.
        self.always = False
        for layer in model.get_decoder().modules():
            if isinstance(layer, GradientCheckpointingLayer):
                layer.forward = partial(self._forward, layer.forward)

    @contextmanager
    def if_needed(self, tokens: int) -> Iterator[None]:
        """The backward pass runs the layers again, so it needs the adapter and attention of the forward."""
        self._on = torch.is_grad_enabled() and (
            self.always or tokens * self._bytes_per_token > _SHARE * free_bytes(self._device)
        )
        try:
            yield
        finally:
            self._on = False

    def _forward(self, own: Callable[..., Any], *given: Any, **named: Any) -> Any:
        if self._on:
            return checkpoint(partial(own, **named), *given, use_reentrant=False, preserve_rng_state=False)
        return own(*given, **named)
