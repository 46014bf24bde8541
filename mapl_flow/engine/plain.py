"""The plain path: transformers' `generate` and padded batches. It works for any architecture."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from mapl_flow.engine.lora import AdaptedModel, AgentWeights
from mapl_flow.engine.number_lists import restricted
from mapl_flow.engine.sampling import Row, draw
from mapl_flow.engine.work import Example


class PlainPath:
    def __init__(self, model: Any, adapted: AdaptedModel, stop_ids: Collection[int]) -> None:
        from transformers import GenerationConfig

        # The model's own defaults, such as a repetition penalty, would change what is sampled.
        model.generation_config = GenerationConfig(pad_token_id=0, do_sample=False)
        self._model = model
        self._adapted = adapted
        self._stop_ids = stop_ids
        self._batch_tokens = 16_384 if model.device.type == "cpu" else 65_536

    def sample(self, rows: Sequence[Row]) -> None:
        by_adapter: dict[AgentWeights | None, list[Row]] = defaultdict(list)
        for row in rows:
            by_adapter[row.request.adapter].append(row)
        for adapter, own in by_adapter.items():
            lengths = [len(row.request.prompt) + row.request.max_tokens for row in own]
            for batch in _batches(lengths, self._batch_tokens):
                if live := [own[i] for i in batch if not own[i].done]:
                    with self._adapted.using(adapter, as_peft=True):
                        self._generate(live)

    def _generate(self, rows: list[Row]) -> None:
        def force_our_draw(_: Tensor, logits: Tensor) -> Tensor:
            forced = torch.zeros_like(logits)
            if live := [i for i, row in enumerate(rows) if not row.done]:
                forced[live, draw(logits[live], [rows[i] for i in live], self._stop_ids)] = 1
            return forced

        def finished(ids: Tensor, *_: Any, **__: Any) -> Tensor:
            return torch.tensor([row.done for row in rows], device=ids.device)

        ids, mask = self._pad_left([row.request.prompt for row in rows])
        self._model.generate(
            input_ids=ids,
            attention_mask=mask,
            max_new_tokens=max(row.request.max_tokens for row in rows),
            logits_processor=[force_our_draw],
            stopping_criteria=[finished],
        )

    def logprobs(
        self, adapter: AgentWeights | None, examples: Sequence[Example], budget: int
    ) -> Iterator[dict[int, Tensor]]:
        """For each micro-batch, its examples' token log-probabilities, by their index."""
        sequences = [(example.prompt + example.completion)[:-1] for example in examples]
        for batch in _batches([len(sequence) for sequence in sequences], budget):
            ids, mask = self._pad_left([sequences[i] for i in batch])
            with self._adapted.using(adapter, as_peft=True):
                logits = self._model(
                    input_ids=ids,
                    attention_mask=mask,
                    position_ids=(mask.cumsum(dim=1) - 1).clamp(min=0),
                    logits_to_keep=max(len(examples[i].completion) for i in batch),
                    use_cache=False,
                ).logits
            scores = {}
            for i, own in zip(batch, logits.unbind(), strict=True):
                targets = ids.new_tensor(examples[i].completion)[:, None]
                scaled = (
                    restricted(own[-len(targets) :].float(), examples[i].allowed) / examples[i].temperature
                )
                scores[i] = scaled.log_softmax(dim=-1).gather(1, targets)[:, 0]
            yield scores

    def states(
        self, adapter: AgentWeights | None, examples: Sequence[Example], budget: int
    ) -> Iterator[dict[int, Tensor]]:
        sequences = [example.prompt + example.completion for example in examples]
        for batch in _batches([len(sequence) for sequence in sequences], budget):
            ids, mask = self._pad_left([sequences[i] for i in batch])
            positions = (mask.cumsum(dim=1) - 1).clamp(min=0)
            with self._adapted.using(adapter, as_peft=True):
                output = self._model.get_decoder()(
                    input_ids=ids, attention_mask=mask, position_ids=positions, use_cache=False
                )
            rows = zip(batch, output.last_hidden_state.float().unbind(), strict=True)
            yield {i: own[-len(examples[i].completion) :].mean(dim=0) for i, own in rows}

    def _pad_left(self, sequences: Sequence[tuple[int, ...]]) -> tuple[Tensor, Tensor]:
        longest = max(map(len, sequences))
        ids = [[0] * (longest - len(s)) + list(s) for s in sequences]
        mask = [[0] * (longest - len(s)) + [1] * len(s) for s in sequences]
        return torch.tensor(ids, device=self._model.device), torch.tensor(mask, device=self._model.device)


def _batches(lengths: Sequence[int], budget: int) -> list[list[int]]:
    """Indices, in batches of like length that hold up to `budget` tokens with their padding."""
    batches: list[list[int]] = []
    for i in sorted(range(len(lengths)), key=lengths.__getitem__):
        if not batches or (len(batches[-1]) + 1) * lengths[i] > budget:
            batches.append([])
        batches[-1].append(i)
    return batches
