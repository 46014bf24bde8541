"""A model's two paths, and the guards that give up the tuned one where a device cannot run it."""

import logging
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from mapl_flow.core.errors import CallError, InputError, describe, suggest
from mapl_flow.core.grouping import grouped
from mapl_flow.models.engine.chat import ChatFormat
from mapl_flow.models.engine.decoding.batch import Decoding
from mapl_flow.models.engine.decoding.capturing import Captures, Pause, can_capture, no_pause
from mapl_flow.models.engine.decoding.draws import Row
from mapl_flow.models.engine.decoding.plain import PlainPath
from mapl_flow.models.engine.requests import Example, Request
from mapl_flow.models.engine.scoring.families import fits, longest_in_company
from mapl_flow.models.engine.scoring.recomputing import Recomputing
from mapl_flow.models.engine.scoring.tuned import TunedPath
from mapl_flow.models.engine.weights.full_weights import FullWeights
from mapl_flow.models.engine.weights.kernels import Kernels
from mapl_flow.models.engine.weights.lora import AdaptedModel, AgentWeights
from mapl_flow.models.engine.weights.memory import Ceiling, is_out_of_memory

logger = logging.getLogger(__name__)

T = TypeVar("T")

# Rounding in bfloat16 moves a log-probability by some hundredths, and a wrong mask by whole nats.
_MOST_DIFFERENCE = 0.25
_PATHS = ("tuned", "plain", "captured")


def wanted_path() -> str:
    wanted = os.environ.get("MAPL_FLOW_ENGINE") or "tuned"
    if wanted not in _PATHS:
        raise InputError(f'MAPL_FLOW_ENGINE is "{wanted}". {suggest(wanted, _PATHS)}')
    return wanted


class Paths:
    def __init__(self, model: Any, chat: ChatFormat, wanted: str) -> None:
        self.name = chat.name
        self.is_tuned = wanted != "plain" and fits(chat.config)
        self.longest, kernels = longest_in_company(chat.config), Kernels()
        if self.is_tuned:
            kernels.install(model)
        self.adapted = AdaptedModel(model, chat.name, chat.config)
        self.is_tuned &= self.adapted.can_mix
        self.recomputing = Recomputing(model)
        self.plain = PlainPath(model, self.adapted, self.recomputing, chat.stop_ids)
        self.tuned = TunedPath(model, self.adapted, kernels, self.recomputing, chat.stop_ids)
        self.captures = Captures(model.device) if can_capture(model) else None
        self.always_captures = wanted == "captured"
        self.rows, self.tokens = Ceiling("sequences", self.free), Ceiling("tokens", self.free)
        # On a CPU the tests hold the two paths equal, so a failure there is a fault to be seen.
        self.is_proven = model.device.type == "cpu"

    def to_score(self, adapter: AgentWeights | None, examples: Sequence[Example]) -> TunedPath | PlainPath:
        # The tuned path's scores take the output layer to be frozen.
        tuned = self.is_tuned and not isinstance(adapter, FullWeights)
        short = all(len(one.prompt) + len(one.completion) <= self.longest for one in examples)
        return self.tuned if tuned and short else self.plain

    def guarded(self, work: Callable[[], T]) -> T:
        """If the tuned path fails, `work` is done again on the plain one, so it must be safe to do twice."""
        try:
            return work()
        except RuntimeError as error:
            if self.is_proven or not self.is_tuned or is_out_of_memory(error):
                raise
            self._give_up(describe(error))
        return work()

    @torch.no_grad()
    def compare(self) -> None:
        """Sample a few tokens on the tuned path, and score them on both."""
        if self.is_proven or not self.is_tuned:
            return
        prompts = [tuple(i % 5 for i in range(length)) for length in (24, 24, 9)]
        rows = [Row(Request(prompt, 8, seed=seed)) for seed, prompt in enumerate(prompts)]
        try:
            Sampler(self).advance(rows, lambda: False)
            drawn = [row.future.result() for row in rows]
            examples = [Example(prompt, own.ids) for prompt, own in zip(prompts, drawn, strict=True)]
            tuned, plain = (
                torch.cat([own for _, own in sorted(next(path.logprobs(None, examples, 1024)).items())]).cpu()
                for path in (self.tuned, self.plain)
            )
            sampled = torch.tensor([logprob for own in drawn for logprob in own.logprobs])
            if not all((found - plain).abs().mean() <= _MOST_DIFFERENCE for found in (tuned, sampled)):
                self._give_up("its log-probabilities are not those of transformers")
        except (RuntimeError, CallError) as error:
            self._give_up(describe(error))

    @property
    def keeps_a_cache(self) -> bool:
        return self.captures is not None and self.captures.cache is not None

    def free(self) -> bool:
        return self.captures is not None and self.captures.free()

    def _give_up(self, reason: str) -> None:
        if self.is_tuned:
            logger.warning('"local/%s" takes the plain path, as the tuned one failed: %s', self.name, reason)
        self.is_tuned = False
        self.free()


class Sampler:
    """A job has its own, so that no other caller changes its batches. It is used on the engine's thread."""

    def __init__(self, paths: Paths, pause: Pause | None = None) -> None:
        """An app's calls have no `pause`, so their steps are captured only on request."""
        self._paths, self._pause = paths, pause or no_pause
        self._captures = paths.captures if pause or paths.always_captures else None
        self._rows: list[Row] = []
        self._decoding: Decoding | None = None

    def forget_weights(self) -> None:
        if self._decoding:
            self._decoding.forget_weights()

    def advance(self, new: Sequence[Row], until: Callable[[], bool]) -> None:
        """Take in new rows, and sample until all have ended or, after some step, `until` is true."""
        self._rows = [row for row in (*self._rows, *new) if not row.done]
        unplaced = list(new)

        def work(most_rows: int) -> None:
            nonlocal unplaced
            try:
                with torch.no_grad():
                    self._sample([row for row in unplaced if not row.done], most_rows, until)
            except BaseException as error:
                self._decoding, unplaced = None, self._rows
                # The ceiling does that itself, and then knows that the same size may fit.
                if not (isinstance(error, RuntimeError) and is_out_of_memory(error)):
                    self._paths.free()
                for row in (row for row in self._rows if row.ids and not row.done):
                    row.restart()
                raise

        try:
            self._paths.guarded(lambda: self._paths.rows.within(max(len(self._rows), 1), work))
        except Exception as error:
            for row in self._rows:
                row.fail(CallError(f'Sampling from "local/{self._paths.name}" failed: {describe(error)}'))

    def _sample(self, rows: Sequence[Row], most_rows: int, until: Callable[[], bool]) -> None:
        paths = self._paths
        # Greedy requests that have an adapter each share nothing. On the plain path their text is
        # what transformers and PEFT give, even in bfloat16, where another order of sums can flip a tie.
        alone = len({row.request.adapter for row in rows}) == len(rows) == len(self._rows)
        is_greedy = alone and all(row.request.temperature == 0 for row in rows)
        plain = not paths.is_tuned or (is_greedy and not (paths.always_captures and self._captures))
        for weights, own in _by_full_weights(rows).items():
            with paths.adapted.using(weights):
                by_path = grouped((plain or row.most_tokens > paths.longest, row) for row in own)
                left, own = by_path.get(True, []), by_path.get(False, [])
                for start in range(0, len(left), most_rows):
                    paths.plain.sample(left[start : start + most_rows], as_peft=is_greedy)
                if own and weights:
                    apart = Decoding(paths.tuned, self._captures, self._pause, on_base=False)
                    apart.add(own, most_rows)
                    while apart.busy:
                        apart.step(most_rows)
                elif own:
                    self._decoding = self._decoding or Decoding(paths.tuned, self._captures, self._pause)
                    self._decoding.add(own, most_rows)
        while self._decoding and self._decoding.busy:
            self._decoding.step(most_rows)
            if until() and not all(row.done for row in self._rows):
                break


def _by_full_weights(rows: Sequence[Row]) -> dict[FullWeights | None, list[Row]]:
    """Rows with adapters can share a batch. An agent with weights of its own cannot."""
    return grouped(
        (row.request.adapter if isinstance(row.request.adapter, FullWeights) else None, row) for row in rows
    )
