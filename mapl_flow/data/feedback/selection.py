"""Which logged answers are good and which are bad, by thumbs, rewards, credit or preferences."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, field_validator

from mapl_flow.core.answers import answers_in, asked, corrected_calls, said
from mapl_flow.core.errors import InputError
from mapl_flow.core.failures import fault_of, outages
from mapl_flow.core.records import PARTIAL_PROMPTS, THUMB, Call, Feedback, Run, Scale
from mapl_flow.core.scales import Scales, lacks_scale
from mapl_flow.core.sources import Edits, best_source, latest_from, source_of
from mapl_flow.core.tally import counted
from mapl_flow.data.feedback.corrections import without_stale_corrections
from mapl_flow.data.feedback.logs import Logs, in_preferences, latest_preferences

Signal = Literal["thumb", "reward", "credit", "preference", "all"]

_PERSON = "person"


class Selection(BaseModel):
    """The settings of whatever takes agents' answers from logs."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    agent: tuple[str, ...] = ()
    """Only this agent. Can be repeated."""
    select: Signal | None = None
    """What tells good answers from bad: people's ratings, a reward, each agent's credit, or preferences.
    "all" takes every answer that is not marked bad. By default people's ratings, if there are any.
    """
    threshold: float | None = None
    """An answer is good from this value up, and bad below it."""
    reward_source: str | None = None
    """Whose rewards to go by: person, or a reward's name."""

    @field_validator("agent", mode="before")
    @classmethod
    def _one_or_several(cls, given: Any) -> Any:
        return (given,) if isinstance(given, str) else given or ()


def wants_scores(selection: Selection, runs: Iterable[Run]) -> bool:
    """Whether a reward would be the signal, so that it is worth scoring the runs that have none."""
    if selection.select or selection.reward_source:
        return selection.select in (None, "reward") and selection.reward_source != _PERSON
    agents = (None, *selection.agent)
    given = (f for run in runs if run.status == "ok" for f in run.feedback)
    return not any(f.source == _PERSON and (not selection.agent or f.agent in agents) for f in given)


@dataclass(frozen=True)
class Rated:
    run: Run
    call: Call
    good: bool
    by_person: bool = False


@dataclass
class _Scale:
    """The values that one source has given."""

    runs: int = 0
    count: int = 0
    total: float = 0.0
    low: float = math.inf
    high: float = -math.inf
    pass_or_fail: bool = True

    def add(self, values: list[float]) -> None:
        self.runs, self.count, self.total = self.runs + 1, self.count + len(values), self.total + sum(values)
        self.low, self.high = min(self.low, *values), max(self.high, *values)
        self.pass_or_fail &= set(values) <= {-1, 0, 1}

    def middle(self) -> float:
        """For a reward that comes with no scale."""
        if self.pass_or_fail:
            return 0.0 if self.low < 0 else 0.5
        return 0.0 if self.low == self.high else self.total / self.count


class Selector:
    """Reads the runs once without their calls, to choose its signal. One signal rates every answer.

    Whatever the signal, a correction is good, and the answer that it corrects is bad. No answer that a
    person rated down is good, and a model's correction makes none bad that a person rated up. `students` are
    models whose answers are not taken on trust.
    """

    def __init__(self, logs: Logs, selection: Selection, students: Collection[str] = ()) -> None:
        self._students = students
        self._logs, self._agents, self._threshold = logs, selection.agent, selection.threshold
        self._scales: dict[str, _Scale] = defaultdict(_Scale)
        self._rivals: dict[str, list[tuple[str, int]]] = defaultdict(list)
        edits, preferred = Edits(preferences=logs.preferences), in_preferences(logs.preferences)
        compared: set[str] = set()
        credits: Counter[tuple[str, str, str]] = Counter()
        corrected = self._partial = 0
        unscaled: list[Feedback] = []
        self._given_scales: dict[str, set[Scale | None]] = defaultdict(set)
        for run in (run for run in logs.for_rules() if run.status == "ok"):
            given: dict[str, list[float]] = defaultdict(list)
            latest = {(source_of(f), f.agent): f for f in run.feedback if f.value is not None}
            for (source, agent), one in latest.items():
                if agent is None or self.takes(agent):
                    given[source].append(one.value or 0.0)
                    self._given_scales[source].add(one.scale)
            unscaled += filter(lacks_scale, run.ratings)
            for source, values in given.items():
                self._scales[source].add(values)
            credits.update({(c.rule, c.baseline, c.reward) for c in run.credits if self.takes(c.agent)})
            self._partial += PARTIAL_PROMPTS in run.tags
            compared |= {run.id} & preferred
            edits.add(run)
            corrected += any(one.source == _PERSON and self.takes(one.agent) for one in run.corrections)
        self._compared_by_people = in_preferences([p for p in logs.preferences if p.source == _PERSON])
        self._guessed = Scales.of(unscaled)
        outdated = edits.outdated(selection.reward_source)
        for preference in latest_preferences(logs.preferences):
            if source_of(preference) not in outdated:
                self._rivals[preference.winner].append((preference.loser, 1))
                self._rivals[preference.loser].append((preference.winner, -1))
        for name in outdated:
            self._scales.pop(name, None)
        credits = Counter({key: count for key, count in credits.items() if key[-1] not in outdated})
        self._credit = max(credits, key=credits.__getitem__, default=None)
        self.source = self._choose_source(selection)
        # How many runs each signal could rate.
        self.covers: dict[Signal, int] = {
            "thumb": self._scales[_PERSON].runs if _PERSON in self._scales else 0,
            "reward": self._scales[self.source].runs if self.source else 0,
            "credit": max(credits.values(), default=0),
            "preference": len(compared & self._rivals.keys()),
        }
        self.signal = self._choose_signal(selection, corrected=bool(corrected))
        if self.signal == "thumb":
            self.source = _PERSON

    def takes(self, agent: str) -> bool:
        return not self._agents or agent in self._agents

    def _choose_source(self, selection: Selection) -> str:
        def worth(name: str) -> tuple[bool, int]:
            return name != _PERSON, self._scales[name].runs

        best = best_source(self._scales, selection.reward_source, worth, warn=False)
        return best if best != _PERSON or selection.select == "reward" else ""

    def _choose_signal(self, selection: Selection, *, corrected: bool) -> Signal:
        if selection.select in ("preference", "all") and self._threshold is not None:
            raise InputError(f"--select {selection.select} has no values to set a --threshold on.")
        if selection.select:
            return selection.select
        if selection.reward_source:
            return "thumb" if selection.reward_source == _PERSON else "reward"
        widest = "thumb" if self.covers["thumb"] else max(self.covers, key=self.covers.__getitem__)
        # With no feedback at all, the logs are examples to follow.
        return widest if self.covers[widest] else "thumb" if corrected else "all"

    def explain(self) -> str:
        """What counts as good, and which other signals there are."""
        others = [f"{s} ({counted(n, 'run')})" for s, n in self.covers.items() if n and s != self.signal]
        more = f" --select could also be: {', '.join(others)}." * bool(others)
        if self._partial:
            more += f" Left out, as their traces lack part of a prompt: {counted(self._partial, 'run')}."
        if self.signal == "all":
            return (
                f"Every answer counts as good, unless a thumb, a preference or a failed test says not.{more}"
            )
        if not self.covers[self.signal]:
            return f"No run has a {self.signal}, so only corrections count.{more}"
        if self.signal == "preference":
            return f"A preferred answer counts as good, and the other as bad.{more}"
        what = {"thumb": "A person's rating", "credit": "A credit"}.get(
            self.signal, f'A reward from "{self.source}"'
        )
        return f"{what} {self._edge()} counts as good, and one below it as bad.{more}"

    def _edge(self) -> str:
        if self._threshold is not None:
            return f"of {self._threshold:g} or more"
        if self.signal == "credit":
            return "above 0"
        scales = sorted(filter(None, self._given_scales[self.source]))
        if not scales:
            return f"above {self._scales[self.source].middle():.3g}"
        if len(scales) == 1:
            return f"above {sum(scales[0]) / 2:.3g}"
        return f"above the middle of its scale ({', '.join(f'{a:g} to {b:g}' for a, b in scales[:5])})"

    def rated(self) -> Iterator[Rated]:
        for run in self._logs.read(True):
            yield from self.rate(run)

    def rate(self, run: Run) -> Iterator[Rated]:
        """A whole run's answers that are good or bad. One that was blocked has only its corrections."""
        if PARTIAL_PROMPTS in run.tags:
            return
        run = without_stale_corrections(self._guessed.apply(run))
        corrected = corrected_calls(run)
        by_people = {one.call for one in run.corrections if one.source == _PERSON}
        wins = self._wins(run) if self.signal in ("preference", "all") else Counter()
        for call in (call for call in answers_in(run) if self.takes(call.agent)):
            if call.id in corrected:
                yield Rated(run, corrected[call.id], good=True, by_person=call.id in by_people)
                yield Rated(run, call, good=False, by_person=call.id in by_people)
            # A replay's copy of a logged answer is rated in its own run.
            elif call.answered_by != "log" and (sign := self._sign(run, call, wins)):
                agrees = self._mark(run, call, _PERSON) == (1 if sign > 0 else -1)
                yield Rated(
                    run,
                    call,
                    good=sign > 0,
                    by_person=agrees or (self.signal == "preference" and run.id in self._compared_by_people),
                )

    def _sign(self, run: Run, call: Call, wins: Counter[str]) -> int:
        if (fault := fault_of(run)) not in (None, "team"):
            return 0
        sign = self._by_signal(run, call, wins)
        if fault:
            is_at_floor = self.signal == "reward" and self.covers["reward"] > 0
            return -(is_at_floor or sign < 0 or self._mark(run, call, _PERSON) == -1)
        # The run may be bad only for the answer that a provider did not give.
        is_excused = sign < 0 and outages(run) and not any(one.agent == call.agent for one in run.feedback)
        return 0 if is_excused else sign

    def _by_signal(self, run: Run, call: Call, wins: Counter[str]) -> int:
        if self.signal == "all":
            return self._unless_marked(run, call, wins[call.id])
        sign = wins[call.id] if self.signal == "preference" else self._by_value(run, call)
        return 0 if sign > 0 and self.source != _PERSON and self._mark(run, call, _PERSON) == -1 else sign

    def _unless_marked(self, run: Run, call: Call, wins: int) -> int:
        sources = [
            source for source, scale in self._scales.items() if source == _PERSON or scale.pass_or_fail
        ]
        marks = [mark for source in sources if (mark := self._mark(run, call, source)) is not None]
        return min([*marks, *filter(None, [wins])], default=int(call.model not in self._students))

    def _mark(self, run: Run, call: Call, source: str) -> int | None:
        if not (given := _given(run, source, call.agent)):
            return None
        return given.side() if given.scale else _compare(given.value or 0.0, self._scales[source].middle())

    def _by_value(self, run: Run, call: Call) -> int:
        if self.signal == "credit":
            own = (c for c in reversed(run.credits) if (c.rule, c.baseline, c.reward) == self._credit)
            number = next((credit.value for credit in own if credit.agent == call.agent), None)
            if self._threshold is None:
                return _compare(number or 0.0, 0.0)
        else:
            given = _given(run, self.source, call.agent)
            # A threshold that is meant for stars says nothing of a thumb.
            is_thumb = given and given.scale == THUMB and len(self._given_scales[self.source]) > 1
            if self._threshold is None or is_thumb:
                return self._mark(run, call, self.source) or 0
            number = given.value if given else None
        return 0 if number is None else 1 if number >= self._threshold else -1

    def _wins(self, run: Run) -> Counter[str]:
        """By call: comparisons won less those lost. An answer that both runs share decided nothing."""
        wins: Counter[str] = Counter()
        rivals = self._rivals.get(run.id, ())
        whole = self._logs.whole(rival for rival, _ in rivals) if rivals else {}
        for rival, outcome in rivals:
            shared = {(asked(call), said(call)) for call in answers_in(whole[rival])}
            for call in answers_in(run):
                wins[call.id] += outcome * ((asked(call), said(call)) not in shared)
        return wins


def value(run: Run, source: str, agent: str) -> float | None:
    """A source's reward for the agent alone, or else for the team."""
    given = _given(run, source, agent)
    return given.value if given else None


def _given(run: Run, source: str, agent: str) -> Feedback | None:
    return latest_from(run, source, agent) or latest_from(run, source)


def _compare(given: float, middle: float) -> int:
    return (given > middle) - (given < middle)
