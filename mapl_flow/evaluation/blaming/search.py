"""Which replays to make next for one bad run, and what those so far show. Nothing here calls a model.

A call's gain is the mean reward when it is answered again, less that of a control in which it stays. Both
sides draw its dependents again, and the agent's later calls, so a teammate's luck is on both.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

from mapl_flow.core.failures import floor
from mapl_flow.core.grouping import grouped
from mapl_flow.core.lineage import descendants, in_causal_order
from mapl_flow.core.records import Call, Run
from mapl_flow.core.stats import evidence_of_gain
from mapl_flow.evaluation.counterfactual.trials import FAILED

# How often somebody may be blamed in a run where no call has a gain.
_RISK = 0.05
# As shares of the reward's scale: the least gain that is blamed, and the least that is looked for.
_LEAST_GAIN, _WORTH_A_LOOK = 0.1, 0.25
# Gains within this share of the largest are equal. Then the earliest call is the cause.
_TIE = 0.1
# In standard errors: how far a gain may be above its estimate.
_DOUBT = 1.5
_DRAWN = ("model", "choice")


@dataclass(frozen=True)
class Arm:
    """A kind of replay: the ids of the calls that are answered again, and whose answers the expert gives."""

    redrawn: frozenset[str]
    expert_for: str | None = None


class Draw(NamedTuple):
    arm: Arm
    number: int


@dataclass(frozen=True)
class Lead:
    """Some calls of one agent, from `start` up to `end` among its own. One with a gain is cut in two."""

    agent: str
    start: int
    end: int
    changed: Arm
    control: Arm


def _arms_of(leads: list[Lead]) -> list[Arm]:
    return list(dict.fromkeys(arm for lead in leads for arm in (lead.changed, lead.control)))


class Search:
    """What it asks for depends only on the values that it was given.

    `scale` is the span of the reward, and `lowest` the least that it gave a logged run. A kind of replay is
    drawn `samples` times, or up to `most` in doubt. `is_compared` says that 0 is the value of the run itself.
    """

    def __init__(
        self,
        run: Run,
        samples: int,
        scale: float,
        *,
        has_expert: bool,
        most: int = 60,
        lowest: float = 0,
        is_compared: bool = False,
    ) -> None:
        self.run, self._samples, self._scale, self._has_expert = run, samples, scale, has_expert
        self._most, self._lowest = max(most, samples), lowest
        # To lose less often than the control does is not to mend the run.
        self._least_mean = 0 if is_compared else -math.inf
        answers = [c for c in in_causal_order(run.calls) if c.kind in _DRAWN and c.status in ("ok", "failed")]
        self._rank = {call.id: rank for rank, call in enumerate(answers)}
        self._calls = grouped((call.agent, call) for call in answers)
        self.leads = [self._lead(agent, 0, len(own)) for agent, own in self._calls.items()]
        # None is a replay that has no value, through no fault of the team's.
        self.values: dict[Arm, list[float | None]] = defaultdict(list)

    def wanted(self) -> list[Draw]:
        """The next replays, or none if the search is over. Their values go into `values`, in this order."""
        self.leads = [part for lead in self.leads for part in self._cut(lead)]
        if first := self._up_to(self.leads, self._samples):
            return first
        leader = self.culprit()
        if not (rivals := [lead for lead in self.leads if self._is_in_doubt(lead, leader)]):
            return []
        rival = max(rivals, key=lambda lead: self.gain(lead) + self._doubt(lead))
        both = [rival, leader] if leader and self._is_sure(rival) else [rival]
        return self._up_to(both, self._draws(rival) + self._samples)

    def culprit(self) -> Lead | None:
        sure = [lead for lead in self.leads if self._is_sure(lead)]
        best = max(map(self.gain, sure), default=0.0)
        equal = (lead for lead in sure if self.gain(lead) >= best * (1 - _TIE))
        return min(equal, key=lambda lead: self._rank[self.call_of(lead).id], default=None)

    def arms(self) -> list[Arm]:
        """The kinds of replay that it compares at present."""
        return _arms_of(self.leads)

    def arm_of(self, agent: str) -> Arm:
        """The replay in which all of the agent's calls are answered again."""
        return self._arm(agent, 0, 0)

    def call_of(self, lead: Lead) -> Call:
        return self._calls[lead.agent][lead.start]

    def gain(self, lead: Lead) -> float:
        changed, control = self.known(lead.changed), self.known(lead.control)
        if not (changed and control):
            return 0.0
        return max(fmean(changed), self._least_mean) - max(fmean(control), self._least_mean)

    def gains(self) -> dict[str, float]:
        by_agent = grouped((lead.agent, self.gain(lead)) for lead in self.leads)
        return {agent: sum(own) for agent, own in by_agent.items()}

    def known(self, arm: Arm) -> list[float]:
        low = self._span()[0] if FAILED in self.values[arm] else FAILED
        return [max(value, low) for value in self.values[arm] if value is not None]

    @property
    def has_gaps(self) -> bool:
        """Whether so many replays have no value that they could hide a gain, or an earlier culprit."""
        if leader := self.culprit():
            rank = self._rank[self.call_of(leader).id]
            return any(
                self._is_missing(one) and self._rank[self.call_of(one).id] < rank for one in self.leads
            )
        return any(own.count(None) > len(own) / 10 for own in self.values.values())

    def _lead(self, agent: str, start: int, end: int) -> Lead:
        return Lead(agent, start, end, self._arm(agent, start, start), self._arm(agent, end - 1, end))

    def _arm(self, agent: str, after: int, first: int) -> Arm:
        """The agent's calls from `first` on, and whatever depends on those from `after` on."""
        own = self._calls[agent]
        dependents = descendants(self.run.calls, {call.id for call in own[after:]}) & self._drawn
        is_experts = self._has_expert and any(call.kind == "model" for call in own[first:])
        return Arm(frozenset(dependents | {call.id for call in own[first:]}), agent if is_experts else None)

    @cached_property
    def _drawn(self) -> set[str]:
        return {call.id for call in self.run.calls if call.kind in _DRAWN}

    def _cut(self, lead: Lead) -> Iterator[Lead]:
        """Between an agent's calls lie its teammates', so only a single call's gain is surely its own."""
        if lead.end - lead.start > 1 and self.gain(lead) >= self._worth_a_look():
            middle = (lead.start + lead.end) // 2
            yield from self._cut(self._lead(lead.agent, lead.start, middle))
            yield from self._cut(self._lead(lead.agent, middle, lead.end))
        else:
            yield lead

    def _up_to(self, leads: list[Lead], draws: int) -> list[Draw]:
        return [
            Draw(arm, number) for arm in _arms_of(leads) for number in range(len(self.values[arm]), draws)
        ]

    def _draws(self, lead: Lead) -> int:
        return min(len(self.values[lead.changed]), len(self.values[lead.control]))

    def _span(self) -> tuple[float, float]:
        seen = {value for own in self.values.values() for value in own if value is not None}
        scored = seen - {FAILED}
        low = floor([*scored, self._lowest]) if FAILED in seen else min(scored, default=0.0)
        return low, max(scored, default=low)

    def _shares(self, arm: Arm) -> list[float]:
        """Its values, from 0 for this run's lowest to 1 for its highest."""
        low, high = self._span()
        return [(value - low) / ((high - low) or 1) for value in self.known(arm)]

    def _width(self) -> float:
        low, high = self._span()
        return (high - low) or self._scale

    def _worth_a_look(self) -> float:
        return max(_WORTH_A_LOOK * self._width(), _LEAST_GAIN * self._scale)

    def _is_sure(self, lead: Lead) -> bool:
        return (
            lead.end - lead.start == 1
            and self.gain(lead) >= _LEAST_GAIN * self._scale
            # Each call is one more chance to be wrong.
            and evidence_of_gain(self._shares(lead.changed), self._shares(lead.control))
            >= len(self._rank) / _RISK
        )

    def _doubt(self, lead: Lead) -> float:
        """Half a pass and half a fail are added to each side, so that equal values leave some."""
        variance = 0.0
        for shares in map(self._shares, (lead.changed, lead.control)):
            mean, square = ((sum(share**n for share in shares) + 0.5) / (len(shares) + 1) for n in (1, 2))
            variance += (square - mean**2) / len(shares)
        return _DOUBT * self._width() * math.sqrt(variance)

    def _is_missing(self, lead: Lead) -> bool:
        return any(2 * len(self.known(arm)) < len(self.values[arm]) for arm in (lead.changed, lead.control))

    def _is_in_doubt(self, lead: Lead, leader: Lead | None) -> bool:
        if lead == leader or self._draws(lead) >= self._most or self._is_missing(lead):
            return False
        if not leader:
            return self.gain(lead) + self._doubt(lead) >= self._worth_a_look()
        gap = self.gain(leader) - self.gain(lead)
        is_tie = self._is_sure(lead) and abs(gap) <= _TIE * self.gain(leader)
        return gap <= self._doubt(lead) and not is_tie
