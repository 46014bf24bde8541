"""Full fine-tuning: an agent's own copy of every weight, which takes the model's place while it is used."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from mapl_flow.core.errors import InputError

WEIGHTS_FILE = "model.safetensors"


@dataclass(frozen=True, eq=False)
class FullWeights:
    """By the model's own names, in float32. Tied weights appear once."""

    tensors: Mapping[str, Tensor]

    def parameters(self) -> list[Tensor]:
        return list(self.tensors.values())

    def map(self, change: Callable[[Tensor], Tensor]) -> "FullWeights":
        return FullWeights({name: change(tensor) for name, tensor in self.tensors.items()})

    def copy(self, *, trainable: bool) -> "FullWeights":
        return self.map(lambda tensor: tensor.detach().clone().requires_grad_(trainable))


class SwappedModel:
    def __init__(self, model: Any, name: str) -> None:
        self._name, self._config = name, model.config
        self._own: dict[str, Tensor] = dict(model.named_parameters())
        names = {id(parameter): name for name, parameter in self._own.items()}
        self._slots = [
            (module._parameters, key, names[id(parameter)])  # noqa: SLF001
            for module in model.modules()
            for key, parameter in module._parameters.items()  # noqa: SLF001
            if parameter is not None
        ]
        self._active: FullWeights | None = None

    @contextmanager
    def using(self, weights: FullWeights | None) -> Iterator[None]:
        if weights is None or weights is self._active:
            yield
            return
        self._put({name: tensor.to(self._own[name].dtype) for name, tensor in weights.tensors.items()})
        self._active = weights
        try:
            yield
        finally:
            self._put(self._own)
            self._active = None

    def _refuse_unless_whole(self) -> None:
        if getattr(self._config, "distributed_config", None):
            raise InputError(
                f'"local/{self._name}" is sharded, so its agents can have adapters, and no weights of '
                "their own. Launch without FSDP, or train without --full."
            )
        if getattr(self._config, "quantization_config", None):
            raise InputError(
                f'"local/{self._name}" is quantized, so its agents can have adapters, and no weights of '
                "their own. Unset MAPL_FLOW_DTYPE, or choose the model at full precision."
            )

    def _put(self, tensors: Mapping[str, Tensor]) -> None:
        for parameters, key, name in self._slots:
            parameters[key] = tensors[name]

    def new(self, changes: Mapping[str, Tensor]) -> FullWeights:
        """The model's weights, with `changes` added to some."""
        self._refuse_unless_whole()
        return FullWeights(
            {name: own.detach().float() + changes.get(name, 0) for name, own in self._own.items()}
        )

    def save(self, weights: FullWeights, folder: Path) -> None:
        self._config.save_pretrained(folder)
        tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in weights.tensors.items()}
        save_file(tensors, folder / WEIGHTS_FILE, metadata={"format": "pt"})

    def load(self, folder: Path) -> FullWeights:
        self._refuse_unless_whole()
        try:
            tensors = load_file(folder / WEIGHTS_FILE)
        except (OSError, SafetensorError) as error:
            raise InputError(f"Cannot read the weights in {folder}: {error}.") from error
        if {n: t.shape for n, t in tensors.items()} != {n: t.shape for n, t in self._own.items()}:
            raise InputError(f'The weights in {folder} do not fit "local/{self._name}".')
        return FullWeights(
            {name: tensors[name].to(own.device, torch.float32) for name, own in self._own.items()}
        )
