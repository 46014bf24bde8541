"""The tuned path: shared prefill, one decode batch for all agents, and packed scoring."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mapl_flow.engine.attention import ATTENTION, GroupCache, TreeLayout, attend, attention_dtype
from mapl_flow.engine.lora import AdaptedModel, AgentWeights
from mapl_flow.engine.number_lists import restricted
from mapl_flow.engine.packing import Pack, pack
from mapl_flow.engine.sampling import Row, draw
from mapl_flow.engine.work import Example

ARCHITECTURES = frozenset({"llama", "mistral", "qwen2", "qwen3", "gemma", "gemma3_text"})

# Each row of a group reads the others' masked columns, so wide groups cost more than they share.
_WIDEST_GROUP = 8
_CPU_CACHE_BYTES = 2**30


def fits(config: Any) -> bool:
    """Whether the tuned path computes exactly what this model's own code does."""
    # These rotary embeddings depend on the longest sequence in the batch.
    varies = any(kind in str(getattr(config, "rope_parameters", "")) for kind in ("dynamic", "longrope"))
    unusual = ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention")
    return (
        config.model_type in ARCHITECTURES and not varies and not any(getattr(config, u, 0) for u in unusual)
    )


def _twins(keys: Sequence[tuple[int, int]]) -> tuple[list[int], list[int]]:
    """Where each distinct key first stands, and for every key, which of those it is."""
    first: dict[tuple[int, int], int] = {}
    for place, key in enumerate(keys):
        first.setdefault(key, place)
    number = {key: i for i, key in enumerate(first)}
    return list(first.values()), [number[key] for key in keys]


class TunedPath:
    def __init__(self, model: Any, adapted: AdaptedModel, stop_ids: Collection[int]) -> None:
        from transformers import AttentionInterface

        AttentionInterface.register(ATTENTION, attend)
        self._model = model
        self._decoder = model.get_decoder()
        self._head = model.get_output_embeddings()
        self._adapted = adapted
        self._stop_ids = stop_ids
        self._device: torch.device = model.device
        self._prefill_tokens = 1024 if self._device.type == "cpu" else 8192
        self._logit_rows = 64 if self._device.type == "cpu" else 1024

    def sample(self, rows: Sequence[Row]) -> None:
        by_prompt: dict[Any, list[Row]] = defaultdict(list)
        for row in rows:
            by_prompt[row.request.adapter, row.request.prompt].append(row)
        width = min(math.ceil(len(rows) / len(by_prompt)), _WIDEST_GROUP)
        groups = [same[i : i + width] for same in by_prompt.values() for i in range(0, len(same), width)]
        for batch in self._within_memory(groups, width):
            self._sample_groups(batch, width)

    def _within_memory(self, groups: list[list[Row]], width: int) -> Iterator[list[list[Row]]]:
        """Batches whose cache fits. Prompts of like length go together, which saves padding."""
        config, on_cuda = self._model.config, self._device.type == "cuda"
        size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        itemsize = attention_dtype(self._device, self._model.dtype).itemsize
        column_bytes = 2 * config.num_hidden_layers * config.num_key_value_heads * size * itemsize
        budget = torch.cuda.mem_get_info(self._device)[1] // 4 if on_cuda else _CPU_CACHE_BYTES

        batch: list[list[Row]] = []
        steps = 0
        for group in sorted(groups, key=lambda group: len(group[0].request.prompt)):
            own_steps = max(row.request.max_tokens for row in group)
            columns = len(group[0].request.prompt) + width * max(steps, own_steps)
            if batch and (len(batch) + 1) * columns * column_bytes > budget:
                yield batch
                batch, steps = [], 0
            batch.append(group)
            steps = max(steps, own_steps)
        yield batch

    def _sample_groups(self, groups: list[list[Row]], width: int) -> None:
        rows = [row for group in groups for row in group]
        group_of = self._tensor([g for g, group in enumerate(groups) for _ in group])
        member_of = self._tensor([m for group in groups for m in range(len(group))])
        lengths = [len(group[0].request.prompt) for group in groups]
        cache = GroupCache(lengths, width, max(row.request.max_tokens for row in rows), self._device)
        if (last := self._prefill(groups, cache)) is None:
            return
        tokens = draw(self._head(last)[group_of], rows, self._stop_ids)
        positions = self._tensor(lengths)[group_of]

        # Rows of a group that have drawn the same tokens so far are twins, and are computed once.
        kin = dict(enumerate(group_of.tolist()))

        with self._adapted.using_per_row([row.request.adapter for row in rows]) as select:
            while unfinished := [i for i, row in enumerate(rows) if not row.done]:
                live = self._tensor(unfinished)
                firsts, twins = map(self._tensor, _twins([(kin[i], rows[i].ids[-1]) for i in unfinished]))
                kin = dict(zip(unfinished, twins.tolist(), strict=True))
                computed = live[firsts]
                select(computed)
                cache.advance(group_of[live], member_of[live], firsts, twins)
                hidden = self._forward(tokens[computed, None], positions[computed, None], cache)[:, 0]
                tokens[live] = draw(self._head(hidden)[twins], [rows[i] for i in unfinished], self._stop_ids)
                positions += 1

    def _prefill(self, groups: list[list[Row]], cache: GroupCache) -> Tensor | None:
        """Fill the cache and return each prompt's last hidden state, or None if all were cancelled."""
        by_adapter: dict[AgentWeights | None, list[int]] = defaultdict(list)
        for g, group in enumerate(groups):
            by_adapter[group[0].request.adapter].append(g)

        def keep(paths: dict[int, Tensor], layer: int, key: Tensor, value: Tensor) -> None:
            for g, path in paths.items():
                cache.fill(layer, g, key[0].index_select(1, path), value[0].index_select(1, path))

        last: dict[int, Tensor] = {}
        for adapter, own in by_adapter.items():
            for packed in pack([groups[g][0].request.prompt for g in own], self._prefill_tokens):
                if all(row.done for group in groups for row in group):
                    return None
                paths = {own[i]: self._tensor(path) for i, path in packed.paths.items()}
                with self._adapted.using(adapter):
                    hidden = self._forward_pack(
                        packed, TreeLayout(packed, self._device, partial(keep, paths))
                    )
                last |= {g: hidden[path[-1]].clone() for g, path in paths.items()}
        return torch.stack([last[g] for g in range(len(groups))])

    def logprobs(
        self, adapter: AgentWeights | None, examples: Sequence[Example], budget: int
    ) -> Iterator[dict[int, Tensor]]:
        """For each micro-batch, its examples' token log-probabilities, by their index."""
        sequences = [(example.prompt + example.completion)[:-1] for example in examples]
        for packed in pack(sequences, budget, [len(example.prompt) for example in examples]):
            with self._adapted.using(adapter):
                hidden = self._forward_pack(packed, TreeLayout(packed, self._device))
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
                hidden.index_select(0, self._tensor(slots)).split(self._logit_rows),
                self._tensor(targets).split(self._logit_rows),
                torch.tensor(temperatures, dtype=torch.float32, device=self._device).split(self._logit_rows),
                [allowed[i : i + self._logit_rows] for i in range(0, len(allowed), self._logit_rows)],
                strict=True,
            )
            scores = torch.cat([self._score(*chunk) for chunk in chunks])
            lengths = [len(examples[i].completion) for i in packed.paths]
            yield dict(zip(packed.paths, scores.split(lengths), strict=True))

    def states(
        self, adapter: AgentWeights | None, examples: Sequence[Example], budget: int
    ) -> Iterator[dict[int, Tensor]]:
        sequences = [example.prompt + example.completion for example in examples]
        for packed in pack(sequences, budget, [len(example.prompt) for example in examples]):
            with self._adapted.using(adapter):
                hidden = self._forward_pack(packed, TreeLayout(packed, self._device)).float()
            slots = {i: self._tensor(path[len(examples[i].prompt) :]) for i, path in packed.paths.items()}
            yield {i: hidden.index_select(0, own).mean(dim=0) for i, own in slots.items()}

    def _score(
        self, hidden: Tensor, targets: Tensor, temperatures: Tensor, allowed: Sequence[Sequence[int] | None]
    ) -> Tensor:
        """Log-probabilities whose backward pass holds a vector per token, and not its logits."""
        targets, temperatures = targets[:, None], temperatures[:, None]
        with torch.no_grad():
            scaled = restricted(self._head(hidden).float(), allowed).div_(temperatures)
            chosen = scaled.sub_(scaled.amax(dim=1, keepdim=True)).gather(1, targets)
            total = scaled.exp_().sum(dim=1, keepdim=True)
            logprobs: Tensor = (chosen - total.log())[:, 0]
            if not hidden.requires_grad:
                return logprobs
            # The head is frozen, so the derivative by `hidden` is (one-hot - softmax) W / temperature.
            error = scaled.div_(-total).scatter_add_(1, targets, torch.ones_like(total))
            slope: Tensor = (error.to(hidden.dtype) @ self._head.weight) / temperatures
        return logprobs + ((hidden - hidden.detach()) * slope).sum(dim=1)

    def _forward_pack(self, packed: Pack, layout: TreeLayout) -> Tensor:
        return self._forward(self._tensor(packed.tokens)[None], self._tensor(packed.positions)[None], layout)[
            0
        ]

    def _forward(self, tokens: Tensor, positions: Tensor, layout: TreeLayout | GroupCache) -> Tensor:
        config = self._model.config
        own, config._attn_implementation = config._attn_implementation, ATTENTION
        try:
            output = self._decoder(input_ids=tokens, position_ids=positions, use_cache=False, layout=layout)
        finally:
            config._attn_implementation = own
        hidden: Tensor = output.last_hidden_state
        return hidden

    def _tensor(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self._device)
