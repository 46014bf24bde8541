"""Collaboration structures. Each takes agents and returns a `Team`."""

from mapl_graphs.parallel import parallel
from mapl_graphs.sequential import sequential
from mapl_graphs.single import single

__all__ = ["parallel", "sequential", "single"]
