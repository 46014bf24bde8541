"""Loading a version's router or gate into the team that it was trained for."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mapl_flow.core.errors import InputError
from mapl_flow.core.process.extras import require_extra
from mapl_graphs.layouts import Cascade, Layers, Routing
from mapl_graphs.routers.learned import LearnedRouter

if TYPE_CHECKING:
    from mapl_graphs.gate import Gate

# The newest form of router.json and gate.json that this release can read.
_FORMAT = 1
_CHANGED = '{} needs the structure "{}". Change it back, or use the version base.'


def load_router(folder: Path, layout: object, label: str) -> LearnedRouter:
    """Predicts the reward of each agent of a routing team, and takes the place of its router."""
    settings = _settings(folder / "router.json", label)
    if isinstance(layout, Cascade):
        raise InputError(f'{label} does not suit a cascade. Leave out "cascade", or use the version base.')
    if not isinstance(layout, Routing):
        raise InputError(_CHANGED.format(label, "routing"))
    if settings["reads_proposals"] and not layout.propose:
        raise InputError(f'{label} reads proposals. Set "propose: true", or use the version base.')
    _check_knows(label, settings["agents"], layout.candidates)
    return LearnedRouter.load(folder, settings)


def load_gate(folder: Path, layout: object, label: str) -> "Gate":
    """Picks the agents that run in each layer of an mmoa team."""
    settings = _settings(folder / "gate.json", label)
    if not isinstance(layout, Layers):
        raise InputError(_CHANGED.format(label, "mmoa"))
    _check_knows(label, settings["agents"], layout.proposers)
    require_extra("train", label)
    from mapl_graphs.gate import Gate

    return Gate.load(folder, settings)


def _settings(file: Path, label: str) -> dict[str, Any]:
    settings: dict[str, Any] = json.loads(file.read_text(encoding="utf-8"))
    if settings["format"] > _FORMAT:
        raise InputError(f"{label} was written by a newer mapl-flow. Upgrade to use it.")
    return settings


def _check_knows(label: str, known: list[str], agents: tuple[str, ...]) -> None:
    if new := [name for name in agents if name not in known]:
        raise InputError(
            f"{label} chooses among {', '.join(known)}, and knows nothing of {', '.join(new)}. "
            "Use the version base, and train from that."
        )
