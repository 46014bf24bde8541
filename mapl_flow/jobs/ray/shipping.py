"""A team as bytes, for a worker. Its graph is not sent: the worker builds that from the team's file."""

import copy
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from mapl_flow.core.errors import InputError, describe
from mapl_flow.core.process.user_code import import_as, loaded_files
from mapl_flow.core.records import BASE
from mapl_flow.models.agent import Agent
from mapl_flow.models.engine import engine_for
from mapl_flow.teams.load_team import load_team
from mapl_flow.teams.team import Team

# What a job, a version or a training may have changed since the file was loaded.
_SENT = (
    *("name", "reward", "version", "version_name", "settings", "learned"),
    *("safe_tools", "safe_nodes", "stand_ins", "resume"),
)


@dataclass(frozen=True)
class Parcel:
    """A pickled value, and the user's files that unpickling it may need, by their modules' names."""

    files: Mapping[str, Path]
    pickled: bytes

    @classmethod
    def of(cls, value: Any) -> "Parcel":
        from ray import cloudpickle

        try:
            return cls(loaded_files(), cloudpickle.dumps(value))
        except Exception as error:
            raise InputError(
                f"Part of the team or the job cannot be sent to a Ray worker: {describe(error)}. "
                "Give the reward, the tools and the stand-ins as file.py:function."
            ) from error

    def open(self) -> Any:
        from ray import cloudpickle

        for name, path in self.files.items():
            # As a whole string of the pickle, or its start: "app" is also within "append".
            named = re.search(rb"\x8c." + re.escape(name.encode()) + rb"[.\x94]", self.pickled, re.DOTALL)
            if named and name not in sys.modules:
                import_as(name, path)
        return cloudpickle.loads(self.pickled)


@dataclass(frozen=True)
class Shipped:
    # Its file, and the text that was in it.
    source: tuple[Path, str]
    state: Mapping[str, Any]
    agents: Mapping[str, Agent]
    # For a team in another structure than its file's: the team that it was made from, and how.
    made_from: tuple["Shipped", str, Mapping[str, Any]] | None


def identity(team: Team) -> tuple[Any, ...]:
    """Equal for the copies of one team that a job's attempts hold, while those are alive."""
    return team.name, id(team.agents), id(team.reward), id(team.learned)


def pack(team: Team) -> Shipped:
    made_from = (pack(team.as_declared), *team.structure) if team.as_declared else None
    if not (source := made_from[0].source if made_from else team.source):
        raise InputError(
            f'Ray workers build a team from its file, and "{team.name}" has none. Get it from load_team.'
        )
    state = {name: getattr(team, name) for name in _SENT}
    state["moment"] = team.moment.to_send(team.name) if team.moment and not team.built_in else None
    return Shipped(source, state, _with_tensors_on(team.agents, lambda _: "cpu"), made_from)


def unpack(shipped: Shipped) -> Team:
    if shipped.made_from:
        declared, structure, options = shipped.made_from
        team = unpack(declared).restructured(structure, **options)
    else:
        team = copy.copy(_loaded(*shipped.source))
    vars(team).update(shipped.state)
    team.agents = _with_tensors_on(shipped.agents, lambda agent: engine_for(agent.model).device)
    for agent in team.agents.values():
        if isinstance(folder := agent.weights.adapter, Path) and not folder.is_dir():
            raise InputError(
                f"A Ray worker cannot reach the weights at {folder}. "
                "Keep them in a folder that every machine has, and name it with MAPL_FLOW_WEIGHTS."
            )
    return team


@lru_cache(maxsize=16)
def _loaded(file: Path, text: str) -> Team:
    if not file.is_file():
        raise InputError(
            f"A Ray worker has no file {file}. Every machine needs the team's folder, at that path."
        )
    team = load_team(file, version=BASE)
    if team.source != (file, text):
        raise InputError(
            f"{file} on a Ray worker is not the one that this job began with. Make them the same."
        )
    return team


def _with_tensors_on(agents: Mapping[str, Agent], device: Callable[[Agent], Any]) -> dict[str, Agent]:
    """Adapters that are being trained have no folder yet, and travel with the team."""
    copies: dict[Any, Any] = {}
    found = dict(agents)
    for name, agent in agents.items():
        if staged := agent.weights.staged:
            # A server samples for it, so a worker need not load its model.
            found[name] = agent.with_weights(replace(agent.weights, adapter=staged))
        elif (adapter := agent.weights.adapter) and not isinstance(adapter, Path):
            from mapl_flow.models.engine.weights.lora import moved

            if adapter not in copies:
                copies[adapter] = moved(adapter, device(agent))
            found[name] = agent.with_weights(replace(agent.weights, adapter=copies[adapter]))
    return found
