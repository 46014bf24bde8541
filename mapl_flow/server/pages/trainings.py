"""The list of trainings, and one training's curves."""

import re

from starlette.responses import Response

from mapl_flow.server.pages import charts
from mapl_flow.server.pages.rendering import render
from mapl_flow.server.pages.visits import RefusalError, Visit
from mapl_flow.store.curves import curves, trainings

_SIZE = 50


def show_all(visit: Visit) -> Response:
    before = visit.serial("before")
    found = trainings(visit.store, size=_SIZE + 1, before=before)
    older = found[_SIZE - 1].serial if len(found) > _SIZE else None
    return render("trainings.html", trainings=found[:_SIZE], older=older, is_first=before is None)


def show(visit: Visit) -> Response:
    wanted = visit.need("training")
    found = trainings(visit.store, size=1, id=wanted) if re.fullmatch("[0-9a-f]{32}", wanted) else []
    if not found:
        raise RefusalError(404, f'No training has the id "{wanted:.60}". Look for it under Trainings.')
    drawn = charts.charts(curves(visit.store, wanted))
    return render("training.html", training=found[0], charts=drawn, frame=charts)
