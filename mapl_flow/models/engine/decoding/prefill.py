"""Filling lanes with their prompts. What prompts share, with each other or earlier ones, is computed once."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from mapl_flow.core.grouping import grouped
from mapl_flow.models.engine.decoding.lanes import Lane, LaneCache
from mapl_flow.models.engine.decoding.prefix_cache import BLOCK, PrefixCache
from mapl_flow.models.engine.scoring.attention import MASKED_CHAIN, Past, TreeLayout
from mapl_flow.models.engine.scoring.packing import Pack, pack
from mapl_flow.models.engine.scoring.tuned import TunedPath


def prefill(
    path: TunedPath, lanes: Mapping[int, Lane], cache: LaneCache, earlier: PrefixCache
) -> dict[int, Tensor]:
    """Each lane's last hidden state, by its number. One whose rows were all cancelled may have none."""
    for number, lane in lanes.items():
        lane.used = len(lane.prompt)
        cache.begin(number, lane.used)

    last: dict[int, Tensor] = {}
    by_adapter = grouped((lane.rows[0].request.adapter, number) for number, lane in lanes.items())
    for adapter, numbers in by_adapter.items():
        prompts = [lanes[number].prompt for number in numbers]
        for packed in pack(prompts, 1024 if path.device.type == "cpu" else 8192):
            if all(lanes[numbers[i]].done for i in packed.paths):
                continue
            past = _past(packed, {i: earlier.find(adapter, prompts[i]) for i in packed.paths})
            with path.adapted.using(adapter):
                last |= _fill(path, packed, numbers, cache, past)
            for i in packed.paths:
                earlier.add(adapter, prompts[i], cache.tensor[:, :, numbers[i]])
    return last


def _fill(
    path: TunedPath, packed: Pack, numbers: Sequence[int], cache: LaneCache, past: Past | None
) -> dict[int, Tensor]:
    slots = path.tensor([slot for own in packed.paths.values() for slot in own])
    addresses = cache.addresses(
        path.tensor([numbers[i] for i, own in packed.paths.items() for _ in own]),
        path.tensor(packed.positions)[slots],
    )

    def keep(layer: int, key: Tensor, value: Tensor) -> None:
        cache.write(layer, addresses, *(x[0].transpose(0, 1).index_select(0, slots) for x in (key, value)))

    layout = TreeLayout(packed, path.device, keep, past, has_flash=path.has_flash)
    ends = torch.searchsorted(layout.computed, path.tensor([own[-1] for own in packed.paths.values()]))
    hidden = path.forward_pack(packed, layout)[ends]
    return dict(zip((numbers[i] for i in packed.paths), hidden, strict=True))


def _past(packed: Pack, found: Mapping[int, Sequence[Tensor]]) -> Past | None:
    blocks: list[Tensor] = []
    known: dict[int, int] = {}
    for i, own in found.items():
        for n, block in enumerate(own):
            if (slots := packed.paths[i][n * BLOCK : (n + 1) * BLOCK])[-1] not in known:
                known |= {slot: len(blocks) * BLOCK + place for place, slot in enumerate(slots)}
                blocks.append(block)
    # A prompt's last token gives the first answer token, so it is always computed.
    for slots in packed.paths.values():
        known.pop(slots[-1], None)
    # What follows a known start needs a mask. For a long prompt, the causal kernel over all of it is cheaper.
    longest = max(len(packed.paths[i]) - len(own) * BLOCK for i, own in found.items())
    if not known or longest > max(MASKED_CHAIN, len(known) // 4):
        return None
    return Past(torch.cat(blocks, dim=3), known)
