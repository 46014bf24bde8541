"""A training's metrics as line charts, with a line for each agent."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from mapl_flow.server.pages.call_graph import COLOURS

WIDTH, HEIGHT = 360, 180
LEFT, RIGHT, TOP, BOTTOM = 46, 350, 10, 156
_MOST_POINTS = 300
_FIRST = ("reward", "loss", "accuracy")

Points = Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Line:
    """`agent` and `colour` are None for the whole team. A dot is (x, y, step, value)."""

    agent: str | None
    colour: int | None
    dots: list[tuple[float, float, float, float]]
    last: float


@dataclass(frozen=True)
class Chart:
    """A tick is its place and its text. A flat chart has had one value for several steps.

    `written` and `place` give the words for a value, and for where it is along the chart.
    """

    name: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    is_flat: bool
    written: Callable[[float], str]
    place: Callable[[float], str] = "Step {}".format


def charts(curves: Mapping[str, Points]) -> list[Chart]:
    """`loss/billing` is billing's line in the chart `loss`. But `reward/exact` is a metric of the reward."""
    grouped: dict[str, dict[str | None, Points]] = {}
    for name, given in curves.items():
        points = [
            (step, value) for step, value in given if isinstance(value, int | float) and abs(value) < 1e100
        ]
        family, _, agent = (name, "", "") if name.startswith("reward/") else name.partition("/")
        if points:
            grouped.setdefault(family, {})[agent or None] = points
    agents = dict.fromkeys(agent for lines in grouped.values() for agent in lines if agent)
    colours: dict[str | None, int] = {agent: i % COLOURS for i, agent in enumerate(agents)}

    def place(name: str) -> tuple[int, bool]:
        return _FIRST.index(name) if name in _FIRST else len(_FIRST), not any(grouped[name])

    return [_chart(name, grouped[name], colours) for name in sorted(grouped, key=place)]


def ticks(low: float, high: float, *, least: float = 0.0) -> list[float]:
    """Round numbers, of which the first and the last enclose the range."""
    if _is_same(low, high):
        low, high = (low - abs(low) / 2, high + abs(high) / 2) if abs(low) > 1e-100 else (0.0, 1.0)
    rough = (high - low) / 4
    unit = 10.0 ** math.floor(math.log10(rough))
    step = max(next(unit * size for size in (1, 2, 5, 10) if unit * size >= rough * 0.999), least)
    return [i * step for i in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)]


def _is_same(low: float, high: float) -> bool:
    """But for the rounding of a float32."""
    return math.isclose(low, high, rel_tol=2e-7, abs_tol=1e-100)


def over_time(
    name: str,
    given: Mapping[str, Points],
    colours: Mapping[str, int],
    moment: Callable[[float], str],
    span: tuple[float, float],
    *,
    is_share: bool,
) -> Chart:
    """A line for each version. A point's place is a time in seconds, within `span`."""
    chart = _chart(name, given, colours, span, (0.0, 1.0) if is_share else ())
    first, last = span
    shares = (0.1, 0.5, 0.9) if last > first else (0.5,)
    across = [(LEFT + (RIGHT - LEFT) * share, moment(first + (last - first) * share)) for share in shares]
    if is_share:
        heights = [(y, f"{float(words):.0%}") for y, words in chart.y_ticks]
        chart = replace(chart, y_ticks=heights, written="{:.0%}".format)
    return replace(chart, x_ticks=across, place=moment)


def _chart(
    name: str,
    given: Mapping[Any, Points],
    colours: Mapping[Any, int],
    with_steps: Sequence[float] = (),
    with_values: Sequence[float] = (),
) -> Chart:
    """It spans its points, and any steps and values that it is to be drawn with."""
    thinned = {agent: _thinned(points) for agent, points in given.items()}
    steps, values = zip(*(point for points in thinned.values() for point in points), strict=True)
    steps, values = (*steps, *with_steps), (*values, *with_values)
    first, last, heights = min(steps), max(steps), ticks(min(values), max(values))
    # As many digits as tell two ticks apart.
    digits = max(math.ceil(math.log10(max(map(abs, heights)) / (heights[1] - heights[0]))) + 1, 3)

    def x(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * ((step - first) / (last - first) if last > first else 0.5), 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - heights[0]) / (heights[-1] - heights[0]), 1)

    lines = [
        Line(agent, colours.get(agent), [(x(s), y(v), s, v) for s, v in points], given[agent][-1][1])
        for agent, points in thinned.items()
    ]
    is_flat = last - first >= 2 and _is_same(min(values), max(values))
    across = [(x(step), f"{step:,.0f}") for step in ticks(first, last, least=1) if first <= step <= last]
    return Chart(
        name,
        lines,
        across,
        [(y(value), f"{value:.{max(digits, 4)}g}") for value in heights],
        is_flat,
        f"{{:.{digits}g}}".format,
    )


def _thinned(points: Points) -> Points:
    size = math.ceil(len(points) / _MOST_POINTS)
    stretches = (points[start : start + size] for start in range(0, len(points), size))
    return [(own[-1][0], fmean(value for _, value in own)) for own in stretches]
