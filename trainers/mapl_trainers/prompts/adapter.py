"""What GEPA asks of a system: to score a candidate, to pick a text of it, and to propose a better one."""

import logging
from collections import Counter
from collections.abc import Collection, Sequence
from statistics import fmean
from typing import Any

from gepa.core.adapter import EvaluationBatch

from mapl_flow import InputError, Training
from mapl_flow.core.answers import answers_in
from mapl_flow.core.errors import suggest
from mapl_flow.core.redaction import Cleaner
from mapl_trainers.prompts.bench import Bench
from mapl_trainers.prompts.candidates import (
    EXAMPLES,
    INSTRUCTIONS,
    Candidate,
    component,
    examples_of,
    examples_text,
    starting_candidate,
)
from mapl_trainers.prompts.examples import more_examples
from mapl_trainers.prompts.faults import Faults
from mapl_trainers.prompts.items import Item, Split
from mapl_trainers.prompts.reflection import Reflector

logger = logging.getLogger(__name__)

# The steps in a row without a gain that end the search.
_PATIENCE = 3
# With no more than this share of bad runs in its batch, a step without a gain counts twice.
_FEW_BAD = 0.1


class Adapter:
    """The proposal is made where the text is picked, as GEPA would swallow a cap's error anywhere later."""

    def __init__(
        self,
        bench: Bench,
        split: Split,
        training: Training,
        reflector: Reflector | None,
        only: Collection[str],
        examples: int,
        steps: int,
    ) -> None:
        self._bench, self._training, self._reflector = bench, training, reflector
        self._most_examples, self._most_steps = examples, steps
        self._faults = Faults(bench, reflector.expert if reflector else None)
        self._kinds = [INSTRUCTIONS] * bool(reflector) + [EXAMPLES] * bool(examples)
        runs = [one.replay for one in bench.roots(split.choose)] + [
            one.root for one in split.learn if one.root
        ]
        spoke = list(dict.fromkeys(call.agent for run in runs for call in answers_in(run)))
        if not spoke:
            raise InputError("No agent answered in these runs.")
        for name in set(only) - set(spoke):
            raise InputError(f'No agent "{name}" answered in these runs. {suggest(name, spoke)}')
        self._agents = list(only) or spoke
        self.start = bench.start = starting_candidate(self._agents, training.team)
        self._proposal: Candidate = {}
        self._agent: str | None = None
        # By component: how often a change to it has not helped.
        self._misses: Counter[str] = Counter()
        self._is_nearly_done = False
        self._best, self._idle = -float("inf"), 0

    def evaluate(
        self, batch: list[Item], candidate: Candidate, capture_traces: bool = False
    ) -> EvaluationBatch[Item, None]:
        """A run that has no value counts as the starting version's does."""
        pairs = zip(self._bench.run(candidate, batch), self._bench.roots(batch), strict=True)
        values = [next((one.value for one in both if one.value is not None), 0.0) for both in pairs]
        return EvaluationBatch([None] * len(batch), list(map(self._bench.number, values)), list(batch))

    def components_to_change(
        self, _state: Any, batch: list[Item], _scores: Any, _index: int, candidate: Candidate
    ) -> list[str]:
        self._proposal, (bad, good) = {}, self._bench.sides(candidate, batch)
        self._is_nearly_done = len(bad) <= _FEW_BAD * len(batch)
        if not bad:
            return []
        lessons = self._faults.lessons(candidate, self._agent, bad, good) if self._agent else []
        # Once an agent is mended, the runs that are still bad are another's.
        if not (self._agent and any(one.better for one in lessons)):
            self._agent = self._most_at_fault(candidate, bad)
            lessons = self._faults.lessons(candidate, self._agent, bad, good)
        if not lessons:
            return []
        agent = self._agent
        kind = min(self._kinds, key=lambda kind: self._misses[component(agent, kind)])
        name, clean = component(agent, kind), Cleaner(self._bench.redact).of(self._training.team.name)
        if self._reflector and kind == INSTRUCTIONS:
            text = self._reflector.instructions(self._training.steps, candidate[name], lessons, clean)
        else:
            text = examples_text(
                more_examples(examples_of(candidate, agent), lessons, self._most_examples, clean)
            )
        self._proposal = {name: text}
        return [name]

    def make_reflective_dataset(self, *_: Any) -> dict[str, list[Any]]:
        return {}

    def propose_new_texts(self, candidate: Candidate, *_: Any) -> Candidate:
        return {name: text for name, text in self._proposal.items() if text != candidate[name]}

    def is_over(self, state: Any) -> bool:
        """GEPA asks before each step, so this is also where the one before is reported."""
        best = max(fmean(scores.values()) for scores in state.prog_candidate_val_subscores)
        has_gained, self._best, step = best > self._best, best, state.i + 1
        self._idle = 0 if has_gained else self._idle + 1 + self._is_nearly_done
        tried = next(iter(self._proposal), None)
        if step and not has_gained:
            self._misses.update(self._proposal.keys())
            # Once each kind of change has missed, blame is asked again.
            if (
                not tried
                or len({self._misses[component(self._agent or "", kind)] for kind in self._kinds}) == 1
            ):
                self._agent = None
        if step:
            self._training.report(step, {"best": best, "candidates": len(state.program_candidates)})
        if self._training.shows_progress:
            what = f"{tried} {'helped' if has_gained else 'did not help'}" if tried else "nothing to mend"
            logger.info(
                "%s. Best on the tasks for choosing: %.3f",
                f"Step {step}: {what}" if step else "Starting",
                best,
            )
        return step >= self._most_steps or self._idle >= _PATIENCE or self._training.take_stop()

    def _most_at_fault(self, candidate: Candidate, bad: Sequence[Item]) -> str:
        """Headroom counts for less with each change that has missed. With none, the agents take turns."""
        headroom = self._faults.headroom(candidate, bad) if len(self._agents) > 1 else Counter()

        def worth(agent: str) -> tuple[float, int]:
            misses = sum(self._misses[component(agent, kind)] for kind in self._kinds)
            return max(headroom[agent], 0) / (1 + misses), -misses

        return max(self._agents, key=worth)
