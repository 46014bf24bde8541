"""Counting what went wrong in a job's runs, so that nothing goes wrong in silence."""

import logging
from collections import Counter
from collections.abc import Iterable

from mapl_flow.records import Run

logger = logging.getLogger(__name__)


class Tally:
    def __init__(self, runs: Iterable[Run] = ()) -> None:
        self.runs = self.failed = self.unscored = 0
        self._scored, self._total = 0, 0.0
        self._first_error = self._first_reward_error = ""
        self._answers: Counter[str] = Counter()
        self._cut: Counter[str] = Counter()
        for run in runs:
            self.add(run)

    def add(self, run: Run) -> None:
        self.runs += 1
        if run.status != "ok":
            self.failed += 1
            self._first_error = self._first_error or f"The first, {run.id[:8]}: {run.error}"
        elif run.feedback and run.reward is None:
            self.unscored += 1
            if error := run.feedback[-1].error:
                self._first_reward_error = self._first_reward_error or f" The first, {run.id[:8]}: {error}"
        if run.reward is not None:
            self._scored += 1
            self._total += run.reward
        for call in run.calls:
            self._answers[call.agent] += call.kind == "model"
            self._cut[call.agent] += call.finish_reason == "length"

    @property
    def mean_reward(self) -> float | None:
        return self._total / self._scored if self._scored else None

    def problems(self) -> list[str]:
        found = []
        if self.failed:
            found.append(f"{self.failed} of {self.runs} runs failed. {self._first_error}")
        if self.unscored:
            found.append(
                f"The reward gave no value for {self.unscored} of {self.runs} runs.{self._first_reward_error}"
            )
        return found

    def warn(self) -> None:
        for problem in self.problems():
            logger.warning("%s", problem)
        if cut := [
            f"{count} of {self._answers[agent]} from {agent}" for agent, count in self._cut.items() if count
        ]:
            logger.warning("Answers were cut off at max_tokens: %s.", ", ".join(cut))
