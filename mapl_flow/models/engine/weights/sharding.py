"""An engine's base model under FSDP. Each process holds a share of it, and all take part in every pass."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from mapl_flow.core.errors import MaplFlowError, describe
from mapl_flow.core.process.rank import process_count
from mapl_flow.models.engine.weights.loading import load_model


class Pass(NamedTuple):
    """All that decides which weights a pass gathers, and in what order. Its tokens and adapter do not."""

    has_head: bool
    has_backward: bool


class Partners(Protocol):
    """The other processes."""

    def loading(self, name: str) -> AbstractContextManager[None]:
        """They load their shares of a model meanwhile."""

    def turn(self) -> AbstractContextManager[object]:
        """No other thread talks to them meanwhile."""

    def invite(self, name: str, kind: Pass) -> None:
        """Returns once each of them is about to make such a pass too."""

    def leave(self, error: BaseException) -> MaplFlowError:
        """Give up working with them, and say why."""


# Set by a training that was launched with FSDP. Each engine that is loaded from then on is sharded.
partners: Partners | None = None


def load_base(name: str, config: Any, device: torch.device) -> tuple[Any, "Shards | None"]:
    if partners is None:
        return load_model(name, config, device), None
    with partners.loading(name):
        model = load_model(name, config, device, shards=process_count())
    return model, Shards(model, name, partners)


class Shards:
    """Tells the partners of each pass over a model. It is used on the engine's thread."""

    def __init__(self, model: Any, name: str, partners: Partners) -> None:
        self._model, self._name, self._partners = model, name, partners
        self._is_invited = self._is_headless = self._is_inside = self._owes_backward = False
        self._decoder = model.get_decoder()
        self._decoder.forward = partial(self._through_root, self._decoder.forward)
        # By default it would wait for the others to call `generate` too.
        model.generate = partial(model.generate, synced_gpus=False)
        model.register_forward_pre_hook(self._begin, prepend=True)
        model.register_forward_hook(self._end, always_call=True)
        model.get_input_embeddings().register_forward_hook(self._back_to_the_start)

    @contextmanager
    def job(self) -> Iterator[None]:
        with self._partners.turn():
            yield
            if self._owes_backward:
                self._broken_off()

    def accompany(self, kind: Pass, before_backward: Callable[[], object] = lambda: None) -> None:
        """Another process's pass needs this one's weights. So make one too, over tokens that mean nothing."""
        ids = torch.zeros(1, 2, dtype=torch.long, device=self._model.device)
        self._is_invited = True
        try:
            with torch.set_grad_enabled(kind.has_backward):
                output = (self._model if kind.has_head else self._decoder)(input_ids=ids, use_cache=False)
                if kind.has_backward:
                    before_backward()
                    (output.logits if kind.has_head else output.last_hidden_state).sum().backward()
        finally:
            self._is_invited = False

    def _through_root(self, decode: Callable[..., Any], *given: Any, **named: Any) -> Any:
        """FSDP's hooks are on the whole model, so a pass over the decoder alone must go through them too."""
        if self._is_inside:
            return decode(*given, **named)
        whole, self._model.forward, self._is_headless = self._model.forward, decode, True
        try:
            return self._model(*given, **named)
        finally:
            self._model.forward, self._is_headless = whole, False

    def _begin(self, *_: Any) -> None:
        if self._owes_backward:
            raise self._broken_off()
        if not self._is_invited:
            self._partners.invite(self._name, Pass(not self._is_headless, torch.is_grad_enabled()))
        self._is_inside, self._owes_backward = True, torch.is_grad_enabled()

    def _end(self, _: Any, __: Any, output: Any) -> None:
        was_inside, self._is_inside = self._is_inside, False
        if was_inside and output is None and (error := sys.exception()):
            self._partners.leave(MaplFlowError(f"{describe(error)} {_NO_RETRY}"))

    def _back_to_the_start(self, _: Any, __: Any, embedded: Tensor) -> Tensor:
        """The backward pass then goes through every layer, whichever of them have an adapter."""
        if not torch.is_grad_enabled():
            return embedded
        start = embedded.new_zeros((), requires_grad=True)
        start.register_hook(lambda _: setattr(self, "_owes_backward", False))
        return embedded + start

    def _broken_off(self) -> MaplFlowError:
        return self._partners.leave(MaplFlowError(f"A backward pass did not end. {_NO_RETRY}"))


_NO_RETRY = "Under FSDP, a pass cannot be tried again. If memory ran out, make the batches smaller."
