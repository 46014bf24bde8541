"""What a version makes of each of a team's agents: which model plays it, and with which weights."""

import logging
from collections.abc import Mapping

from mapl_flow.agent import Agent
from mapl_flow.errors import InputError
from mapl_flow.scopes import Weights
from mapl_flow.versions import OF_AN_AGENT, Version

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
    return agent._as_student(trained["model"]) if trained.get("student") else agent._declared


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
