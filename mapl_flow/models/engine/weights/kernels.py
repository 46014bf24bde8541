"""Faster forms of a model's frozen layers, for the tuned path. They differ from its own only in rounding."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

from mapl_flow.models.engine.weights.layer_names import adapted_layers
from mapl_flow.models.engine.weights.memory import total_bytes
from mapl_flow.models.engine.weights.sizes import packed_bytes

Forward = Callable[[Tensor], Tensor]


class Kernels:
    def __init__(self) -> None:
        self._on = False

    def install(self, model: Any) -> None:
        """Before the adapters' hooks, which then add to what these give."""
        for module in model.get_decoder().modules():
            if type(module).__name__.endswith("RMSNorm") and hasattr(module, "weight"):
                self._replace(module, _fused_norm)
        size = packed_bytes(model.device.type, model.get_memory_footprint(), total_bytes(model.device))
        if size and _can_pack(model.dtype) and not getattr(model, "is_quantized", False):
            for layer in (*adapted_layers(model).values(), model.get_output_embeddings()):
                if type(layer) is nn.Linear:
                    self._replace(layer, _packed_linear)

    @contextmanager
    def on(self) -> Iterator[None]:
        before, self._on = self._on, True
        try:
            yield
        finally:
            self._on = before

    def _replace(self, module: Any, make: Callable[[Any, Forward], Forward]) -> None:
        own, weight = module.forward, module.weight
        faster = cache(lambda: make(module, own))
        # An agent with weights of its own has them put in the model's place.
        module.forward = lambda x: faster()(x) if self._on and module.weight is weight else own(x)


def _fused_norm(norm: Any, own: Forward) -> Forward:
    """One kernel in place of eight. Families scale by the weight or by 1 more, so the norm is asked."""
    gain = own(torch.full_like(norm.weight, 2.0**12))
    eps = norm.eps if hasattr(norm, "eps") else norm.variance_epsilon
    return lambda x: rms_norm(x, gain.shape, gain, eps)


def _can_pack(dtype: torch.dtype) -> bool:
    flags = torch.cpu.get_capabilities()
    return torch.backends.mkldnn.is_available() and bool(
        flags.get("avx512_bf16" if dtype == torch.bfloat16 else "avx2")
    )


def _packed_linear(layer: nn.Linear, _: Forward) -> Forward:
    """A product lays its weights out in blocks each time. For a few rows, that is much of its work."""
    packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight, 64)  # noqa: SLF001
    return lambda x: (
        _Linear.apply(x, packed, layer) if x.requires_grad else _product(x, packed, layer.bias)  # type: ignore[no-untyped-call]
    )


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")  # type: ignore[no-any-return]  # noqa: SLF001


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, packed: Tensor, layer: nn.Linear) -> Tensor:
        context.weight = layer.weight
        return _product(x, packed, layer.bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _product(gradient, context.weight.T), None, None
