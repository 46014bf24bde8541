"""MAPL's comparators: the team whose runs the present team's are set against."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from mapl_flow.agent import Agent
from mapl_flow.counterfactual.changes import Changes
from mapl_flow.counterfactual.replaying import Replayer
from mapl_flow.engine import LOCAL, chat_format
from mapl_flow.errors import InputError
from mapl_flow.jobs import run_job
from mapl_flow.records import BASE, Run
from mapl_flow.scopes import Weights
from mapl_flow.team import Team
from mapl_flow.trainer import Training
from mapl_flow.versions import LATEST
from mapl_trainers.examples import trainable_agents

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
    if centralize:
        if name == PREVIOUS or (is_version and name != BASE):
            raise InputError(f'With dec-cen, the comparator cannot be "{name}". Give current, or a model.')
        team = team.with_version(BASE)._restructured(CENTRALIZED)
        if name in (CURRENT, BASE):
            return team
    if name in (CURRENT, PREVIOUS):
        return None
    if is_version:
        return team.with_version(name, training.store)

    def played(agent: Agent) -> Weights:
        if not agent.trainable:
            return agent._weights
        kept = agent.model_dump(include={"temperature", "max_tokens", "stop"}) | {"tools": agent.tools}
        other = Agent(agent.name, name, api_base=api_base, **kept)
        other.check()
        return Weights(played_by=other)

    other = team._with_weights("comparator", played)
    _warn_of_harm(name, ours[0].model)
    return other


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


def at_checkpoint(team: Team, adapters: Mapping[str, Path]) -> Team:
    return team._with_adapters(PREVIOUS, adapters)


def as_ours(training: Training, theirs: Sequence[Run], ours: Mapping[str, Sequence[Run]]) -> list[Run]:
    """Each role's answer in our own graph, so that it is scored under the prompt that our agent would see."""
    replayer = Replayer(training.team, training.store)
    pairs = [
        (run, own)
        for run in theirs
        if (own := next((r for r in ours[run.task.id] if r.status == "ok"), None))
    ]
    pairs = [
        (run, replace(own, version=training.team._version_name)) for run, own in pairs if run.status == "ok"
    ]
    attempts = (replayer.attempt(own, Changes(run.outputs), seed=0, scored=False) for run, own in pairs)
    replays = run_job(attempts, training.store)
    return [
        replace(new, feedback=run.feedback, seed=run.seed)
        for new, (run, _) in zip(replays, pairs, strict=True)
    ]
