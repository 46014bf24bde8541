"""Decode steps as CUDA graphs. Without them, a step mostly waits for its kernels to be launched."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mapl_flow.core.errors import describe
from mapl_flow.models.engine.decoding.lanes import LaneCache
from mapl_flow.models.engine.weights.lora import Mix
from mapl_flow.models.engine.weights.memory import free_bytes, is_out_of_memory, release_unused

logger = logging.getLogger(__name__)

# Capturing costs about three steps, so a shape has to come this often first.
_REPEATS = 2
_MOST_GRAPHS = 128
_MOST_MIXES = 8
# torch allows one capture at a time in a process.
_capturing = threading.Lock()

# During a capture, CUDA fails any other thread's `torch.cuda.synchronize()`.
# So the caller's other work is held back meanwhile. It gives False if it cannot be, and the capture waits.
Pause = Callable[[], AbstractContextManager[bool]]


def no_pause() -> AbstractContextManager[bool]:
    return nullcontext(enter_result=True)


def can_capture(model: Any) -> bool:
    if model.device.type != "cuda" or "dynamic" in str(getattr(model.config, "rope_parameters", "")):
        return False
    # Elsewhere, a captured step would copy an expert's weights for each token.
    groups = torch.cuda.get_device_capability(model.device)[0] in (9, 10) and model.dtype == torch.bfloat16
    return groups or not any(name.endswith(".experts") for name, _ in model.named_modules())


@dataclass(frozen=True)
class _Step:
    inputs: Sequence[Tensor]
    replay: Callable[[], None]
    output: Tensor


class Captures:
    """An engine's graphs, and the memory that they read. It is false once a capture has failed.

    A graph holds addresses. So the cache is lent from batch to batch, and adapters are copied to where
    earlier ones of their shape were. The graphs then serve every step of a training.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream: torch.cuda.Stream | None = None
        self.broken = self._was_short = False
        # The lanes and columns of the last cache that was kept.
        self.size = 0, 0
        self.drop()

    def __bool__(self) -> bool:
        return not self.broken

    def drop(self) -> None:
        """Never one graph alone, as it frees the cuBLAS workspace that the others use (pytorch #193402)."""
        self._steps: dict[Hashable, _Step] = {}
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._seen: Counter[Hashable] = Counter()
        self._mixes: dict[Hashable, Mix] = {}
        self._copied: tuple[Mix, Mix] | None = None
        self.cache: LaneCache | None = None
        self._spare: LaneCache | None = None

    def free(self) -> bool:
        """Returns whether a cache was being kept."""
        had_cache, self.size = self.cache is not None, (0, 0)
        self.drop()
        return had_cache

    def borrow(self, lanes: int, columns: int) -> LaneCache | None:
        """The spare cache, if it is large enough. Otherwise it is given up, to make room for a larger."""
        spare, self._spare = self._spare, None
        if spare and (spare.lanes < lanes or spare.columns < columns):
            self.drop()
            return None
        if spare:
            spare.tensor.zero_()
        return spare

    def give_back(self, cache: LaneCache, *, keep: bool) -> None:
        """It is kept only if an update, or another model, would hardly miss the memory."""
        if self.cache not in (None, cache):
            return
        if keep and self and cache.tensor.nbytes <= free_bytes(self._device) / 3:
            self.cache = self._spare = cache
            self.size = cache.lanes, cache.columns
        else:
            self.free()

    def run(
        self,
        cache: LaneCache,
        mix: Mix,
        used: int,
        forward: Callable[..., Tensor],
        inputs: Sequence[Tensor],
        pause: Pause,
    ) -> Tensor:
        """`forward(cache, mix, used, *inputs)`, valid until the next call.

        Its kernels must follow from the arguments' shapes, and doing it twice must be the same as once.
        """
        if cache is not self.cache or len(self._graphs) > _MOST_GRAPHS or len(self._mixes) > _MOST_MIXES:
            self.drop()
            self.cache = cache
        mix = self._in_place(mix)
        key = (mix, used, *(tensor.shape for tensor in inputs))
        if step := self._steps.get(key):
            for own, given in zip(step.inputs, inputs, strict=True):
                own.copy_(given)
            step.replay()
            return step.output
        expected = forward(cache, mix, used, *inputs)
        self._seen[key] += 1
        if self._seen[key] >= _REPEATS:
            with pause() as is_paused:
                if is_paused:
                    self._try_to_capture(key, lambda: forward(cache, mix, used, *inputs), inputs, expected)
        return expected

    def _in_place(self, mix: Mix) -> Mix:
        if not self._copied or self._copied[0] is not mix:
            if own := self._mixes.get(shape := (mix.scales.shape, *mix.weights)):
                for old, new in zip(own.tensors(), mix.tensors(), strict=True):
                    old.copy_(new)
            else:
                own = self._mixes[shape] = mix.copy()
            self._copied = mix, own
        return self._copied[1]

    def _try_to_capture(
        self, key: Hashable, work: Callable[[], Tensor], inputs: Sequence[Tensor], expected: Tensor
    ) -> None:
        try:
            step = _Step(inputs, *self.record(work))
            step.output.zero_()
            step.replay()
            slack = 0.05 * expected.nan_to_num(0, 0, 0).abs().max().item()
            if not step.output.allclose(expected, rtol=0, atol=slack, equal_nan=True):
                raise RuntimeError("its replay gave other values")
        except Exception as error:
            self.drop()
            self._was_short = is_out_of_memory(error) and not self._was_short
            if not self._was_short:
                self.broken, why = True, describe(error)
                logger.warning("A decode step could not be captured, so sampling is slower: %s", why)
        else:
            self._steps[key], self._was_short = step, False
        if self._was_short:
            # A capture can neither use nor release what torch keeps spare, so it gets one more try.
            release_unused()

    def record(self, work: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        """A function that does the work again on the same tensors, and the tensor that it writes."""
        with _capturing, torch.cuda.device(self._device):
            stream = self._stream = self._stream or torch.cuda.Stream()
            # Graphs can share memory, as each one's output is used before the next is replayed.
            graph, pool = torch.cuda.CUDAGraph(), self._graphs[0].pool() if self._graphs else None
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                if not self._graphs:
                    # cuBLAS sets itself up on a stream's first use, which cannot be captured.
                    work()
                self._graphs.append(graph)
                # `torch.cuda.graph` would also empty the allocator's cache.
                # Other threads may use the GPU meanwhile, as another model's engine does.
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    output = work()
                finally:
                    graph.capture_end()
            torch.cuda.current_stream().wait_stream(stream)
        return graph.replay, output
