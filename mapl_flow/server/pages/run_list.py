"""The list of runs, with its filters."""

import math
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any, get_args

from starlette.responses import Response

from mapl_flow.core.errors import InputError
from mapl_flow.core.records import BLAME, Origin, Status, plain_id
from mapl_flow.server.pages.rendering import redirect, render
from mapl_flow.server.pages.visits import Visit
from mapl_flow.store.findings import TRIAL
from mapl_flow.store.search import MOST_SCANNED, Order, Rated, Search, search_runs, team_names

_SIZE = 50
_ORIGINS = get_args(Origin)
# One `credit` makes hundreds of replays, which would hide every other run.
_USUAL = tuple(origin for origin in _ORIGINS if origin != "counterfactual")


def show(visit: Visit) -> Response:
    text, origin = (visit.get("q") or "").strip(), visit.choice("origin", ("all", BLAME, *_ORIGINS))
    if re.fullmatch("[0-9a-f]{8,32}", plain_id(text).lower()):
        with suppress(InputError):
            return redirect(f"/ui/runs/{visit.run(text).id}")
    names = ("team", "version", "tag", "thread", "task", "training", "source")
    filters: dict[str, Any] = {name: visit.get(name) for name in names}
    filters["status"] = visit.choice("status", get_args(Status))
    filters["rated"] = visit.choice("rated", get_args(Rated))
    filters["sort"] = visit.choice("sort", get_args(Order))
    bounds = {name: visit.get(name) for name in ("least", "most")}
    by_blames_tag = (filters["tag"] or "").startswith(TRIAL)
    origins: Any = {None: () if by_blames_tag else _USUAL, "all": (), BLAME: ()}.get(origin, (origin,))
    search = Search(text, origins=origins, trials=None if by_blames_tag else origin == BLAME, **filters)
    search = replace(search, least=_number(visit, "least"), most=_number(visit, "most"))
    before = visit.serial("before")
    found = search_runs(visit.store, search, size=_SIZE, before=before, start=visit.serial("start") or 0)
    return render(
        "runs.html",
        found=found,
        filters={"q": text, "origin": origin, **filters, **bounds},
        before=before,
        teams=team_names(visit.store),
        statuses=get_args(Status),
        is_first=before is None and not visit.get("start"),
        scanned=MOST_SCANNED if found.older and not search.sort and len(found.runs) < _SIZE else None,
        ordered=MOST_SCANNED if search.sort and (found.older or before) else None,
    )


def _number(visit: Visit, key: str) -> float | None:
    if (typed := visit.get(key)) is None:
        return None
    with suppress(ValueError):
        if math.isfinite(number := float(typed)):
            return number
    raise InputError(f'"{key}" must be a number, and not "{typed:.60}".')
