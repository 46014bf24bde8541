"""A reasoner's report as one HTML file that loads nothing: accuracy against length, and a chain in colour."""

import math
from collections.abc import Mapping, Sequence
from html import escape
from itertools import cycle, pairwise
from statistics import fmean

from mapl_flow.evaluation.compare import Entry
from mapl_graphs.reasoners.chain import LEAST
from mapl_graphs.reasoners.measures import Rated

Lengths = Sequence[tuple[int, float]]

_SHADES = dict(enumerate(["#f4a582", "#fddbc7", "#f0f0f0", "#d1e5f0", "#92c5de"], LEAST))
_INKS = ["#666666", "#0b62a4", "#c24e00", "#1b7837", "#762a83"]
_STYLE = """
body{font:16px/1.5 sans-serif;max-width:46em;margin:2em auto;padding:0 1em;color:#222;background:#fff}
td,th{padding:.2em 1.2em .2em 0;text-align:left} svg{max-width:100%} h3{margin-bottom:0}
.chain{white-space:pre-wrap;overflow-wrap:anywhere} .chain span,.key span{padding:.15em .3em}
sup{font-weight:bold}
"""


def page(
    team: str, entries: Sequence[Entry], lengths: Mapping[str, Lengths], rated: Mapping[str, Sequence[Rated]]
) -> str:
    scored = [one for one in entries if one.mean is not None]
    key = " ".join(f'<span style="background:{shade}">{rating}</span>' for rating, shade in _SHADES.items())
    parts = [
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{escape(team)}</title>',
        f"<style>{_STYLE}</style><h1>{escape(team)}</h1><h2>Accuracy against length</h2>",
        *((_table(scored, lengths), _plot(scored, lengths)) if scored else ()),
        "<p>A dot is a version's mean, with its 95% interval. Its line joins the shortest, the middle and "
        "the longest third of its runs.</p>",
        f'<h2>Reasoning, by importance</h2><p class="key">Not needed {key} essential</p>',
        *(_chain(label, one) for label, own in rated.items() for one in own if one.runs),
    ]
    return "\n".join([*parts, "</html>\n"])


def _mean_length(lengths: Lengths) -> float:
    return fmean(tokens for tokens, _ in lengths)


def _table(entries: Sequence[Entry], lengths: Mapping[str, Lengths]) -> str:
    first = _mean_length(lengths[entries[0].label])
    rows = ["<tr><th>Version<th>Tasks<th>Reward<th>95% interval<th>Tokens<th>Change"]
    for one in entries:
        tokens = _mean_length(lengths[one.label])
        ends = f"{one.ci95[0]:.3f} to {one.ci95[1]:.3f}" if one.ci95 else "-"
        change = f"{tokens / first - 1:+.0%}" if first and one is not entries[0] else ""
        rows.append(
            f"<tr><td>{escape(one.label)}<td>{one.n}<td>{one.mean:.3f}<td>{ends}<td>{tokens:.1f}<td>{change}"
        )
    return f"<table>{''.join(rows)}</table>"


def _thirds(lengths: Lengths) -> list[tuple[float, float]]:
    ordered = sorted(lengths, key=lambda run: run[0])
    parts = [ordered[a:b] for a, b in pairwise(len(ordered) * i // 3 for i in range(4)) if a < b]
    return [(_mean_length(part), fmean(reward for _, reward in part)) for part in parts]


def _plot(entries: Sequence[Entry], lengths: Mapping[str, Lengths]) -> str:
    lines = {one.label: _thirds(lengths[one.label]) for one in entries}
    points = [point for own in lines.values() for point in own]
    longest = 20 * math.ceil(max(1, *(tokens for tokens, _ in points)) / 20)
    low, high = min(0, *(reward for _, reward in points)), max(1, *(reward for _, reward in points))

    def x(tokens: float) -> str:
        return f"{60 + 440 * tokens / longest:.1f}"

    def y(reward: float) -> str:
        return f"{270 - 250 * (min(max(reward, low), high) - low) / (high - low):.1f}"

    marks = []
    for i in range(5):
        tokens, reward = longest * i // 4, low + (high - low) * i / 4
        marks.append(f'<path d="M60 {y(reward)}H500" stroke="#ddd"/>')
        marks.append(f'<text x="52" y="{y(reward)}" dy="4" text-anchor="end">{reward:.3g}</text>')
        marks.append(f'<text x="{x(tokens)}" y="288" text-anchor="middle">{tokens}</text>')
    for row, (one, ink) in enumerate(zip(entries, cycle(_INKS), strict=False)):
        at, path = (
            x(_mean_length(lengths[one.label])),
            " ".join(f"{x(a)},{y(b)}" for a, b in lines[one.label]),
        )
        marks.append(f'<polyline points="{path}" fill="none" stroke="{ink}" opacity=".5"/>')
        if one.ci95:
            marks.append(
                f'<path d="M{at} {y(one.ci95[0])}V{y(one.ci95[1])}" stroke="{ink}" stroke-width="2"/>'
            )
        marks.append(f'<circle cx="{at}" cy="{y(one.mean or 0)}" r="5" fill="{ink}"/>')
        marks.append(f'<text x="515" y="{28 + 20 * row}" fill="{ink}">{escape(one.label)}</text>')
    marks.append('<text x="280" y="310" text-anchor="middle">Tokens of reasoning and answer</text>')
    marks.append('<text transform="rotate(-90)" x="-145" y="14" text-anchor="middle">Reward</text>')
    head = (
        '<svg viewBox="0 0 600 320" width="600" font-size="13" role="img" aria-label="Reward against length">'
    )
    return "\n".join([head, *marks, "</svg>"])


def _chain(label: str, rated: Rated) -> str:
    """The first that was rated in two or more chunks, if any was."""
    pairs = list(zip(rated.runs, rated.chains, strict=True))
    run, chain = next((pair for pair in pairs if len(pair[1].chunks) > 1), pairs[0])
    chunks = "".join(
        f'<span style="background:{_SHADES[rating]}"><sup>{rating} </sup>{escape(text.rstrip())}</span>'
        + text[len(text.rstrip()) :]
        for text, rating in zip(chain.chunks, chain.importance, strict=True)
    )
    reward = "no reward" if run.reward is None else f"reward {run.reward:g}"
    unusable = "" if chain.scorer_usable else ". It got no usable rating, and counts as one chunk"
    return (
        f"<h3>{escape(label)}, with {'its own' if rated.scorer == 'own' else 'the frozen'} scorer</h3>"
        f"<p><i>{escape(str(run.input))}</i> (run {run.id[:8]}, {reward}{unusable})</p>"
        f'<p class="chain">{chunks}</p>'
    )
