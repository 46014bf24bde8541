"""What a structure says of itself to the trainers and reports that are made for it."""

from dataclasses import dataclass
from typing import Any

from mapl_flow.runtime.job_scope import job_of
from mapl_flow.runtime.scopes import teams_of

# Each is the kind of an artifact, and the name of its draws in a run.
ROUTER, GATE = "router", "gate"
# The share of a gate's probability that is spread evenly while it explores.
GATE_EXPLORES = 0.05


@dataclass(frozen=True, eq=False)
class Routing:
    candidates: tuple[str, ...]
    propose: bool


@dataclass(frozen=True, eq=False)
class Cascade:
    """The agents in the order in which they are asked."""

    order: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Layers:
    """`count` includes the aggregator's layer. `active` proposers run in each layer but the first."""

    proposers: tuple[str, ...]
    aggregator: str
    count: int
    active: int


@dataclass(frozen=True, eq=False)
class Roles:
    """SCMA's three agents."""

    reasoner: str
    segmenter: str
    scorer: str


def learned_by(layout: Routing | Layers) -> Any:
    """Within a run, the router or the gate that the team's version has for this structure, if any."""
    return next((team.learned for team in teams_of() if team.layout is layout), None)


def origin_of_run() -> str:
    """Within a run: what it is for. A replay is for what the run that it replays was."""
    return job.origin if (job := job_of()) else "live"
