"""The scale of a person's rating: the one that came with it, or else the one that its source seems to use."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

from mapl_flow.core.errors import InputError, finite
from mapl_flow.core.grouping import grouped
from mapl_flow.core.records import STARS, THUMB, USUAL_SCALES, Feedback, Run, Scale, fitting_scale

# So many ratings that keep to a scale are not one user's low marks on a wider one.
_TELLING = 10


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


class Span(NamedTuple):
    """Of one name's ratings that came with no scale."""

    low: float
    high: float
    ratings: int


class Scales:
    """For ratings that came with no scale.

    Names may be an app's users, who rate once or twice each, and then a lone 1 is one star. So all names
    share one scale, but for those whose ratings show that they have their own.
    """

    def __init__(self, spans: Mapping[str | None, Span]) -> None:
        above = {top: [one for one in spans.values() if one.high > top] for _, top in USUAL_SCALES}
        own = {name: scale for name, span in spans.items() if (scale := _own_scale(span, above))}
        rest = [span for name, span in spans.items() if name not in own or not above[own[name][1]]]
        ends = [end for span in rest for end in (span.low, span.high)]
        self._own, self._shared = own, fitting_scale(min(ends, default=0), max(ends, default=0))

    @classmethod
    def of(cls, ratings: Iterable[Feedback]) -> Self:
        given = grouped((one.name, one.value or 0.0) for one in ratings if lacks_scale(one))
        return cls({name: Span(min(values), max(values), len(values)) for name, values in given.items()})

    def apply(self, run: Run) -> Run:
        """The run, with a scale on each rating by a person."""
        if not any(map(lacks_scale, run.feedback)):
            return run
        return replace(run, feedback=tuple(map(self._scaled, run.feedback)))

    def _scaled(self, given: Feedback) -> Feedback:
        if not lacks_scale(given) or (value := given.value) is None:
            return given
        # One that has been replaced, or has come since the spans were read, may be off its name's scale.
        likely = (self._own.get(given.name, self._shared), self._shared, fitting_scale(value, value))
        return replace(given, scale=next(one for one in likely if one[0] <= value <= one[1]))


def _own_scale(span: Span, above: Mapping[float, Sequence[Span]]) -> Scale | None:
    """A usual scale, if the ratings are not as likely to be low marks on another name's wider one."""
    low, high = scale = fitting_scale(span.low, span.high)
    if scale not in USUAL_SCALES:
        return None
    wider = above[high]
    # No star is below 1.
    are_stars = all(STARS[0] <= one.low and one.high <= STARS[1] for one in wider)
    if span.high <= 0:
        return scale if are_stars and any(one.high >= 4 for one in wider) else None
    if span.high < high or span.low >= (low + high) / 2:
        return None
    return scale if span.ratings >= _TELLING or (len(wider) < 2 if scale == STARS else are_stars) else None


def place_on_scale(given: Feedback) -> float | None:
    """From 0 to 1. A reward with no scale keeps its value."""
    low, high = given.scale or THUMB
    return None if given.value is None else (given.value - low) / (high - low)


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
    return replace(given, value=place_on_scale(given), scale=THUMB)
