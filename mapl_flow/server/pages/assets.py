"""The style sheet, the script and the icon. A request names a key of a table, and never a path."""

from starlette.responses import Response

from mapl_flow.server.pages.rendering import static_files
from mapl_flow.server.pages.visits import Visit, nowhere

_TYPES = {"css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}


def send(visit: Visit) -> Response:
    name = visit.get("name") or ""
    if name not in static_files():
        return nowhere(visit)
    headers = {"Cache-Control": "max-age=86400"}
    return Response(static_files()[name], headers=headers, media_type=_TYPES.get(name.rpartition(".")[2]))
