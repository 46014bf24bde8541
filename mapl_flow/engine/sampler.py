"""One stream of requests to a model: which path each takes, and what happens when a path fails."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch

from mapl_flow.engine.decoding import Decoding
from mapl_flow.engine.full_weights import FullWeights
from mapl_flow.engine.sampling import Row
from mapl_flow.errors import CallError, describe

if TYPE_CHECKING:
    from mapl_flow.engine.paths import Paths


class Sampler:
    """A job has its own, so that no other caller changes its batches. It is used on the engine's thread."""

    def __init__(self, paths: "Paths") -> None:
        self._paths = paths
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
            except BaseException:
                self._decoding, unplaced = None, self._rows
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
        plain = not paths.is_tuned or (alone and all(row.request.temperature == 0 for row in rows))
        for weights, own in _by_full_weights(rows).items():
            with paths.adapted.using(weights):
                if plain:
                    for start in range(0, len(own), most_rows):
                        paths.plain.sample(own[start : start + most_rows])
                elif weights:
                    apart = Decoding(paths.tuned)
                    apart.add(own, most_rows)
                    while apart.busy:
                        apart.step(most_rows)
                else:
                    self._decoding = self._decoding or Decoding(paths.tuned)
                    self._decoding.add(own, most_rows)
        while self._decoding and self._decoding.busy:
            self._decoding.step(most_rows)
            if until() and not all(row.done for row in self._rows):
                break


def _by_full_weights(rows: Sequence[Row]) -> dict[FullWeights | None, list[Row]]:
    """Rows with adapters can share a batch. An agent with weights of its own cannot."""
    groups: dict[FullWeights | None, list[Row]] = defaultdict(list)
    for row in rows:
        weights = row.request.adapter
        groups[weights if isinstance(weights, FullWeights) else None].append(row)
    return groups
