"""Evidence that a version answered: whether an evaluation's runs called what the version changes."""

import logging
from collections.abc import Sequence

from mapl_flow.core.process.plugins import plugin_names
from mapl_flow.core.records import BASE, Run
from mapl_flow.core.versions import OF_AN_AGENT, Version

logger = logging.getLogger(__name__)


def changes(version: Version | None, other: Version | None) -> list[str]:
    """The names of the artifacts that shape its answers, and that `other` lacks, or has in another form."""
    theirs = other.artifacts if other else {}
    return [
        name
        for name, artifact in (version.artifacts.items() if version else ())
        if artifact.kind in (*OF_AN_AGENT, *plugin_names("artifacts")) and artifact != theirs.get(name)
    ]


def why_uncalled(version: Version | None, changed: Sequence[str], runs: Sequence[Run]) -> str | None:
    """An agent that these tasks do not reach is no error, as long as they reach something `changed`."""
    if not version:
        return None
    answers = [call for run in runs for call in run.calls if (call.kind, call.status) == ("model", "ok")]
    trained = {call.agent for call in answers if call.version not in (None, BASE)}
    for call in answers:
        artifact = version.artifacts.get(call.agent)
        if artifact and artifact.kind in OF_AN_AGENT and call.agent not in trained:
            return (
                f'{version} trained the agent "{call.agent}", and the model {call.model} gave all of its '
                f'answers. Have the graph call the Agent "{call.agent}" in place of its own chat model.'
            )
    # Any other artifact loads only into its own structure, which asks it in every run.
    idle = [name for name in changed if version.artifacts[name].kind in OF_AN_AGENT and name not in trained]
    if idle and len(idle) == len(changed):
        return (
            f"{version} changes {', '.join(idle)}, which no run called. Use tasks that reach that, "
            "and have the graph call the team's agents in place of its own chat models."
        )
    if idle:
        logger.warning("No run called %s, so the score of %s does not cover that.", ", ".join(idle), version)
    return None
