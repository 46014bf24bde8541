"""Where a run's calls and the lines between them go in a drawing.

A call stands one column after its last parent. Columns wrap into bands, like words into lines.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from mapl_flow.core.grouping import grouped
from mapl_flow.core.lineage import in_causal_order
from mapl_flow.core.records import Call

COLOURS = 8
MOST_DRAWN = 500
_MOST_IN_FULL = 24
_MARGIN = 14


@dataclass(frozen=True)
class Grid:
    """A box's size, the gaps around it, and how many boxes a band has each way."""

    width: int
    height: int
    across: int
    down: int
    columns: int
    rows: int


_FULL = Grid(width=156, height=56, across=36, down=22, columns=6, rows=8)
_SMALL = Grid(width=30, height=24, across=18, down=10, columns=23, rows=10)


@dataclass(frozen=True)
class Box:
    call: Call
    number: int
    x: float
    y: float
    credit: float | None


@dataclass(frozen=True)
class Drawing:
    """`lines` are SVG paths. A `small` drawing has numbers in place of names."""

    boxes: list[Box]
    lines: list[str]
    grid: Grid
    width: float
    height: float
    small: bool
    left_out: int


@dataclass(frozen=True)
class _Place:
    x: float
    y: float
    band: int
    column: int
    # The free strip above its band, along which a line comes from an earlier band.
    lane: float


def colours(calls: Sequence[Call]) -> dict[str, int]:
    agents = dict.fromkeys(call.agent for call in in_causal_order(calls))
    return {agent: i % COLOURS for i, agent in enumerate(agents)}


def draw(calls: Sequence[Call], *, credits: Mapping[str, float] | None = None) -> Drawing:
    drawn = calls[:MOST_DRAWN]
    grid = _FULL if len(drawn) <= _MOST_IN_FULL else _SMALL
    # Names keep their places from one run to the next, and numbers keep their order.
    parents = _nearest_parents(in_causal_order(drawn) if grid is _FULL else drawn)
    places = _places(list(_columns(parents, grid.rows)), grid)
    boxes = [
        Box(call, i + 1, at.x, at.y, None if call.kind == "tool" else (credits or {}).get(call.agent))
        for i, call in enumerate(drawn)
        if (at := places[call.id])
    ]
    lines = [
        _line(places[one], places[call], places.values(), grid)
        for call, own in parents.items()
        for one in own
    ]
    width = max((box.x for box in boxes), default=0) + grid.width + _MARGIN
    height = max((box.y for box in boxes), default=0) + grid.height + _MARGIN
    return Drawing(boxes, lines, grid, width, height, grid is _SMALL, len(calls) - len(drawn))


def _nearest_parents(calls: Sequence[Call]) -> dict[str, list[str]]:
    """Without a parent that another parent follows from."""
    found: dict[str, list[str]] = {}
    ancestors: dict[str, set[str]] = {}
    for call in calls:
        known = [parent for parent in dict.fromkeys(call.parents) if parent in found]
        implied = set[str]().union(*(ancestors[parent] for parent in known))
        found[call.id] = [parent for parent in known if parent not in implied]
        ancestors[call.id] = implied.union(known)
    return found


def _columns(parents: Mapping[str, Sequence[str]], rows: int) -> Iterator[dict[str, float]]:
    """Each call's row, counted from the middle of its band."""
    depth: dict[str, int] = {}
    for call, own in parents.items():
        depth[call] = 1 + max((depth[parent] for parent in own), default=-1)
    layers = grouped((level, call) for call, level in depth.items())
    row: dict[str, float] = {}
    for _, layer in sorted(layers.items()):
        # Beside its parents, so that few lines cross.
        wanted = {call: fmean([row[parent] for parent in parents[call]] or [0]) for call in layer}
        layer.sort(key=wanted.__getitem__)
        for start in range(0, len(layer), rows):
            own = layer[start : start + rows]
            half, room = (len(own) - 1) / 2, (rows - len(own)) / 2
            middle = max(-room, min(round(2 * fmean(wanted[call] for call in own)) / 2, room))
            column = {call: middle - half + i for i, call in enumerate(own)}
            row |= column
            yield column


def _places(columns: Sequence[Mapping[str, float]], grid: Grid) -> dict[str, _Place]:
    places, top = {}, float(_MARGIN + 6)
    step, between = grid.height + grid.down, 2 * grid.down + 4
    left = _MARGIN + grid.across * 0.6 * (len(columns) > grid.columns)
    for band, start in enumerate(range(0, len(columns), grid.columns)):
        own = columns[start : start + grid.columns]
        rows = [row for column in own for row in column.values()]
        for i, column in enumerate(own):
            for call, row in column.items():
                x, y = left + i * (grid.width + grid.across), top + (row - min(rows)) * step
                places[call] = _Place(x, y, band, i, top - between / 2)
        top += (max(rows) - min(rows)) * step + grid.height + between
    return places


def _line(parent: _Place, call: _Place, others: Collection[_Place], grid: Grid) -> str:
    x0, y0 = parent.x + grid.width, parent.y + grid.height / 2
    x1, y1 = call.x - 1, call.y + grid.height / 2
    bend = grid.across / 2
    if parent.band != call.band:
        out = bend * 0.6
        return f"M{x0:g} {y0:g}h{out:g}V{call.lane:g}H{x1 - bend:g}V{y1:g}H{x1:g}"
    if (
        call.column - parent.column == 1
        or grid is _SMALL
        or not any(parent.x < other.x < call.x and abs(other.y - parent.y) < grid.height for other in others)
    ):
        return f"M{x0:g} {y0:g}H{x1 - 2 * bend:g}C{x1 - bend:g} {y0:g} {x1 - bend:g} {y1:g} {x1:g} {y1:g}"
    # A straight line would pass behind the boxes between, and seem to start at one of them.
    over = parent.y + (grid.height + grid.down / 2 if y1 > y0 else -grid.down / 2)
    return (
        f"M{x0:g} {y0:g}C{x0 + bend:g} {y0:g} {x0:g} {over:g} {x0 + 2 * bend:g} {over:g}H{x1 - 2 * bend:g}"
        f"C{x1:g} {over:g} {x1 - bend * 1.5:g} {y1:g} {x1:g} {y1:g}"
    )
