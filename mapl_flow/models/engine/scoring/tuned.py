"""The tuned path's forward pass, and its scoring of packed examples."""

from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from mapl_flow.models.engine.number_lists import restricted
from mapl_flow.models.engine.requests import Example
from mapl_flow.models.engine.scoring import flash
from mapl_flow.models.engine.scoring.attention import (
    ATTENTION,
    Layout,
    TreeLayout,
    attend,
    soft_capped,
    without_cudnn,
)
from mapl_flow.models.engine.scoring.packing import Pack, pack
from mapl_flow.models.engine.scoring.recomputing import Recomputing
from mapl_flow.models.engine.weights.kernels import Kernels
from mapl_flow.models.engine.weights.lora import AdaptedModel, AgentWeights
from mapl_flow.models.engine.weights.memory import total_bytes
from mapl_flow.models.engine.weights.sizes import Shape, cache_budget, logit_rows, packed_budget


class TunedPath:
    def __init__(
        self,
        model: Any,
        adapted: AdaptedModel,
        kernels: Kernels,
        recomputing: Recomputing,
        stop_ids: Collection[int],
    ) -> None:
        from transformers import AttentionInterface

        AttentionInterface.register(ATTENTION, attend)
        self.adapted, self.stop_ids, self.shape = adapted, stop_ids, Shape.of(model.config)
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        self.has_flash = flash.has_kernel(self.device)
        spare = total_bytes(self.device) - model.get_memory_footprint()
        self.cache_bytes = cache_budget(self.device.type, spare)
        self.budget = packed_budget(self.device.type, self.shape.activation_bytes(self.dtype.itemsize), spare)
        self._decoder, self._head = model.get_decoder(), model.get_output_embeddings()
        self._config, self._kernels, self._recomputing = model.config.get_text_config(), kernels, recomputing
        self._cap: float | None = getattr(self._config, "final_logit_softcapping", None)
        self._logit_rows = logit_rows(self.device.type)

    def logits(self, hidden: Tensor) -> Tensor:
        with self._kernels.on():
            return soft_capped(self._head(hidden), self._cap)

    def logprobs(
        self, adapter: AgentWeights | None, examples: Sequence[Example], budget: int
    ) -> Generator[dict[int, Tensor], None, None]:
        """For each micro-batch, its examples' token log-probabilities, by their index."""
        sequences = [(example.prompt + example.completion)[:-1] for example in examples]
        for packed in pack(sequences, budget, [len(example.prompt) for example in examples]):
            with self._pass_over(packed, adapter) as hidden:
                yield self._scores(packed, hidden, examples)

    def states(
        self, adapter: AgentWeights | None, examples: Sequence[Example], budget: int
    ) -> Generator[dict[int, Tensor], None, None]:
        sequences = [example.prompt + example.completion for example in examples]
        for packed in pack(sequences, budget, [len(example.prompt) for example in examples]):
            slots = {i: self.tensor(path[len(examples[i].prompt) :]) for i, path in packed.paths.items()}
            with self._pass_over(packed, adapter) as hidden:
                yield {i: hidden.index_select(0, own).float().mean(dim=0) for i, own in slots.items()}

    @contextmanager
    def _pass_over(self, packed: Pack, adapter: AgentWeights | None) -> Iterator[Tensor]:
        """The backward pass belongs within it, as that may compute the layers again."""
        recomputing = self._recomputing.if_needed(len(packed.tokens))
        with self.adapted.using(adapter), self._own_code(), recomputing:
            yield self.forward_pack(packed, TreeLayout(packed, self.device, has_flash=self.has_flash))

    def _scores(self, packed: Pack, hidden: Tensor, examples: Sequence[Example]) -> dict[int, Tensor]:
        slots: list[int] = []
        targets: list[int] = []
        temperatures: list[float] = []
        allowed: list[Sequence[int] | None] = []
        for i, path in packed.paths.items():
            example = examples[i]
            slots += path[len(example.prompt) - 1 :]
            targets += example.completion
            temperatures += [example.temperature] * len(example.completion)
            allowed += example.allowed or [None] * len(example.completion)
        chunks = zip(
            hidden.index_select(0, self.tensor(slots)).split(self._logit_rows),
            self.tensor(targets).split(self._logit_rows),
            torch.tensor(temperatures, dtype=torch.float32, device=self.device).split(self._logit_rows),
            [allowed[i : i + self._logit_rows] for i in range(0, len(allowed), self._logit_rows)],
            strict=True,
        )
        scores = torch.cat([self._score(*chunk) for chunk in chunks])
        lengths = [len(examples[i].completion) for i in packed.paths]
        return dict(zip(packed.paths, scores.split(lengths), strict=True))

    def _score(
        self, hidden: Tensor, targets: Tensor, temperatures: Tensor, allowed: Sequence[Sequence[int] | None]
    ) -> Tensor:
        """Log-probabilities whose backward pass holds a vector per token, and not its logits."""
        targets, temperatures = targets[:, None], temperatures[:, None]
        with torch.no_grad():
            logits = self.logits(hidden).float()
            steepness = 1 - (logits / self._cap).square() if self._cap else None
            scaled = restricted(logits, allowed).div_(temperatures)
            chosen = scaled.sub_(scaled.amax(dim=1, keepdim=True)).gather(1, targets)
            total = scaled.exp_().sum(dim=1, keepdim=True)
            logprobs: Tensor = (chosen - total.log())[:, 0]
            if not hidden.requires_grad:
                return logprobs
            # The head is frozen, so the derivative by `hidden` is (one-hot - softmax) W / temperature.
            error = scaled.div_(-total).scatter_add_(1, targets, torch.ones_like(total))
            if steepness is not None:
                error *= steepness
            slope: Tensor = (error.to(hidden.dtype) @ self._head.weight) / temperatures
        return logprobs + ((hidden - hidden.detach()) * slope).sum(dim=1)

    def forward_pack(self, packed: Pack, layout: TreeLayout) -> Tensor:
        tokens, positions = self.tensor([packed.tokens, packed.positions])[:, None, layout.computed]
        return self.forward(tokens, positions, layout)[0]

    def forward(self, tokens: Tensor, positions: Tensor, layout: Layout) -> Tensor:
        with self._own_code():
            output = self._decoder(input_ids=tokens, position_ids=positions, use_cache=False, layout=layout)
        hidden: Tensor = output.last_hidden_state
        return hidden

    @contextmanager
    def _own_code(self) -> Iterator[None]:
        before, self._config._attn_implementation = self._config._attn_implementation, ATTENTION  # noqa: SLF001
        try:
            with self._kernels.on(), without_cudnn(self.device):
                yield
        finally:
            self._config._attn_implementation = before  # noqa: SLF001

    def tensor(self, values: Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.device)
