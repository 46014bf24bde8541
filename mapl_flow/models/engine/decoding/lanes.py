"""Keys and values while decoding.

A lane is one prompt, stored once, and the rows that continue it. Its columns hold the prompt, and then the
rows' tokens as they come. All of a lane's rows attend in one product, and a mask keeps each to its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy
import torch
from torch import Tensor
from torch.nn.functional import pad

from mapl_flow.models.engine.decoding.draws import Row
from mapl_flow.models.engine.scoring.attention import Rule, additive, attention_dtype
from mapl_flow.models.engine.weights.sizes import Shape

_ALL, _NOBODY = -1, -2


@dataclass(eq=False)
class Lane:
    rows: Sequence[Row]
    used: int = 0

    @property
    def prompt(self) -> tuple[int, ...]:
        return self.rows[0].request.prompt

    @property
    def most_columns(self) -> int:
        return len(self.prompt) + sum(row.request.max_tokens - 1 for row in self.rows)

    @property
    def done(self) -> bool:
        return all(row.done for row in self.rows)


class LaneCache:
    """Its tensors never move, so a captured step can be replayed on them."""

    def __init__(
        self, shape: Shape, lanes: int, columns: int, device: torch.device, model_dtype: torch.dtype
    ) -> None:
        self.lanes, self.columns, self._heads = lanes, columns, shape.key_heads
        # Places with no row write to one more column, which nothing reads.
        size = (2, shape.layers, lanes, shape.key_heads, columns + 1, shape.head_size)
        # A masked column must still be finite. NumPy's zeros take no memory until they are written.
        self.tensor = (
            torch.from_numpy(numpy.zeros(size, dtype=numpy.float32))
            if device.type == "cpu"
            else torch.zeros(size, device=device, dtype=attention_dtype(device, model_dtype))
        )
        # For each column, the member that may see it, and its token's position.
        self.owners = torch.full((lanes, columns + 1), _NOBODY, device=device)
        self.positions = torch.zeros_like(self.owners)

    def begin(self, lane: int, prompt: int) -> None:
        self.owners[lane] = _NOBODY
        self.owners[lane, :prompt] = _ALL
        self.positions[lane, :prompt] = torch.arange(prompt, device=self.owners.device)

    def wipe(self, lane: int) -> None:
        self.tensor[:, :, lane] = 0

    def take(self, lane: int, other: "LaneCache", its_lane: int, used: int) -> None:
        self.tensor[:, :, lane, :, :used] = other.tensor[:, :, its_lane, :, :used]
        self.owners[lane] = _NOBODY
        self.owners[lane, :used] = other.owners[its_lane, :used]
        self.positions[lane, :used] = other.positions[its_lane, :used]

    def addresses(self, lanes: Tensor, columns: Tensor) -> Tensor:
        heads = torch.arange(self._heads, device=lanes.device)
        return ((lanes[:, None] * self._heads + heads) * (self.columns + 1) + columns[:, None]).flatten()

    def write(self, layer: int, addresses: Tensor, key: Tensor, value: Tensor) -> None:
        """Takes (tokens, key heads, size). A layer with fewer or smaller heads than others is padded."""
        size, heads = self.tensor.shape[-1] - key.shape[2], self._heads - key.shape[1]
        for side, new in enumerate((key, value)):
            new = pad(new, (0, size, 0, heads)) if size or heads else new
            self.tensor[side, layer].flatten(0, 2).index_copy_(0, addresses, new.flatten(0, 1))


class StepLayout:
    """One decode step. A place is a member of a lane, and is empty if that row has ended.

    Nothing here reads a tensor's values on the host, and every shape follows from the arguments' shapes.
    """

    def __init__(
        self, cache: LaneCache, used: int, sources: Tensor, columns: Tensor, places: Tensor, positions: Tensor
    ) -> None:
        """`sources` and `columns` are (lanes, width): the row that fills each place, and where it writes.

        `places` and `positions` are those of the forward pass's rows. Several places may share a row.
        """
        self._cache, self._used, self._places = cache, used, places
        self._lanes, self._width = sources.shape
        self._sources, self._positions = sources.flatten(), positions[sources]
        lanes = torch.arange(self._lanes, device=sources.device)[:, None].expand_as(sources)
        self._members = torch.arange(self._width, device=sources.device)
        self._addresses = cache.addresses(lanes.flatten(), columns.flatten())
        cache.owners.scatter_(1, columns, self._members.expand_as(columns))
        cache.positions.scatter_(1, columns, self._positions)
        self._masks: dict[tuple[int | None, int], Tensor] = {}

    def attend(self, rule: Rule, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        key_heads, size = key.shape[1], key.shape[3]
        group = query.shape[1] // key_heads
        query, key, value = (rows[:, :, 0].index_select(0, self._sources) for rows in (query, key, value))
        self._cache.write(rule.layer, self._addresses, key, value)
        if (kind := (rule.window, group)) not in self._masks:
            mask = additive(self._visible(rule.window), query.dtype)[:, None, :, None]
            self._masks[kind] = mask.expand(-1, -1, -1, group, -1).flatten(2, 3)
        # (lanes, key heads, width x heads per key head, size)
        query = query.view(self._lanes, self._width, key_heads, -1, size).transpose(1, 2).flatten(2, 3)
        if rule.sinks is not None:
            rule = rule._replace(sinks=rule.sinks.view(key_heads, group, 1).repeat(1, self._width, 1))
        keys, values = self._cache.tensor[:, rule.layer, : self._lanes, :key_heads, : self._used, :size]
        output = rule.apply(query, keys, values, self._masks[kind])
        by_place: Tensor = output.unflatten(2, (self._width, -1)).transpose(1, 2)
        return by_place.reshape(self._lanes * self._width, -1, 1, size).index_select(0, self._places)

    def _visible(self, window: int | None) -> Tensor:
        """(lanes, width, columns)"""
        owners = self._cache.owners[: self._lanes, None, : self._used]
        visible = (owners == _ALL) | (owners == self._members[:, None])
        if window:
            positions = self._cache.positions[: self._lanes, None, : self._used]
            visible &= self._positions[:, :, None] - positions < window
        return visible
