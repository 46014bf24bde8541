"""Counting what went wrong in a job's runs, so that nothing goes wrong in silence."""

import logging
from collections import Counter
from collections.abc import Iterable

from mapl_flow.core.failures import fault_of, floor
from mapl_flow.core.records import Run

logger = logging.getLogger(__name__)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def why_unfinished(run: Run) -> str:
    return run.error or 'The graph was interrupted. For evaluation and training, give the team a "resume".'


def blocking_tool(run: Run) -> str | None:
    """The tool that stopped a run. Any tool that it was called within is blocked too, and starts earlier."""
    return next((call.tool for call in reversed(run.calls) if call.status == "blocked" and call.tool), None)


class Tally:
    def __init__(self, runs: Iterable[Run] = ()) -> None:
        self.runs = self.failed = self.unscored = 0
        self._scored, self._total = 0, 0.0
        self._floored, self._floor = 0, floor(())
        self._first_error = self._first_reward_error = ""
        self._answers: Counter[str] = Counter()
        self._cut: Counter[str] = Counter()
        self.blocked: Counter[str] = Counter()
        self._left_out: Counter[str] = Counter()
        self._first_call_error = ""
        for run in runs:
            self.add(run)

    def add(self, run: Run) -> None:
        self.runs += 1
        if run.status != "ok":
            self.failed += 1
            self._first_error = self._first_error or f"The first, {run.id[:8]}: {why_unfinished(run)}"
            if run.status == "blocked" and (tool := blocking_tool(run)):
                self.blocked[tool] += 1
        elif run.feedback and run.reward is None:
            self.unscored += 1
            if error := run.feedback[-1].error:
                self._first_reward_error = self._first_reward_error or f" The first, {run.id[:8]}: {error}"
        if run.reward is not None:
            self._scored += 1
            self._total += run.reward
            self._floor = floor((self._floor, run.reward))
        elif fault_of(run) in ("team", "blocked"):
            self._floored += 1
        for call in run.calls:
            self._answers[call.agent] += call.kind == "model"
            self._cut[call.agent] += call.finish_reason == "length"
            if (run.status, call.kind, call.status) == ("ok", "model", "failed"):
                self._left_out[call.agent] += 1
                self._first_call_error = self._first_call_error or f"The first, {run.id[:8]}: {call.error}"

    @property
    def mean_reward(self) -> float | None:
        """As in a verdict, a run that the team failed counts at the floor."""
        total = self._total + self._floored * self._floor
        return total / (self._scored + self._floored) if self._scored else None

    def problems(self) -> list[str]:
        found = []
        if self.failed:
            found.append(f"{self.failed} of {self.runs} runs failed. {self._first_error}")
        if self.blocked:
            counts = ", ".join(f"{tool} {count}" for tool, count in self.blocked.most_common())
            found.append(f"Runs that stopped at a tool that is not declared safe: {counts}.")
        if self.unscored:
            found.append(
                f"The reward gave no value for {self.unscored} of {self.runs} runs.{self._first_reward_error}"
            )
        return found

    def caught(self) -> list[str]:
        counts = ", ".join(f"{count} by {agent}" for agent, count in self._left_out.items())
        return [f"Calls failed in runs that went on: {counts}. {self._first_call_error}"] if counts else []

    def warn(self) -> None:
        for problem in (*self.problems(), *self.caught()):
            logger.warning("%s", problem)
        if cut := [
            f"{count} of {self._answers[agent]} from {agent}" for agent, count in self._cut.items() if count
        ]:
            logger.warning("Answers were cut off at max_tokens: %s.", ", ".join(cut))
