"""The list of runs, with its filters."""

import re
from contextlib import suppress
from typing import Any, get_args

from starlette.responses import Response

from mapl_flow.core.errors import InputError
from mapl_flow.core.records import BLAME, Origin, Status
from mapl_flow.server.pages.rendering import redirect, render
from mapl_flow.server.pages.visits import Visit
from mapl_flow.store.findings import TRIAL
from mapl_flow.store.search import MOST_SCANNED, Rated, Search, search_runs, team_names

_SIZE = 50
_ORIGINS = get_args(Origin)
# One `credit` makes hundreds of replays, which would hide every other run.
_USUAL = tuple(origin for origin in _ORIGINS if origin != "counterfactual")


def show(visit: Visit) -> Response:
    text, origin = (visit.get("q") or "").strip(), visit.choice("origin", ("all", BLAME, *_ORIGINS))
    if re.fullmatch("[0-9a-f]{8,32}", text) and not text.isdigit():
        with suppress(InputError):
            return redirect(f"/ui/runs/{visit.run(text).id}")
    names = ("team", "version", "tag", "thread", "task", "training", "source")
    filters: dict[str, Any] = {name: visit.get(name) for name in names}
    filters["status"] = visit.choice("status", get_args(Status))
    filters["rated"] = visit.choice("rated", get_args(Rated))
    by_blames_tag = (filters["tag"] or "").startswith(TRIAL)
    origins: Any = {None: () if by_blames_tag else _USUAL, "all": (), BLAME: ()}.get(origin, (origin,))
    search = Search(text, origins=origins, trials=None if by_blames_tag else origin == BLAME, **filters)
    before = visit.serial("before")
    found = search_runs(visit.store, search, size=_SIZE, before=before)
    return render(
        "runs.html",
        found=found,
        filters={"q": text, "origin": origin, **filters},
        teams=team_names(visit.store),
        statuses=get_args(Status),
        is_first=before is None,
        scanned=MOST_SCANNED if found.older and len(found.runs) < _SIZE else None,
    )
