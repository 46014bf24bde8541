"""LoRA adapters: many on one base model, each stored as a standard PEFT folder.

PEFT's own layers hold one active adapter for the whole model. These take the adapter per call,
or per row of a batch, and keep each adapter's tensors apart for an optimizer of its own.
"""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.functional import linear

from mapl_flow.core.errors import InputError
from mapl_flow.models.engine.weights.full_weights import WEIGHTS_FILE, FullWeights, SwappedModel
from mapl_flow.models.engine.weights.layer_names import (
    CONFIG,
    PREFIX,
    WEIGHTS,
    adapted_layers,
    rename_saved,
    saved_names,
    target_modules,
)


@dataclass(frozen=True, eq=False)
class Adapter:
    """For each linear layer, by name, `A` (rank, in) and `B` (out, rank), in float32."""

    weights: Mapping[str, tuple[Tensor, Tensor]]
    rank: int
    alpha: float

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def parameters(self) -> list[Tensor]:
        return [matrix for pair in self.weights.values() for matrix in pair]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Adapter":
        return replace(self, weights={name: (change(a), change(b)) for name, (a, b) in self.weights.items()})

    def copy(self, *, trainable: bool) -> "Adapter":
        return self.map(lambda matrix: matrix.detach().clone().requires_grad_(trainable))


AgentWeights = Adapter | FullWeights


def moved(
    weights: AgentWeights | None, device: torch.device | str, *, trainable: bool = False
) -> AgentWeights | None:
    """On another device, with no gradients. What is on that device already is shared, and not copied."""
    return weights and weights.map(lambda tensor: tensor.detach().to(device).requires_grad_(trainable))


@dataclass(frozen=True, eq=False)
class Mix:
    """Adapters joined along the rank, so that any number take two products.

    A row's scale is 0 outside its own adapter's part.
    """

    adapters: Sequence[Adapter]
    weights: Mapping[str, tuple[Tensor, Tensor]]
    scales: Tensor  # (1 + adapters, 1, summed rank)

    def has(self, adapters: Sequence[AgentWeights | None]) -> bool:
        return all(adapter in self.adapters for adapter in adapters if isinstance(adapter, Adapter))

    def index(self, adapter: AgentWeights | None) -> int:
        return 1 + self.adapters.index(adapter) if isinstance(adapter, Adapter) else 0

    def tensors(self) -> list[Tensor]:
        return [self.scales, *(matrix for pair in self.weights.values() for matrix in pair)]

    def copy(self) -> "Mix":
        """Of its tensors alone."""
        return Mix((), {n: (a.clone(), b.clone()) for n, (a, b) in self.weights.items()}, self.scales.clone())


class AdaptedModel:
    """Puts a LoRA hook on every linear layer of a model's decoder, and says what the hooks apply."""

    def __init__(self, model: Any, name: str, config: Any) -> None:
        self._name = name
        self._device = model.device
        self._dtype = model.dtype
        self._weights: Mapping[str, tuple[Tensor, Tensor]] = {}
        self._scale: Tensor | float = 1.0
        self._in_float32 = False
        self._swapped = SwappedModel(model, name)

        self._layers, self._targets = adapted_layers(model), target_modules(model)
        self._saved_names = saved_names(model, config)
        # A layer that is one expert sees only some tokens, and cannot tell whose they are.
        self.can_mix = not any(re.search(r"experts\.(expert_)?\d", layer) for layer in self._layers)
        for layer_name, layer in self._layers.items():
            self._hook(layer_name, layer)

    def _hook(self, name: str, layer: nn.Linear) -> None:
        base = layer.forward

        def forward(x: Tensor) -> Tensor:
            if name not in self._weights:
                return base(x)
            (a, b), scale = self._weights[name], self._scale
            if self._in_float32:
                y = base(x)
                return (y + linear(linear(x.float(), a), b) * scale).to(y.dtype)
            # The sum is made in place. On a view, that would slow the backward pass, so the input is flat.
            flat = x.flatten(0, -2)
            low = linear(flat, a.to(x.dtype))
            low = (low.view(len(scale), -1, len(a)) if isinstance(scale, Tensor) else low) * scale
            return base(flat).addmm_(low.flatten(0, -2), b.to(x.dtype).T).view(*x.shape[:-1], -1)

        layer.forward = forward  # type: ignore[method-assign, assignment]

    @contextmanager
    def using(self, adapter: AgentWeights | None, *, as_peft: bool = False) -> Iterator[None]:
        """Apply one adapter to every row. `as_peft` repeats PEFT's arithmetic, bit for bit."""
        if isinstance(adapter, Adapter):
            self._weights, self._scale, self._in_float32 = adapter.weights, adapter.scale, as_peft
        try:
            with self._swapped.using(adapter if isinstance(adapter, FullWeights) else None):
                yield
        finally:
            self._weights, self._in_float32 = {}, False

    def mix(self, adapters: Sequence[AgentWeights | None]) -> Mix:
        distinct = [adapter for adapter in dict.fromkeys(adapters) if isinstance(adapter, Adapter)]
        joined = {}
        for name in dict.fromkeys(name for adapter in distinct for name in adapter.weights):
            pairs = [adapter.weights.get(name) or self._zeros(name, adapter.rank) for adapter in distinct]
            a, b = zip(*pairs, strict=True)
            joined[name] = (torch.cat(a).to(self._dtype), torch.cat(b, dim=1).to(self._dtype))
        scales = [
            [d.scale * (d is own) for d in distinct for _ in range(d.rank)] for own in (None, *distinct)
        ]
        return Mix(distinct, joined, torch.tensor(scales, dtype=self._dtype, device=self._device)[:, None])

    @contextmanager
    def using_mix(self, mix: Mix, rows: Tensor) -> Iterator[None]:
        """Apply each row's own adapter. `rows` has its `index` in the mix."""
        self._weights, self._scale = mix.weights, mix.scales.index_select(0, rows)
        try:
            yield
        finally:
            self._weights = {}

    def _zeros(self, name: str, rank: int) -> tuple[Tensor, Tensor]:
        layer = self._layers[name]
        return (
            torch.zeros(rank, layer.in_features, device=self._device),
            torch.zeros(layer.out_features, rank, device=self._device),
        )

    def new_adapter(self, rank: int, alpha: float, seed: int) -> Adapter:
        """An adapter that changes nothing yet, initialised as PEFT does."""
        if not self._layers:
            raise InputError(f'"local/{self._name}" has no linear layers to adapt. Choose another model.')
        generator = torch.Generator().manual_seed(seed)
        weights = {name: self._zeros(name, rank) for name in self._layers}
        for a, _ in weights.values():
            bound = 1 / math.sqrt(a.shape[1])
            a.copy_(torch.empty(a.shape).uniform_(-bound, bound, generator=generator))
        return Adapter(weights, rank, alpha)

    def merged(self, adapter: AgentWeights | None) -> FullWeights:
        """A copy of the model's weights, with an adapter's change added."""
        if isinstance(adapter, FullWeights):
            return adapter
        pairs, scale = (adapter.weights, adapter.scale) if adapter else ({}, 0.0)
        return self._swapped.new({f"{name}.weight": scale * b @ a for name, (a, b) in pairs.items()})

    def save(self, adapter: AgentWeights, folder: Path) -> None:
        if isinstance(adapter, FullWeights):
            self._swapped.save(adapter, folder)
            return
        from peft import LoraConfig

        whole = adapter.weights.keys() == self._layers.keys()
        LoraConfig(
            r=adapter.rank,
            lora_alpha=int(adapter.alpha) if adapter.alpha == int(adapter.alpha) else adapter.alpha,
            target_modules=self._targets if whole else sorted(adapter.weights),
            task_type="CAUSAL_LM",
            base_model_name_or_path=self._name,
            inference_mode=True,
        ).save_pretrained(str(folder))
        tensors = {
            _key(name, side): matrix.detach().cpu()
            for name, pair in adapter.weights.items()
            for side, matrix in zip("AB", pair, strict=True)
        }
        save_file(tensors, folder / WEIGHTS, metadata={"format": "pt"})
        rename_saved(folder, self._saved_names)

    def load(self, folder: Path) -> AgentWeights:
        return self._swapped.load(folder) if (folder / WEIGHTS_FILE).exists() else self.load_lora(folder)

    def load_lora(self, folder: Path) -> Adapter:
        try:
            config = json.loads((folder / CONFIG).read_text(encoding="utf-8"))
            tensors = load_file(folder / WEIGHTS)
            rank, alpha = config["r"], config["lora_alpha"]
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            raise InputError(
                f"Cannot read the adapter in {folder}: {error}. It needs {CONFIG} and {WEIGHTS}."
            ) from error
        weights = {}
        for name, layer in self._layers.items():
            saved = name if _key(name, "A") in tensors else self._saved_names.get(name, name)
            a, b = (tensors.get(_key(saved, side)) for side in "AB")
            fits = ((rank, layer.in_features), (layer.out_features, rank))
            if a is not None and b is not None and (a.shape, b.shape) == fits:
                weights[name] = (a.to(self._device, torch.float32), b.to(self._device, torch.float32))
        if 2 * len(weights) != len(tensors) or config.get("alpha_pattern"):
            raise InputError(
                f'The adapter in {folder} is not a plain LoRA adapter of "local/{self._name}". '
                f'It was made for "{config.get("base_model_name_or_path")}".'
            )
        # In a batch of several agents, it would spoil the others' answers too.
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise InputError(f"The adapter in {folder} has weights that are not finite. Use another version.")
        return Adapter(weights, rank, alpha * math.sqrt(rank) if config.get("use_rslora") else alpha)


def _key(layer: str, side: str) -> str:
    return f"{PREFIX}{layer}.lora_{side}.weight"
