"""The plain path: transformers' `generate` and padded batches. It works for any architecture."""

from collections.abc import Collection, Generator, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from mapl_flow.core.grouping import grouped
from mapl_flow.models.engine.decoding.draws import Row, draw
from mapl_flow.models.engine.number_lists import restricted
from mapl_flow.models.engine.requests import Example, Request
from mapl_flow.models.engine.scoring.attention import without_cudnn
from mapl_flow.models.engine.scoring.families import longest_in_company, shares_prompts
from mapl_flow.models.engine.scoring.recomputing import Recomputing
from mapl_flow.models.engine.weights.lora import AdaptedModel, AgentWeights
from mapl_flow.models.engine.weights.sizes import usual_budget


class PlainPath:
    def __init__(
        self, model: Any, adapted: AdaptedModel, recomputing: Recomputing, stop_ids: Collection[int]
    ) -> None:
        from transformers import GenerationConfig

        # The model's own defaults, such as a repetition penalty, would change what is sampled.
        model.generation_config = GenerationConfig(pad_token_id=0, do_sample=False)
        self._model = model
        self._adapted, self._recomputing = adapted, recomputing
        self._stop_ids = stop_ids
        self._batch_tokens = 16_384 if model.device.type == "cpu" else 65_536
        self.budget = usual_budget(model.device.type)
        self._longest = longest_in_company(model.config)
        self._shares = shares_prompts(model.config)
        context = getattr(model.config.get_text_config(), "max_position_embeddings", self._longest)
        self._last_position = min(self._longest, context)

    def sample(self, rows: Sequence[Row], *, as_peft: bool) -> None:
        """Agents share a batch, unless the text is to be exactly PEFT's."""
        apart = as_peft or not self._adapted.can_mix
        room = self._last_position + 1 - max(row.request.max_tokens for row in rows)

        def kind(request: Request) -> Hashable:
            # A row's positions go on rising until its whole batch has ended.
            return apart and request.adapter, len(request.prompt) > room and request.max_tokens

        for own in grouped((kind(row.request), row) for row in rows).values():
            for batch in _batches([row.most_tokens for row in own], self._batch_tokens, self._longest):
                if live := [own[i] for i in batch if not own[i].done]:
                    with nullcontext() if as_peft else without_cudnn(self._model.device):
                        cache = self._shared_start(live)
                        with self._adapters_of(live):
                            self._generate(live, cache)

    def _adapters_of(self, rows: Sequence[Row]) -> AbstractContextManager[None]:
        adapters = [row.request.adapter for row in rows]
        if len(set(adapters)) == 1:
            return self._adapted.using(adapters[0], as_peft=True)
        mix = self._adapted.mix(adapters)
        return self._adapted.using_mix(
            mix, torch.tensor(list(map(mix.index, adapters)), device=self._model.device)
        )

    def _shared_start(self, rows: Sequence[Row]) -> dict[str, Any]:
        """For `generate`: a cache of all but each prompt's last token, with equal prompts computed once."""
        starts = [(row.request.adapter, row.request.prompt) for row in rows]
        distinct = dict(zip(starts, rows, strict=True))
        if not self._shares or len(distinct) == len(rows) or min(len(own) for _, own in starts) < 2:
            return {}
        ids, mask = self._pad_left([prompt[:-1] for _, prompt in distinct])
        with self._adapters_of(list(distinct.values())):
            cache = self._model(
                input_ids=ids,
                attention_mask=mask,
                position_ids=_positions(mask),
                use_cache=True,
                logits_to_keep=1,
            ).cache
        if hasattr(self._model.base_model, "rope_deltas"):
            # Given a cache, Qwen's models that see would shift positions as in their last `generate`.
            self._model.base_model.rope_deltas = None
        places = {start: place for place, start in enumerate(distinct)}
        cache.reorder_cache(ids.new_tensor([places[start] for start in starts]))
        return {"cache": cache}

    def _generate(self, rows: list[Row], cache: dict[str, Any]) -> None:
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
            **cache,
        )

    def logprobs(
        self, adapter: AgentWeights | None, examples: Sequence[Example], budget: int
    ) -> Generator[dict[int, Tensor], None, None]:
        """For each micro-batch, its examples' token log-probabilities, by their index."""
        sequences = [(example.prompt + example.completion)[:-1] for example in examples]
        for batch in _batches([len(sequence) for sequence in sequences], budget, self._longest):
            with self._inputs(adapter, [sequences[i] for i in batch]) as inputs:
                longest = max(len(examples[i].completion) for i in batch)
                logits = self._model(**inputs, logits_to_keep=longest).logits
                early = self._longest + 1 - len(examples[batch[0]].prompt)
                if early > 0 and len(sequences[batch[0]]) > self._longest:
                    # It is alone. These tokens were drawn before its length changed the rotary embedding.
                    start = {
                        key: own[:, : self._longest] for key, own in inputs.items() if key != "use_cache"
                    }
                    first = self._model(**start, use_cache=False, logits_to_keep=early).logits
                    logits = torch.cat([first, logits[:, early:]], dim=1)
                yield {i: _scores(own, examples[i]) for i, own in zip(batch, logits.unbind(), strict=True)}

    def states(
        self, adapter: AgentWeights | None, examples: Sequence[Example], budget: int
    ) -> Generator[dict[int, Tensor], None, None]:
        sequences = [example.prompt + example.completion for example in examples]
        for batch in _batches([len(sequence) for sequence in sequences], budget, self._longest):
            with self._inputs(adapter, [sequences[i] for i in batch]) as inputs:
                hidden = self._model.get_decoder()(**inputs).last_hidden_state.float()
                rows = zip(batch, hidden.unbind(), strict=True)
                yield {i: own[-len(examples[i].completion) :].mean(dim=0) for i, own in rows}

    @contextmanager
    def _inputs(
        self, adapter: AgentWeights | None, sequences: Sequence[tuple[int, ...]]
    ) -> Iterator[dict[str, Any]]:
        """The backward pass belongs within it, as that may compute the layers again."""
        ids, mask = self._pad_left(sequences)
        recomputing = self._recomputing.if_needed(ids.numel())
        with self._adapted.using(adapter, as_peft=True), recomputing, without_cudnn(ids.device):
            yield {
                "input_ids": ids,
                "attention_mask": mask,
                "position_ids": _positions(mask),
                "use_cache": False,
            }

    def _pad_left(self, sequences: Sequence[tuple[int, ...]]) -> tuple[Tensor, Tensor]:
        longest = max(map(len, sequences))
        ids = [[0] * (longest - len(s)) + list(s) for s in sequences]
        mask = [[0] * (longest - len(s)) + [1] * len(s) for s in sequences]
        return torch.tensor(ids, device=self._model.device), torch.tensor(mask, device=self._model.device)


def _positions(mask: Tensor) -> Tensor:
    return (mask.cumsum(dim=1) - 1).clamp(min=0)


def _scores(logits: Tensor, example: Example) -> Tensor:
    targets = torch.tensor(example.completion, device=logits.device)[:, None]
    scaled = restricted(logits[-len(targets) :].float(), example.allowed) / example.temperature
    return scaled.log_softmax(dim=-1).gather(1, targets)[:, 0]


def _batches(lengths: Sequence[int], budget: int, longest: int) -> list[list[int]]:
    """Indices, in batches of like length that hold up to `budget` tokens with their padding.

    One that is over `longest` is alone.
    """
    batches: list[list[int]] = []
    for i in sorted(range(len(lengths)), key=lengths.__getitem__):
        if not batches or lengths[i] > longest or (len(batches[-1]) + 1) * lengths[i] > budget:
            batches.append([])
        batches[-1].append(i)
    return batches
