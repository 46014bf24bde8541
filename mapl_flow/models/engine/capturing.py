"""Decode steps as CUDA graphs. Without them, a small model's step mostly waits for kernels to be launched."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from weakref import WeakSet

import torch
from torch import Tensor

from mapl_flow.core.errors import describe
from mapl_flow.models.engine.weights.memory import is_out_of_memory

logger = logging.getLogger(__name__)

# Capturing costs about three steps, so a shape has to come this often first.
_REPEATS = 2
_MOST_CAPTURES = 16
# torch allows one capture at a time in a process.
_capturing = threading.Lock()


class Capture:
    """An engine's way to capture. It is false once a capture has failed."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream: torch.cuda.Stream | None = None
        # Destroying a graph frees the cuBLAS workspace that the others on its stream use (pytorch #193402).
        # So all are kept until none can be replayed any more.
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._replays: WeakSet[Callable[[], None]] = WeakSet()
        self.broken = False

    def __bool__(self) -> bool:
        return not self.broken

    def record(self, work: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        """A function that does the work again on the same tensors, and the tensor that it writes."""
        with _capturing, torch.cuda.device(self._device):
            if not self._replays:
                self._graphs.clear()
            stream = self._stream = self._stream or torch.cuda.Stream()
            graph, other = torch.cuda.CUDAGraph(), next(iter(self._graphs), None)
            self._graphs.append(graph)
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                # cuBLAS sets itself up on a stream's first use, which cannot be captured.
                work()
                # Graphs can share memory, as each one's output is used before the next is replayed.
                # And other threads may use the GPU meanwhile, as another model's engine does.
                pool = other.pool() if other else None
                with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                    output = work()
            torch.cuda.current_stream().wait_stream(stream)
        self._replays.add(replay := partial(graph.replay))
        return replay, output


@dataclass(frozen=True)
class _Step:
    inputs: Sequence[Tensor]
    replay: Callable[[], None]
    output: Tensor


class Captures:
    """Those of one cache and one set of adapters. Doing a step twice must be the same as doing it once."""

    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self._seen: Counter[Hashable] = Counter()
        self._steps: dict[Hashable, _Step] = {}

    def run(self, kind: Hashable, forward: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tensor:
        """`forward(*inputs)`, valid until the next call. Its work must follow from `kind` and the shapes."""
        key = (kind, *(tensor.shape for tensor in inputs))
        if step := self._steps.get(key):
            for own, given in zip(step.inputs, inputs, strict=True):
                own.copy_(given)
            step.replay()
            return step.output
        expected = forward(*inputs)
        self._seen[key] += 1
        if self._seen[key] >= _REPEATS:
            self._try_to_capture(key, forward, inputs, expected)
        return expected

    def _try_to_capture(
        self, key: Hashable, forward: Callable[..., Tensor], inputs: Sequence[Tensor], expected: Tensor
    ) -> None:
        if len(self._steps) >= _MOST_CAPTURES:
            del self._steps[next(iter(self._steps))]
        try:
            step = _Step(inputs, *self._capture.record(lambda: forward(*inputs)))
            step.output.zero_()
            step.replay()
            if (step.output - expected).abs().max() > 0.05 * expected.abs().max():
                raise RuntimeError("its replay gave other values")
        except Exception as error:
            if is_out_of_memory(error):
                raise
            self._capture.broken = True
            logger.warning("A decode step could not be captured, so sampling is slower: %s", describe(error))
        else:
            self._steps[key] = step
