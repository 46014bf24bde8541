"""The tuned path's sampling: one batch for all agents, which rows join and leave as it goes."""

import math
from collections import deque
from collections.abc import Hashable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from mapl_flow.core.grouping import grouped
from mapl_flow.models.engine.decoding.capturing import Captures, Pause, no_pause
from mapl_flow.models.engine.decoding.draws import Row, draw
from mapl_flow.models.engine.decoding.lanes import Lane, LaneCache, StepLayout
from mapl_flow.models.engine.decoding.prefill import prefill
from mapl_flow.models.engine.decoding.prefix_cache import PrefixCache
from mapl_flow.models.engine.scoring.attention import attention_dtype
from mapl_flow.models.engine.scoring.tuned import TunedPath
from mapl_flow.models.engine.weights.lora import Mix
from mapl_flow.models.engine.weights.sizes import widest_lane

# A captured step serves one shape, so columns are counted in these, and rows and lanes in powers of two.
_CAPTURED_COLUMNS = 256


class _Output(NamedTuple):
    rows: list[Row]
    logits: Tensor  # (rows, vocabulary)


class Decoding:
    """Rows wait in a queue until the cache, whose size is bounded, has room for all that they may write."""

    def __init__(
        self,
        path: TunedPath,
        captures: Captures | None = None,
        pause: Pause = no_pause,
        *,
        on_base: bool = True,
    ) -> None:
        """Steps that were captured on the base model's weights are of use to other batches, and no others."""
        self._path, self._captures, self._pause, self._on_base = path, captures, pause, on_base
        budget = path.cache_bytes
        self._most_columns = budget // path.shape.cache_bytes(
            attention_dtype(path.device, path.dtype).itemsize
        )
        self._earlier = PrefixCache(budget // 2, path.dtype)
        self._queue: deque[Lane] = deque()
        self._lanes: list[Lane] = []
        # Rows that have the same prompt, adapter and tokens so far are twins, and are computed once.
        self._kin: dict[Row, Hashable] = {}
        self._cache: LaneCache | None = None
        self._mix: Mix | None = None

    @property
    def busy(self) -> bool:
        return bool(self._lanes or self._queue)

    def forget_weights(self) -> None:
        """For when an adapter may have been changed in place."""
        self._earlier.clear()
        self._mix = None

    def add(self, rows: Sequence[Row], most_rows: int) -> None:
        by_prompt = grouped(((row.request.adapter, row.request.prompt), row) for row in rows)
        tokens = sum(len(row.request.prompt) for row in rows), sum(row.request.max_tokens for row in rows)
        widest = widest_lane(self._path.device.type, *tokens)
        width = min(math.ceil(len(rows) / len(by_prompt)), widest, most_rows)
        lanes = [Lane(own[i : i + width]) for own in by_prompt.values() for i in range(0, len(own), width)]
        # Every lane is as long as the longest, so like lengths go together.
        self._queue += sorted(lanes, key=lambda lane: lane.most_columns)

    def step(self, most_rows: int) -> None:
        """Schedule, run, finish: first for the rows in the batch, and then for those that can join it."""
        running = self._running()
        self._finish(self._decode(running) if running else None)
        if joining := self._admitted(most_rows):
            self._finish(self._prefill(joining))

    def _running(self) -> list[Row]:
        return [row for lane in self._lanes for row in lane.rows if not row.done]

    def _finish(self, output: _Output | None) -> None:
        """Give each row its next token, and free the lanes that have ended."""
        if output:
            draw(output.logits, output.rows, self._path.stop_ids)
        self._drop_finished()

    def _admitted(self, most_rows: int) -> list[Lane]:
        lanes, rows = len(self._lanes), len(self._running())
        columns = max((lane.most_columns for lane in self._lanes), default=0)
        new: list[Lane] = []
        for lane in self._queue:
            lanes, rows, columns = lanes + 1, rows + len(lane.rows), max(columns, lane.most_columns)
            if lanes > 1 and (rows > most_rows or not self._can_hold(lanes, columns)):
                break
            new.append(lane)
        # A prefill costs at least as much as a step, so it waits until there is room for several.
        if len(new) < min(len(self._queue), len(self._lanes) // 8):
            return []
        for _ in new:
            self._queue.popleft()
        return [lane for lane in new if not lane.done]

    def _can_hold(self, lanes: int, columns: int) -> bool:
        """While lanes move to a larger cache, both take memory. If that is too much, the batch drains."""
        old = self._cache
        if old and old.lanes >= lanes and old.columns >= columns:
            return True
        return lanes * columns <= self._most_columns - (old.lanes * old.columns if old else 0)

    def _prefill(self, new: list[Lane]) -> _Output | None:
        numbered = dict(enumerate(new, start=len(self._lanes)))
        cache = self._with_room_for([*self._lanes, *new])
        self._lanes += new
        if self._mix and not self._mix.has([lane.rows[0].request.adapter for lane in new]):
            self._mix = None
        last = prefill(self._path, numbered, cache, self._earlier)
        rows = {row: i for i, number in enumerate(last) for row in numbered[number].rows if not row.done}
        self._kin |= {row: (row.request.adapter, row.request.prompt) for row in rows}
        if not rows:
            return None
        logits = self._path.logits(torch.stack(list(last.values())))
        return _Output(list(rows), logits[self._path.tensor(list(rows.values()))])

    def _with_room_for(self, lanes: Sequence[Lane]) -> LaneCache:
        old, path = self._cache, self._path
        columns = _round_up(
            max(lane.most_columns for lane in lanes), _CAPTURED_COLUMNS if self._captures else 32
        )
        if old and old.lanes >= len(lanes) and old.columns >= columns:
            return old
        room, count = self._most_columns - (old.lanes * old.columns if old else 0), len(lanes)
        if self._captures and self._on_base and not old:
            if spare := self._captures.borrow(count, columns):
                self._cache = spare
                return spare
            # No smaller than the last, or batches of two shapes would replace each other's cache for ever.
            both = max(count, self._captures.size[0]), max(columns, self._captures.size[1])
            count, columns = both if math.prod(both) <= room else (count, columns)
        count = max(count, min(_power_of_two(count), room // columns))
        self._cache = LaneCache(path.shape, count, columns, path.device, path.dtype)
        for number, lane in enumerate(self._lanes):
            assert old
            self._cache.take(number, old, number, lane.used)
        return self._cache

    def _drop_finished(self) -> None:
        """The last lane fills each gap, so that a step reads no lane that has ended."""
        for number in reversed([n for n, lane in enumerate(self._lanes) if lane.done]):
            assert self._cache
            if any(row.diverged for row in self._lanes[number].rows):
                self._cache.wipe(number)
            last = self._lanes.pop()
            if number < len(self._lanes):
                self._cache.take(number, self._cache, len(self._lanes), last.used)
                self._lanes[number] = last
        if not self._lanes:
            if self._cache and self._captures is not None:
                self._captures.give_back(self._cache, keep=self._on_base)
            self._cache = self._mix = None
            self._kin = {}

    def _decode(self, live: list[Row]) -> _Output:
        cache, path = self._cache, self._path
        assert cache
        mix = self._mix = self._mix or path.adapted.mix([row.request.adapter for row in live])
        twins: dict[Hashable, int] = {}
        kin = {row: twins.setdefault((self._kin[row], row.ids[-1]), len(twins)) for row in live}
        self._kin = {**kin}
        lanes, width = len(self._lanes), max(len(lane.rows) for lane in self._lanes)
        if self._captures:
            lanes = min(_power_of_two(lanes), cache.lanes)

        sources, columns = [0] * (lanes * width), [cache.columns] * (lanes * width)
        computed: dict[Hashable, tuple[int, int, int, int]] = {}
        for number, lane in enumerate(self._lanes):
            for place, row in enumerate(lane.rows, start=number * width):
                if row in kin:
                    sources[place], columns[place] = kin[row], lane.used
                    lane.used += 1
                    position = len(lane.prompt) + len(row.ids) - 1
                    computed.setdefault(
                        kin[row], (row.ids[-1], position, place, mix.index(row.request.adapter))
                    )
        rows, used = list(computed.values()), max(lane.used for lane in self._lanes)
        if self._captures:
            rows += rows[:1] * (_power_of_two(len(rows)) - len(rows))
            used = min(_round_up(used, _CAPTURED_COLUMNS), cache.columns)

        inputs = (path.tensor(rows), path.tensor([sources, columns]).view(2, lanes, width))
        if self._captures:
            hidden = self._captures.run(cache, mix, used, partial(_forward, path), inputs, self._pause)
            hidden = hidden[: len(computed)]
        else:
            hidden = _forward(path, cache, mix, used, *inputs)
        logits = path.logits(hidden)
        return _Output(live, logits if len(computed) == len(live) else logits[list(kin.values())])


def _forward(path: TunedPath, cache: LaneCache, mix: Mix, used: int, rows: Tensor, lanes: Tensor) -> Tensor:
    tokens, positions, places, adapters = rows.T.contiguous()
    layout = StepLayout(cache, used, lanes[0], lanes[1], places, positions)
    with path.adapted.using_mix(mix, adapters):
        return path.forward(tokens[:, None], positions[:, None], layout)[:, 0]


def _round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


def _power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()
