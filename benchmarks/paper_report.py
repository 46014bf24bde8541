"""The table and the plot of paper.py."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from statistics import fmean

from mapl_flow.core.stats import Interval, interval, student

BASELINE, ORACLE, START = "parallel", "magrpo", "sft"


@dataclass(frozen=True)
class Result:
    """One method with one seed. `scores` has each task's reward, headline metric and share cut off."""

    minutes: float
    scores: Mapping[str, Sequence[float]]


Results = Mapping[str, Sequence[Result]]


def per_task(seeds: Sequence[Result], column: int = 0) -> dict[str, float]:
    """Seeds are averaged within a task, so an interval is over tasks and says nothing of other seeds."""
    tasks = sorted(set.intersection(*(set(result.scores) for result in seeds)))
    return {task: fmean(result.scores[task][column] for result in seeds) for task in tasks}


def gains(seeds: Sequence[Result], others: Sequence[Result], column: int = 0) -> list[float]:
    theirs = per_task(others, column)
    return [value - theirs[task] for task, value in per_task(seeds, column).items() if task in theirs]


def spread(
    values: Sequence[float], ends: Callable[[Sequence[float]], Interval | None] = student
) -> tuple[float, float, float]:
    low, high = ends(values) or (values[0], values[0])
    return low, fmean(values), high


def _shown(values: Sequence[float], sign: str = "") -> str:
    low, mean, high = spread(values)
    return f"{mean:{sign}.3f} ({low:{sign}.3f} to {high:{sign}.3f})"


def table(results: Results, headline: str, trained: Sequence[str]) -> str:
    base = results.get(BASELINE)
    whole = fmean(gains(results[ORACLE], base)) if base and ORACLE in results else 0
    rows = []
    for method, own in results.items():
        gain = gains(own, base) if base and method != BASELINE else None
        row = {
            "Team": f"`{method}`" if method in trained else method,
            "Reward": _shown(list(per_task(own).values())),
            f"Gain over {BASELINE}": _shown(gain, "+") if gain else "",
            "Of MAGRPO's gain": f"{fmean(gain) / whole:.0%}"
            if gain and whole > 0 and method in trained
            else "",
            f"`{headline}`": f"{fmean(per_task(own, 1).values()):.3f}",
            "Cut off": f"{fmean(per_task(own, 2).values()):.0%}",
            "Minutes": f"{fmean(one.minutes for one in own):.0f}" * (method in trained),
        }
        if len(own) > 1:
            row["By seed"] = ", ".join(f"{fmean(per_task([one]).values()):.3f}" for one in own)
        rows.append(row)
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def against(results: Results, headline: str) -> str:
    """The paired differences that the table's own intervals cannot show."""
    pairs = [(one, start) for start in (BASELINE, START) for one in results if one not in (BASELINE, start)]
    pairs += [("mapl", one) for one in results if one not in ("mapl", BASELINE, START)]
    lines = []
    for ours, theirs in (pair for pair in pairs if set(pair) <= results.keys()):
        reward, metric = (_shown(gains(results[ours], results[theirs], column), "+") for column in (0, 1))
        lines.append(f"{ours} less {theirs}: reward {reward}, {headline} {metric}")
    return "\n".join(lines)


def plot(results: Results, trained: Sequence[str], title: str, column: int = 0) -> str:
    """The headline metric is often pass or fail, so its intervals are the exact ones."""
    spreads = {
        method: spread(list(per_task(own, column).values()), interval if column else student)
        for method, own in results.items()
    }
    if len(results.keys() - trained) == 1:
        spreads = {method if method in trained else "untrained": own for method, own in spreads.items()}
    least, most = min(own[0] for own in spreads.values()), max(own[2] for own in spreads.values())
    step = next((step for step in (0.05, 0.1, 0.2) if most - least <= 7 * step), (most - least) / 5)
    ticks = [i * step for i in range(math.floor(least / step), math.floor(most / step) + 2)]
    bottom = 20 + 24 * len(spreads)

    def x(value: float) -> str:
        return f"{120 + 400 * (value - ticks[0]) / (ticks[-1] - ticks[0]):.1f}"

    parts = ['<rect width="100%" height="100%" fill="#fff"/>']
    for tick in ticks:
        parts.append(f'<path d="M{x(tick)} 8V{bottom - 10}" stroke="#ddd"/>')
        parts.append(f'<text x="{x(tick)}" y="{bottom + 6}" text-anchor="middle">{tick:.3g}</text>')
    for row, (method, (low, mean, high)) in enumerate(spreads.items()):
        y, colour = 20 + 24 * row, "#0b62a4" if method in trained else "#777"
        parts.append(f'<text x="108" y="{y + 4}" text-anchor="end">{escape(method)}</text>')
        parts.append(f'<path d="M{x(low)} {y}H{x(high)}" stroke="{colour}" stroke-width="2"/>')
        parts.append(f'<circle cx="{x(mean)}" cy="{y}" r="4" fill="{colour}"/>')
    parts.append(f'<text x="275" y="{bottom + 28}" text-anchor="middle">{escape(title)}</text>')
    size = f'width="550" height="{bottom + 38}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, *parts, "</svg>\n"])
