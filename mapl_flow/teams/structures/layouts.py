"""Goes when its last importer has moved."""

from mapl_graphs.layouts import GATE, ROUTER, Layers, Routing  # noqa: F401
