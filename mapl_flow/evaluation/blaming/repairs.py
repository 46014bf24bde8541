"""The answer that mends a bad run. Agents learn from it, so one that may have been lucky is tried again."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import cast

from langchain_core.messages import AIMessage, convert_to_messages

from mapl_flow.core.answers import as_message, said
from mapl_flow.core.records import Call, Run
from mapl_flow.evaluation.blaming.findings import repair_among
from mapl_flow.evaluation.blaming.search import Arm, Draw, Search
from mapl_flow.store import Store

_MOST_ANSWERS, _REPLAYS_OF_EACH = 3, 4


@dataclass(frozen=True)
class Check(Arm):
    """The culprit's control, with a new answer in its call. `answer` is the hash of that."""

    answer: str = ""


class Repairs:
    """The new answers of the culprit's best replays. `replays` has the id of each draw's."""

    def __init__(self, search: Search, replays: Mapping[Draw, str], store: Store) -> None:
        self.values: dict[Arm, list[float | None]] = defaultdict(list)
        self._answers: dict[Arm, tuple[Run, Call]] = {}
        if not (lead := search.culprit()):
            return
        self._wrong, scores = search.call_of(lead), search.known(lead.changed)
        # A repair must come at least halfway from the control to the best.
        self._lowest = min(*scores, *search.known(lead.control))
        self._bar = (fmean(search.known(lead.control)) + max(scores)) / 2
        values = enumerate(search.values[lead.changed])
        best = store.by_id(replays[Draw(lead.changed, i)] for i, value in values if value == max(scores))
        left = dict(best)
        while len(self._answers) < _MOST_ANSWERS and (one := repair_among([*left.values()], self._wrong)):
            self._answers.setdefault(Check(lead.control.redrawn, lead.changed.expert_for, said(one[1])), one)
            del left[one[0].id]
        # Luck takes teammates, new answers that did not all work, and none that worked twice.
        self._is_in_doubt = (
            bool(lead.control.redrawn)
            and self._wrong.kind == "model"
            and min(scores) < self._bar
            and len(best) - len(left) == len(self._answers)
        )

    def wanted(self) -> list[Draw]:
        untried = None if self.chosen() else next((c for c in self._answers if not self.values[c]), None)
        return [Draw(untried, number) for number in range(_REPLAYS_OF_EACH)] if untried else []

    def chosen(self) -> tuple[Run, Call] | None:
        """The repair, after the replay that shows it."""
        return next((one for check, one in self._answers.items() if self._holds(check)), None)

    def answer_in(self, check: Check) -> dict[str, str | AIMessage]:
        _, call = self._answers[check]
        answer = convert_to_messages([as_message(call)])[0] if call.tool_calls else call.output
        return {self._wrong.id: cast(str | AIMessage, answer)}

    def _holds(self, check: Arm) -> bool:
        known = [max(value, self._lowest) for value in self.values[check] if value is not None]
        return not self._is_in_doubt or (bool(known) and fmean(known) >= self._bar)
