"""Collaboration structures. Each takes agents and returns a `Team`."""

from mapl_graphs.centralized import centralized
from mapl_graphs.discussion import discussion
from mapl_graphs.mmoa import mmoa
from mapl_graphs.moa import moa
from mapl_graphs.parallel import parallel
from mapl_graphs.planner_solver_critic import planner_solver_critic
from mapl_graphs.routing import routing
from mapl_graphs.scma import scma
from mapl_graphs.sequential import sequential
from mapl_graphs.single import single

__all__ = [
    "centralized",
    "discussion",
    "mmoa",
    "moa",
    "parallel",
    "planner_solver_critic",
    "routing",
    "scma",
    "sequential",
    "single",
]
