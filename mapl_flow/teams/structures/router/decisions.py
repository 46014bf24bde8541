"""Goes when its last importer has moved."""

from mapl_graphs.routers.decisions import logged_decisions  # noqa: F401
