"""The engine: one model, and one thread that batches every caller's requests."""

import atexit
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import closing, nullcontext
from functools import lru_cache, partial
from pathlib import Path
from queue import SimpleQueue
from typing import TypeVar
from weakref import WeakSet

import torch
from torch import Tensor

from mapl_flow.core.errors import CallError
from mapl_flow.core.process.threads import settle
from mapl_flow.models.engine.chat import ChatFormat
from mapl_flow.models.engine.decoding.capturing import Pause
from mapl_flow.models.engine.decoding.draws import Row
from mapl_flow.models.engine.decoding.paths import Paths, Sampler, wanted_path
from mapl_flow.models.engine.requests import Completion, Example, Request
from mapl_flow.models.engine.weights.loading import pick_device
from mapl_flow.models.engine.weights.lora import Adapter, AgentWeights
from mapl_flow.models.engine.weights.memory import is_out_of_memory
from mapl_flow.models.engine.weights.sharding import load_base

# How long the first request waits for others, such as its teammates'.
_GATHER_SECONDS = 0.005

T = TypeVar("T")


class Engine:
    """All work on the model happens on its thread.

    The active adapter is state that all layers share. And on a CPU each thread that uses torch gets
    its own OpenMP pool, and two pools on the same cores slow each other down.
    """

    def __init__(self, chat: ChatFormat) -> None:
        wanted = wanted_path()
        self.chat, self.device = chat, pick_device()
        model, self.shards = load_base(chat.name, chat.config, self.device)
        model.eval().requires_grad_(False)
        self.dtype: torch.dtype = model.dtype
        self.paths = Paths(model, chat, "plain" if self.shards else wanted)
        self.adapters = self.paths.adapted
        self._loading = threading.Lock()
        self._load = lru_cache(maxsize=32)(lambda folder, _stamp: self.adapters.load(folder))

        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._waiting: SimpleQueue[list[Row]] = SimpleQueue()
        self._process = os.getpid()
        self._shared = Sampler(self.paths)
        self._listing = threading.Lock()
        self._rows: WeakSet[Row] = WeakSet()
        self._abandoned = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="mapl-flow-engine", daemon=True)
        self._thread.start()
        # Python aborts if it exits while a thread is inside torch.
        atexit.register(self._stop)
        self.call(self.paths.compare)

    def call(self, work: Callable[[], T]) -> T:
        """Do `work` on the engine's thread. If the caller is interrupted, it has ended when this raises."""
        if threading.current_thread() is self._thread:
            return work()
        future: Future[T] = Future()
        abandoned = threading.Event()

        def job() -> None:
            self._abandoned = abandoned
            # The work may change an adapter, and may need the memory.
            self._shared.forget_weights()
            settle(future, work)

        self._queue(job)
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

    def rows_for(self, requests: Sequence[Request]) -> list[Row]:
        rows = [Row(request) for request in requests]
        with self._listing:
            self._rows.update(rows)
        return rows

    def submit(self, requests: Sequence[Request]) -> list[Future[Completion]]:
        """Queue requests, which join those that are being sampled. Cancelling a future drops its row."""
        rows = self.rows_for(requests)
        self._waiting.put(rows)
        self._queue(partial(self._sample_shared, rows))
        return [row.future for row in rows]

    def new_sampler(self, pause: Pause | None = None) -> Sampler:
        return Sampler(self.paths, pause)

    def advance(self, sampler: Sampler, rows: Sequence[Row], until: Callable[[], bool]) -> Future[None]:
        """For a caller with a sampler of its own, which decides at which steps rows join."""
        future: Future[None] = Future()
        self._queue(partial(settle, future, partial(sampler.advance, rows, until)))
        return future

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

        scores: dict[int, Tensor] = {}

        @torch.no_grad()
        def work(budget: int) -> None:
            self._each_micro_batch(adapter, examples, budget, states, scores.update)

        self._within_memory(budget or self.paths.to_score(adapter, examples).budget, work)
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

        parts: list[float] = []

        def add_gradient(batch: dict[int, Tensor]) -> None:
            part = torch.stack([loss(i, logprobs) for i, logprobs in batch.items()]).sum()
            part.backward()
            parts.append(part.item())

        def work(budget: int) -> None:
            # A try that ran out of memory has added part of the gradient.
            parts.clear()
            for parameter, gradient in zip(parameters, before, strict=True):
                parameter.grad = None if gradient is None else gradient.clone()
            if examples and isinstance(adapter, Adapter):
                # Made during the backward pass, they would lie among the activations and split the heap.
                for matrix in adapter.parameters():
                    if matrix.grad is None:
                        matrix.grad = torch.zeros_like(matrix)
            try:
                self._each_micro_batch(adapter, examples, budget, states, add_gradient)
            except RuntimeError as error:
                # A sequence is never cut, so a smaller budget does nothing for one that fills half of it.
                is_long = any(2 * len(one.prompt + one.completion) > budget for one in examples)
                if is_out_of_memory(error) and is_long and not self.paths.keeps_a_cache:
                    self.paths.recomputing.always = True
                raise

        self._within_memory(budget or self.paths.to_score(adapter, examples).budget, work)
        return sum(parts)

    def _within_memory(self, budget: int, work: Callable[[int], None]) -> None:
        self.call(lambda: self.paths.guarded(lambda: self.paths.tokens.within(budget, work)))

    def _each_micro_batch(
        self,
        adapter: AgentWeights | None,
        examples: Sequence[Example],
        budget: int,
        states: bool,
        use: Callable[[dict[int, Tensor]], None],
    ) -> None:
        path = self.paths.to_score(adapter, examples)
        with closing((path.states if states else path.logprobs)(adapter, examples, budget)) as batches:
            for batch in batches:
                if self._abandoned.is_set():
                    raise KeyboardInterrupt
                use(batch)

    def _queue(self, job: Callable[[], None]) -> None:
        if os.getpid() != self._process:
            raise CallError(
                f'"local/{self.chat.name}" was loaded before this process was forked, and torch cannot go on '
                "after a fork. Load the team in each worker, or start workers by spawning."
            )
        self._jobs.put(job)

    def _serve(self) -> None:
        while job := self._jobs.get():
            with self.shards.job() if self.shards else nullcontext():
                job()
            # It holds its sampler's caches, which must not outlive the job that it was for.
            del job

    def _sample_shared(self, own: Sequence[Row]) -> None:
        """Until its own rows have ended. Later ones join meanwhile, and their turn comes after other work."""

        def ended() -> bool:
            return all(row.done for row in own)

        if not any(row.ids for row in own) and not ended():
            time.sleep(_GATHER_SECONDS)
        while True:
            new = [row for _ in range(self._waiting.qsize()) for row in self._waiting.get()]
            self._shared.advance(new, lambda: ended() or not self._waiting.empty())
            if ended():
                return

    def _stop(self) -> None:
        with self._listing:
            rows = list(self._rows)
        for row in rows:
            row.future.cancel()
        self._jobs.put(None)
        self._thread.join()
