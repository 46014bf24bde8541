"""Evidence that a version answered: whether an evaluation's runs called what the version changes."""

import logging
from collections.abc import Sequence

from mapl_flow.core.failures import outages
from mapl_flow.core.process.plugins import plugin_names
from mapl_flow.core.records import BASE, Call, Run
from mapl_flow.core.versions import OF_AN_AGENT, Version

logger = logging.getLogger(__name__)


def changes(version: Version | None, other: Version | None) -> list[str]:
    """The agents and artifacts that shape its answers, and that `other` lacks, or has in another form."""
    if not version:
        return []
    theirs, settings = (other.artifacts, other.settings) if other else ({}, {})
    kinds = (*OF_AN_AGENT, *plugin_names("artifacts"))
    made = [name for name, one in version.artifacts.items() if one.kind in kinds and one != theirs.get(name)]
    told = [name for name, own in version.settings.items() if own != settings.get(name)]
    return list(dict.fromkeys([*made, *told]))


def why_uncalled(version: Version | None, changed: Sequence[str], runs: Sequence[Run]) -> str | None:
    """An agent that these tasks do not reach is no error, as long as they reach something `changed`."""
    if not version:
        return None
    answers = [call for run in runs for call in run.calls if (call.kind, call.status) == ("model", "ok")]
    reached = {call.agent for call in answers if _is_of(version, call)}
    for call in (call for call in answers if call.agent not in reached):
        artifact, own = version.artifacts.get(call.agent), version.settings.get(call.agent)
        if own and own.model:
            return (
                f'{version} gives "{call.agent}" the model {own.model}, and {call.model} gave all of its '
                "answers. See in its runs why the calls to that model failed."
            )
        if artifact and artifact.kind in OF_AN_AGENT:
            return (
                f'{version} trained the agent "{call.agent}", and the model {call.model} gave all of its '
                f'answers. Have the graph call the Agent "{call.agent}" in place of its own chat model.'
            )
    for call in (call for run in runs for call in outages(run) if call.agent not in reached):
        if call.agent in changed:
            return f'{version} changes "{call.agent}", which never answered. {call.error}'
    # Any other artifact loads only into its own structure, which asks it in every run.
    others = {name for name, artifact in version.artifacts.items() if artifact.kind not in OF_AN_AGENT}
    idle = [name for name in changed if name not in others and name not in reached]
    if idle and len(idle) == len(changed):
        called = ", ".join(dict.fromkeys(call.agent for call in answers)) or "no agent"
        advice = (
            f". These runs called {called}"
            if set(idle) <= version.settings.keys()
            else ", and have the graph call the team's agents in place of its own chat models"
        )
        return f"{version} changes {', '.join(idle)}, which no run called. Use tasks that reach that{advice}."
    if idle:
        logger.warning("No run called %s, so the score of %s does not cover that.", ", ".join(idle), version)
    return None


def _is_of(version: Version, call: Call) -> bool:
    """The app's own model may have answered with the version's instructions, and without its model."""
    own = version.settings.get(call.agent)
    trained = version.agents.get(call.agent, {}) if call.agent in version.artifacts else {}
    model = (own.model if own else None) or trained.get("model")
    return call.version not in (None, BASE) and model in (None, call.model)
