"""MAPL's comparators: the team whose runs the present team's are set against."""

import copy
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from mapl_flow import Agent, InputError, Run, Team, Training
from mapl_flow.core.records import BASE, LOCAL
from mapl_flow.core.versions import LATEST
from mapl_flow.evaluation.counterfactual.changes import Changes
from mapl_flow.evaluation.counterfactual.replaying import Replayer
from mapl_flow.jobs.attempt import Attempt
from mapl_flow.jobs.job import run_job
from mapl_flow.models.agent_weights import Weights
from mapl_flow.models.engine import chat_format, engine_for
from mapl_flow.models.engine.weights.lora import AgentWeights
from mapl_trainers.loop.tokens import trainable_agents

logger = logging.getLogger(__name__)

CURRENT, PREVIOUS = "current", "previous"
CENTRALIZED = "centralized"
_HARMFUL_SIZE = 3.5


def fixed_comparator(training: Training, name: str, api_base: str | None, *, centralize: bool) -> Team | None:
    """The comparator, if it stays the same all through a training: a version, or the team on another model.

    A centralized comparator of a decentralized team has no adapter to take, so it is a model as it is.
    """
    team, ours = training.team, trainable_agents(training.team)
    is_version = bool(re.fullmatch(rf"{BASE}|{LATEST}|v\d+", name))
    if centralize and (name == PREVIOUS or (is_version and name != BASE)):
        raise InputError(f'With dec-cen, the comparator cannot be "{name}". Give current, or a model.')
    if centralize and name in (CURRENT, BASE):
        return team.with_version(BASE).restructured(CENTRALIZED)
    if name in (CURRENT, PREVIOUS):
        return None
    if is_version:
        return _version_like(team, team.with_version(name, training.store))
    if centralize:
        # One model writes all roles, whichever models the team has.
        team = copy.copy(team.with_version(BASE))
        alike = {"model": ours[0].model, "api_base": None, "chat_template_kwargs": ours[0].template_kwargs}
        team.agents = {key: agent.model_copy(update=alike) for key, agent in team.agents.items()}
        team = team.restructured(CENTRALIZED)

    def played(agent: Agent) -> Weights:
        if not agent.trainable:
            return agent.weights
        kept = agent.model_dump(include={"temperature", "max_tokens", "stop"}) | {"tools": agent.tools}
        if name.startswith(LOCAL):
            kept["chat_template_kwargs"] = agent.template_kwargs
        other = Agent(agent.name, name, api_base=api_base, **kept)
        other.check()
        return Weights(played_by=other)

    other = team.with_weights("comparator", played)
    _warn_of_harm(name, ours[0].model)
    return other


def _version_like(team: Team, other: Team) -> Team:
    """A pair's two runs must be made by the same agents."""
    if other.agents.keys() == team.agents.keys():
        return other
    if not other.version:
        return other.restructured(CENTRALIZED)
    raise InputError(
        f"The comparator {other.version} has the agents {', '.join(other.agents)}, and the team has "
        f"{', '.join(team.agents)}. Choose a version of the same structure."
    )


def _warn_of_harm(name: str, ours: str) -> None:
    unlike = "is of another family than"
    if name.startswith(LOCAL):
        theirs, own = (chat_format(model).config.get_text_config() for model in (name, ours))
        if (theirs.model_type, theirs.vocab_size) == (own.model_type, own.vocab_size):
            sizes = [config.num_hidden_layers * config.hidden_size**2 for config in (theirs, own)]
            if sizes[0] < _HARMFUL_SIZE * sizes[1]:
                return
            unlike = f"is about {sizes[0] / sizes[1]:.0f} times as large as"
    logger.warning(
        'The comparator "%s" %s the agents\' model. In the MAPL paper such comparators did harm: '
        "on TL;DR, from 92.9 to 71.8 and 74.6.",
        name,
        unlike,
    )


def at_checkpoint(team: Team, folders: Mapping[str, Path]) -> Team:
    """Loaded past the engine's cache, which would keep every round's weights."""

    @cache
    def load(model: str, folder: Path) -> AgentWeights:
        return engine_for(model).adapters.load(folder)

    return team.with_adapters(
        PREVIOUS, {name: load(team.agents[name].model, own) for name, own in folders.items()}
    )


def as_ours(
    training: Training, theirs: Sequence[Run], ours: Mapping[str, Sequence[Run]], *, scored: bool
) -> list[Run]:
    """Each trainable role's answer in our own graph: under our agent's prompt, and with our team's output."""
    replayer, start = Replayer(training.team, training.store), training.team.version_name
    roles = {agent.name for agent in trainable_agents(training.team)}
    sources: list[Run] = []
    attempts: list[Attempt] = []
    for run in (run for run in theirs if run.status == "ok"):
        if own := next((one for one in ours[run.task.id] if one.status == "ok"), None):
            answers = Changes({role: text for role, text in run.outputs.items() if role in roles})
            attempts.append(replayer.attempt(replace(own, version=start), answers, seed=0, scored=scored))
            sources.append(run)
    replays = run_job(attempts, training.store)
    # These were never put into our graph, so they have no answer of our agents to count against.
    failed = [replace(run, status="cancelled") for run in theirs if run.status != "ok"]
    return [*(replace(new, seed=run.seed) for new, run in zip(replays, sources, strict=True)), *failed]
