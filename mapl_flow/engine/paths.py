"""A model's two paths, and the guards that give up the tuned one where a device cannot run it."""

import logging
import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from mapl_flow.engine.chat import ChatFormat
from mapl_flow.engine.lora import AdaptedModel
from mapl_flow.engine.memory import Ceiling, is_out_of_memory
from mapl_flow.engine.plain import PlainPath
from mapl_flow.engine.recomputing import Recomputing
from mapl_flow.engine.sampler import Sampler
from mapl_flow.engine.sampling import Row
from mapl_flow.engine.tuned import TunedPath, fits
from mapl_flow.engine.work import Example, Request
from mapl_flow.errors import CallError, InputError, describe, suggest

logger = logging.getLogger(__name__)

T = TypeVar("T")

# Rounding in bfloat16 moves a log-probability by some hundredths, and a wrong mask by whole nats.
_MOST_DIFFERENCE = 0.25


def wants_tuned() -> bool:
    wanted = os.environ.get("MAPL_FLOW_ENGINE") or "tuned"
    if wanted not in ("tuned", "plain"):
        raise InputError(f'MAPL_FLOW_ENGINE is "{wanted}". {suggest(wanted, ["tuned", "plain"])}')
    return wanted == "tuned"


class Paths:
    def __init__(self, model: Any, chat: ChatFormat, *, tuned: bool) -> None:
        self.name = chat.name
        self.is_tuned = tuned and fits(chat.config)
        self.adapted = AdaptedModel(model, chat.name)
        self.recomputing = Recomputing(model)
        self.plain = PlainPath(model, self.adapted, self.recomputing, chat.stop_ids)
        self.tuned = TunedPath(model, self.adapted, self.recomputing, chat.stop_ids)
        self.rows, self.tokens = Ceiling("sequences"), Ceiling("tokens")
        # On a CPU the tests hold the two paths equal, so a failure there is a fault to be seen.
        self.is_proven = model.device.type == "cpu"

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

    def _give_up(self, reason: str) -> None:
        if self.is_tuned:
            logger.warning('"local/%s" takes the plain path, as the tuned one failed: %s', self.name, reason)
        self.is_tuned = False
