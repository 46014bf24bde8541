"""What a version gives a team: each agent's model and weights, and what its structure has learned."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from mapl_flow.core.errors import InputError
from mapl_flow.core.process.plugins import load_plugin, plugin_names
from mapl_flow.core.versions import OF_AN_AGENT, AgentSettings, Version
from mapl_flow.models.agent import Agent
from mapl_flow.models.agent_weights import Weights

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


def cast(
    agents: Mapping[str, Agent], version: Version | None, settings: Mapping[str, AgentSettings]
) -> dict[str, Agent]:
    """Each agent as declared, or the model that has its role. Then those in place of the app's own."""
    models = {
        name: own["model"] for name, own in (version.agents if version else {}).items() if own.get("student")
    }
    chosen = {name: own.model for name, own in settings.items() if own.model}
    found = {
        name: agent.as_student(model) if (model := (models | chosen).get(name)) else agent.declared
        for name, agent in agents.items()
        if not agent.takes_over
    }
    return found | {
        name: Agent.in_place_of(name, model) for name, model in chosen.items() if name not in found
    }


def revised(weights: Weights, version: str, settings: AgentSettings | None) -> Weights:
    return replace(weights, version=version if settings else weights.version, settings=settings)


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


class Learned(Protocol):
    """An artifact that is no agent's, as the plugin for its kind loads it."""

    def prepare(self) -> None:
        """Load any model that it needs. A job calls this first, so that a failure is one error."""


def load_learned(version: Version, layout: object) -> Learned | None:
    for artifact in version.artifacts.values():
        if artifact.kind not in plugin_names("artifacts"):
            continue
        load: Callable[[Path, object, str], Learned] = load_plugin("artifacts", artifact.kind)
        label = f"The {artifact.kind} of version {version}"
        try:
            return load(artifact.path, layout, label)
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"{label} cannot be read from {artifact.path}: {error}. "
                'Keep the "weights" folder beside the store.'
            ) from error
    return None
