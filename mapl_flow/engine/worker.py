"""The engine: one model, and one thread that batches every caller's requests."""

import atexit
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from functools import lru_cache
from pathlib import Path
from queue import SimpleQueue
from typing import TypeVar

import torch
from torch import Tensor

from mapl_flow.background import settle
from mapl_flow.engine.chat import ChatFormat
from mapl_flow.engine.full_weights import FullWeights
from mapl_flow.engine.loading import from_pretrained, pick_device, pick_dtype
from mapl_flow.engine.lora import AdaptedModel, AgentWeights
from mapl_flow.engine.memory import Ceiling
from mapl_flow.engine.plain import PlainPath
from mapl_flow.engine.sampling import Row
from mapl_flow.engine.tuned import TunedPath, fits
from mapl_flow.engine.work import Completion, Example, Request
from mapl_flow.errors import CallError, InputError, describe, suggest

# How long the first request waits for others, such as its teammates'.
_GATHER_SECONDS = 0.005
# A server's callers come back one by one after a batch, and those who miss the next wait for all of it.
# So they are waited for, for at most this share of the time that their batch took.
_RETURN_SHARE, _RETURN_SECONDS = 0.2, 0.5


T = TypeVar("T")


class Engine:
    """All work on the model happens on its thread.

    The active adapter is state that all layers share. And on a CPU each thread that uses torch gets
    its own OpenMP pool, and two pools on the same cores slow each other down.
    """

    def __init__(self, chat: ChatFormat) -> None:
        wanted = os.environ.get("MAPL_FLOW_ENGINE") or "tuned"
        if wanted not in ("tuned", "plain"):
            raise InputError(f'MAPL_FLOW_ENGINE is "{wanted}". {suggest(wanted, ["tuned", "plain"])}')
        self.chat = chat
        self.device = pick_device()
        self.dtype = pick_dtype(self.device, chat.config.dtype)
        self.tuned = wanted == "tuned" and fits(chat.config)

        self._usual_budget = 1024 if self.device.type == "cpu" else 4096
        self._rows, self._tokens = Ceiling("sequences"), Ceiling("tokens")
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._waiting: SimpleQueue[list[Row]] = SimpleQueue()
        self._sampling: list[Row] = []
        # How many callers to wait for, and until when.
        self._expected = (0, 0.0)
        self._abandoned = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="mapl-flow-engine", daemon=True)
        self._thread.start()
        # Python aborts if it exits while a thread is inside torch.
        atexit.register(self._stop)

        model = from_pretrained("AutoModelForCausalLM", chat.name, dtype=self.dtype, use_safetensors=True)
        model.to(self.device).eval().requires_grad_(False)
        self.adapters = AdaptedModel(model, chat.name)
        self._plain_path = PlainPath(model, self.adapters, chat.stop_ids)
        self._tuned_path = TunedPath(model, self.adapters, chat.stop_ids)
        self._loading = threading.Lock()
        self._load = lru_cache(maxsize=32)(lambda folder, _stamp: self.adapters.load(folder))

    def call(self, work: Callable[[], T]) -> T:
        """Do `work` on the engine's thread. If the caller is interrupted, it has ended when this raises."""
        future: Future[T] = Future()
        abandoned = threading.Event()

        def job() -> None:
            self._abandoned = abandoned
            settle(future, work)

        self._jobs.put(job)
        try:
            return future.result()
        except KeyboardInterrupt:
            abandoned.set()
            if not future.cancel():
                wait([future])
            raise

    def adapter_at(self, folder: Path) -> AgentWeights:
        """A saved adapter, shared by all callers. Copy it before changing it."""
        changed = max((file.stat().st_mtime_ns for file in folder.glob("*")), default=0)
        # Adapters are told apart by identity, so two callers must not each load one.
        with self._loading:
            return self._load(folder, changed)

    def submit(self, requests: Sequence[Request]) -> list[Future[Completion]]:
        """Queue requests, to be sampled together. Cancelling a future drops its row."""
        rows = [Row(request) for request in requests]
        self._waiting.put(rows)
        self._jobs.put(self._sample_waiting)
        return [row.future for row in rows]

    def logprobs(
        self,
        adapter: AgentWeights | None,
        examples: Sequence[Example],
        budget: int | None = None,
        *,
        states: bool = False,
    ) -> list[Tensor]:
        """Each example's completion log-probabilities, one per token, with no gradient.

        With `states`, here and in `backward`, it is the mean of the last layer over the completion instead.
        """

        @torch.no_grad()
        def work(budget: int) -> dict[int, Tensor]:
            return {
                i: lp
                for batch in self._micro_batches(adapter, examples, budget, states)
                for i, lp in batch.items()
            }

        scores = self.call(lambda: self._tokens.within(budget or self._usual_budget, work))
        return [scores[i] for i in range(len(examples))]

    def backward(
        self,
        adapter: AgentWeights,
        examples: Sequence[Example],
        loss: Callable[[int, Tensor], Tensor],
        budget: int | None = None,
        *,
        states: bool = False,
        others: Sequence[Tensor] = (),
    ) -> float:
        """Add the gradient of the sum of `loss(index, token log-probabilities)`, and return that sum.

        `others` are the loss's own parameters.
        """
        parameters = [*adapter.parameters(), *others]
        before = [parameter.grad for parameter in parameters]

        def add_gradient(batch: dict[int, Tensor]) -> float:
            part = torch.stack([loss(i, logprobs) for i, logprobs in batch.items()]).sum()
            part.backward()
            return part.item()

        def work(budget: int) -> float:
            # A try that ran out of memory has added part of the gradient.
            for parameter, gradient in zip(parameters, before, strict=True):
                parameter.grad = None if gradient is None else gradient.clone()
            return sum(map(add_gradient, self._micro_batches(adapter, examples, budget, states)))

        return self.call(lambda: self._tokens.within(budget or self._usual_budget, work))

    def _micro_batches(
        self, adapter: AgentWeights | None, examples: Sequence[Example], budget: int, states: bool
    ) -> Iterator[dict[int, Tensor]]:
        # The tuned path's scores take the output layer to be frozen.
        path = self._tuned_path if self.tuned and not isinstance(adapter, FullWeights) else self._plain_path
        for batch in (path.states if states else path.logprobs)(adapter, examples, budget):
            if self._abandoned.is_set():
                raise KeyboardInterrupt
            yield batch

    def _serve(self) -> None:
        while job := self._jobs.get():
            job()

    def _sample_waiting(self) -> None:
        if self._waiting.empty():
            return
        time.sleep(_GATHER_SECONDS)
        callers, deadline = self._expected
        while self._waiting.qsize() < callers and time.monotonic() < deadline:
            time.sleep(_GATHER_SECONDS)
        began, callers = time.monotonic(), self._waiting.qsize()
        rows = [row for _ in range(callers) for row in self._waiting.get() if not row.done]
        # Greedy requests that have an adapter each share nothing. On the plain path their text is
        # what transformers and PEFT give, even in bfloat16, where another order of sums can flip a tie.
        alone = len({row.request.adapter for row in rows}) == len(rows)
        greedy = all(row.request.temperature == 0 for row in rows)
        path = self._tuned_path if self.tuned and not (alone and greedy) else self._plain_path
        self._sampling = rows

        def sample(size: int) -> None:
            for weights, own in _by_full_weights([row for row in rows if not row.done]).items():
                for row in (row for row in own if row.ids):
                    row.restart()
                for start in range(0, len(own), size):
                    with torch.no_grad(), self.adapters.using(weights):
                        path.sample(own[start : start + size])

        try:
            self._rows.within(max(len(rows), 1), sample)
        except Exception as error:
            for row in rows:
                row.fail(CallError(f'Sampling from "local/{self.chat.name}" failed: {describe(error)}'))
        self._sampling = []
        ended = time.monotonic()
        patience = min((ended - began) * _RETURN_SHARE, _RETURN_SECONDS)
        # A job sends each wave whole, so nothing is gained by waiting after one.
        self._expected = (callers + self._waiting.qsize() if len(rows) == callers else 0, ended + patience)

    def _stop(self) -> None:
        while not self._waiting.empty():
            self._waiting.get()
        for row in self._sampling:
            row.future.cancel()
        self._jobs.put(None)
        self._thread.join()


def _by_full_weights(rows: Sequence[Row]) -> dict[FullWeights | None, list[Row]]:
    """Rows with adapters can share a batch. An agent with weights of its own cannot."""
    groups: dict[FullWeights | None, list[Row]] = {}
    for row in rows:
        weights = row.request.adapter
        groups.setdefault(weights if isinstance(weights, FullWeights) else None, []).append(row)
    return groups
