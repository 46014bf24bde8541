"""What a structure says of itself to the trainers and reports that are made for it."""

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from mapl_flow.errors import InputError
from mapl_flow.extras import require_extra
from mapl_flow.scopes import job_of, teams_of
from mapl_flow.versions import Artifact, Version

if TYPE_CHECKING:
    from mapl_flow.engine.gates import Gate
    from mapl_flow.routers.learned import LearnedRouter

# Each is the kind of an artifact, and the name of its draws in a run.
ROUTER, GATE = "router", "gate"
# The share of a gate's probability that is spread evenly while it explores.
GATE_EXPLORES = 0.05
# The newest form of router.json and gate.json that this release can read.
_FORMAT = 1


@dataclass(frozen=True, eq=False)
class Routing:
    candidates: tuple[str, ...]
    propose: bool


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


Layout = Routing | Layers | Roles


def learned_by(layout: Layout) -> Any:
    """Within a run, the router or the gate that the team's version has for this structure, if any."""
    return next((team._learned for team in teams_of() if team._layout is layout), None)


def origin_of_run() -> str:
    """Within a run: what it is for. A replay is for what the run that it replays was."""
    return job.origin if (job := job_of()) else "live"


def load_learned(version: Version, layout: Layout | None) -> "LearnedRouter | Gate | None":
    for artifact in version.artifacts.values():
        if artifact.kind not in (ROUTER, GATE):
            continue
        what = f"The {artifact.kind} of version {version}"
        try:
            _check_format(what, artifact)
            if artifact.kind == ROUTER and isinstance(layout, Routing):
                from mapl_flow.routers.learned import LearnedRouter

                router = LearnedRouter.load(artifact.path)
                if router.reads_proposals and not layout.propose:
                    raise InputError(f'{what} reads proposals. Set "propose: true", or use the version base.')
                _check_knows(what, router.agents, layout.candidates)
                return router
            if artifact.kind == GATE and isinstance(layout, Layers):
                require_extra("train", what)
                from mapl_flow.engine.gates import Gate

                gate = Gate.load(artifact.path)
                _check_knows(what, gate.agents, layout.proposers)
                return gate
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"{what} cannot be read from {artifact.path}: {error}. "
                'Keep the "weights" folder beside the store.'
            ) from error
        structure = "routing" if artifact.kind == ROUTER else "mmoa"
        raise InputError(
            f'{what} needs the structure "{structure}". Change it back, or use the version base.'
        )
    return None


def _check_format(what: str, artifact: Artifact) -> None:
    settings = json.loads((artifact.path / f"{artifact.kind}.json").read_text(encoding="utf-8"))
    if settings["format"] > _FORMAT:
        raise InputError(f"{what} was written by a newer mapl-flow. Upgrade to use it.")


def _check_knows(what: str, known: tuple[str, ...], agents: tuple[str, ...]) -> None:
    if new := [name for name in agents if name not in known]:
        raise InputError(
            f"{what} chooses among {', '.join(known)}, and knows nothing of {', '.join(new)}. "
            "Use the version base, and train from that."
        )
