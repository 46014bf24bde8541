"""The scale of a person's rating: the one that came with it, or else the one that its source seems to use."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from mapl_flow.core.errors import InputError, finite
from mapl_flow.core.records import THUMB, USUAL_SCALES, Feedback, Run, Scale, fitting_scale


def checked_scale(value: float, scale: Any) -> Scale | None:
    if scale is None:
        return None
    if not (isinstance(scale, list | tuple) and len(scale) == 2):
        raise InputError(f"A scale is its lowest and highest value, such as (1, 5), and not {scale!r:.60}.")
    low, high = (finite(end, "The end of a scale") for end in scale)
    if low >= high:
        raise InputError(f"A scale goes from its lowest value to its highest, and not {low:g} to {high:g}.")
    if not low <= value <= high:
        raise InputError(f"The reward {value:g} is not on the scale from {low:g} to {high:g}.")
    return low, high


def typed_scale(text: str) -> Scale:
    if not (ends := re.fullmatch(r"\s*(-?\d+(?:\.\d+)?) *(?:\.\.|to|-) *(-?\d+(?:\.\d+)?)\s*", text)):
        raise InputError(f'A scale is written as 1..5, and not as "{text:.60}".')
    return float(ends[1]), float(ends[2])


def lacks_scale(given: Feedback) -> bool:
    return given.source == "person" and given.scale is None and given.value is not None


class Scales:
    """For ratings that came with no scale. `spans` has the lowest and highest of those, by their name.

    Each name has its own scale. But the names may be an app's users, who rate once or twice each. So a name
    is read on the scale that more names use than any other, if its ratings fit that.
    """

    def __init__(self, spans: Mapping[str | None, Scale]) -> None:
        self._by_name = {name: fitting_scale(*span) for name, span in spans.items()}
        uses = Counter(own if own in USUAL_SCALES else None for own in self._by_name.values()).most_common(2)
        if uses and (len(uses) == 1 or uses[0][1] > uses[1][1]):
            ends = [end for span in spans.values() for end in span]
            low, high = common = uses[0][0] or fitting_scale(min(ends), max(ends))
            self._by_name |= {name: common for name, own in spans.items() if low <= own[0] and own[1] <= high}

    @classmethod
    def of(cls, ratings: Iterable[Feedback]) -> Self:
        spans: dict[str | None, Scale] = {}
        for one in ratings:
            if lacks_scale(one) and (value := one.value) is not None:
                low, high = spans.get(one.name, (value, value))
                spans[one.name] = min(low, value), max(high, value)
        return cls(spans)

    def apply(self, run: Run) -> Run:
        """The run, with a scale on each rating by a person."""
        if not any(map(lacks_scale, run.feedback)):
            return run
        return replace(run, feedback=tuple(map(self._scaled, run.feedback)))

    def _scaled(self, given: Feedback) -> Feedback:
        if not lacks_scale(given) or (value := given.value) is None:
            return given
        # One that has been replaced since may be off its name's scale.
        scale = self._by_name.get(given.name)
        fits = scale and scale[0] <= value <= scale[1]
        return replace(given, scale=scale if fits else fitting_scale(value, value))


def comparable(runs: Sequence[Run]) -> list[Run]:
    """Where people have rated on several scales, such as thumbs and stars, all ratings go from 0 to 1."""
    scales = Scales.of(one for run in runs for one in run.ratings)
    scaled = list(map(scales.apply, runs))
    if len({one.scale for run in scaled for one in run.ratings}) < 2:
        return scaled
    return [replace(run, feedback=tuple(map(_from_0_to_1, run.feedback))) for run in scaled]


def _from_0_to_1(given: Feedback) -> Feedback:
    if given.source != "person" or given.value is None or not given.scale:
        return given
    low, high = given.scale
    return replace(given, value=(given.value - low) / (high - low), scale=THUMB)
