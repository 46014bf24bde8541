"""What a version makes of each of a team's agents: which model plays it, and with which weights."""

import json
import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING

from mapl_flow.core.errors import InputError
from mapl_flow.core.process.extras import require_extra
from mapl_flow.core.versions import OF_AN_AGENT, Artifact, Version
from mapl_flow.models.agent import Agent
from mapl_flow.models.agent_weights import Weights
from mapl_flow.teams.structures.layouts import GATE, ROUTER, Layers, Layout, Routing

if TYPE_CHECKING:
    from mapl_flow.models.gates import Gate
    from mapl_flow.teams.structures.router.learned import LearnedRouter

logger = logging.getLogger(__name__)


def check_adapters_have_agents(version: Version, agents: Mapping[str, Agent]) -> None:
    """A renamed agent would otherwise run untrained under the version's name."""
    trained = [name for name, artifact in version.artifacts.items() if artifact.kind in OF_AN_AGENT]
    if gone := [name for name in trained if name not in agents]:
        problem = (
            f"Version {version} has adapters for {', '.join(gone)}, "
            f"and the team's agents are {', '.join(agents)}."
        )
        if gone == trained:
            raise InputError(f"{problem} Give them their old names, or use the version base.")
        logger.warning("%s Those adapters are not used.", problem)


def cast_in(version: Version | None, agent: Agent) -> Agent:
    """The agent as it was declared, or the student that has its role in this version."""
    trained = version.agents.get(agent.name, {}) if version else {}
    return agent.as_student(trained["model"]) if trained.get("student") else agent.declared


def weights_in(version: Version | None, agent: Agent) -> Weights:
    artifact = version.artifacts.get(agent.name) if version else None
    if not version or not artifact or artifact.kind not in OF_AN_AGENT:
        return Weights()
    trained = version.agents[agent.name]
    if trained["model"] != agent.model:
        raise InputError(
            f'Version {version} trained agent "{agent.name}" on "{trained["model"]}", and its model is now '
            f'"{agent.model}". Change the model back, or use the version base.'
        )
    if not artifact.path.is_dir():
        raise InputError(
            f"The weights of version {version} are not at {artifact.path}. "
            'Keep the "weights" folder beside the store, or name it with MAPL_FLOW_WEIGHTS.'
        )
    return Weights(version.name, artifact.path, trained.get("chat_template_kwargs", {}))


# The newest form of router.json and gate.json that this release can read.
_FORMAT = 1


def load_learned(version: Version, layout: Layout | None) -> "LearnedRouter | Gate | None":
    for artifact in version.artifacts.values():
        if artifact.kind not in (ROUTER, GATE):
            continue
        what = f"The {artifact.kind} of version {version}"
        try:
            _check_format(what, artifact)
            if artifact.kind == ROUTER and isinstance(layout, Routing):
                from mapl_flow.teams.structures.router.learned import LearnedRouter

                router = LearnedRouter.load(artifact.path)
                if router.reads_proposals and not layout.propose:
                    raise InputError(f'{what} reads proposals. Set "propose: true", or use the version base.')
                _check_knows(what, router.agents, layout.candidates)
                return router
            if artifact.kind == GATE and isinstance(layout, Layers):
                require_extra("train", what)
                from mapl_flow.models.gates import Gate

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
