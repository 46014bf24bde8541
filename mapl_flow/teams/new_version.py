"""`new_version`: a version whose settings are given by hand."""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from mapl_flow.core.errors import InputError, explain_invalid, suggest
from mapl_flow.core.records import BASE, LOCAL, new_id
from mapl_flow.core.versions import BY_HAND, AgentSettings, Example, Version
from mapl_flow.models.agent import Agent
from mapl_flow.runtime.recording.agent_loops import UNNAMED, agent_loop
from mapl_flow.runtime.replies import tool_call
from mapl_flow.store import Store, StoreLike, as_store
from mapl_flow.store.agent_names import logged_agents
from mapl_flow.teams.team import Team, with_reward

_Value = TypeVar("_Value")
_EXAMPLE = '{"input": "...", "output": "..."}'


class _Given(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    instructions: str | None = None
    examples: list[Any] | None = None
    model: str | None = Field(default=None, min_length=1)
    temperature: float | None = Field(default=None, ge=0)
    max_tokens: int | None = Field(default=None, ge=1)


def new_version(
    team: Team, changes: Mapping[str, Mapping[str, Any] | AgentSettings], *, store: StoreLike = None
) -> Version:
    """Save the team's version with some settings changed, as in {"billing": {"instructions": "..."}}.

    An agent's settings are `instructions`, `examples`, `model`, `temperature` and `max_tokens`.
    None removes one. `store` is by default the one that the team follows.
    """
    given_store = None if store is None else as_store(store)
    pinned = with_reward(team, None, given_store)
    opened = given_store or (team.follows.store if team.follows else as_store(None))
    if team.follows and opened.database.name != team.follows.store.database.name:
        pinned = team.with_version(opened.releases.live(team.name), opened)
    if not isinstance(changes, Mapping):
        raise InputError('Give the changes by agent, as in {"billing": {"instructions": "..."}}.')
    _check_names(pinned, changes, opened)
    settings, recast = dict(pinned.settings), []
    for name, given in changes.items():
        if not isinstance(own := given.given if isinstance(given, AgentSettings) else given, Mapping):
            raise InputError(f'Give the settings of "{name}" by name, as in {{"instructions": "..."}}.')
        before, agent = settings.get(name, AgentSettings()), pinned.agents.get(name)
        after = checked_settings(name, {**vars(before), **own})
        if agent and not agent.takes_over and after.model == agent.declared.model:
            after = replace(after, model=None)
        if "model" in own and after.model != _chosen_model(agent):
            recast.append(name)
        settings[name] = after if name in recast else replace(after, model=before.model)
    settings, parent = {name: own for name, own in settings.items() if own}, pinned.version
    if settings == pinned.settings and not recast:
        raise InputError(f"Nothing would change: {pinned.name} {pinned.version_name} is like that already.")
    unnamed = Version(
        team=pinned.name,
        name="",
        algorithm=BY_HAND,
        steps=0,
        artifacts=inherited(parent.artifacts if parent else {}, recast),
        agents=inherited(parent.agents if parent else {}, recast),
        config={},
        training=new_id(),
        parent=parent.name if parent else BASE,
        structure=parent.structure if parent else None,
        inputs=parent.inputs if parent else (),
        settings=settings,
    )
    trial = pinned.with_version(unnamed)
    for name in recast & trial.agents.keys():
        trial.agents[name].check()
    return opened.trainings.add(unnamed)


def inherited(by_agent: Mapping[str, _Value], recast: Collection[str]) -> dict[str, _Value]:
    """An agent that gets another model leaves its weights behind."""
    return {name: value for name, value in by_agent.items() if name not in recast}


def checked_settings(agent: str, given: Mapping[str, Any]) -> AgentSettings:
    try:
        valid = _Given.model_validate(given)
    except ValidationError as error:
        key, problem = explain_invalid(error, _Given.model_fields)
        raise InputError(f'The setting "{key}" of "{agent}" {problem}') from None
    examples = tuple(_example(agent, number, one) for number, one in enumerate(valid.examples or (), 1))
    instructions = valid.instructions if (valid.instructions or "").strip() else None
    model = valid.model and located(valid.model)
    return AgentSettings(instructions, examples, model, valid.temperature, valid.max_tokens)


def located(model: str) -> str:
    """A local model's folder is named whole, so that the version works from any other."""
    folder = Path(model.removeprefix(LOCAL)).expanduser()
    return LOCAL + str(folder.resolve()) if model.startswith(LOCAL) and folder.is_dir() else model


def _example(agent: str, number: int, given: Any) -> Example:
    with suppress(TypeError, LookupError, ValueError, AttributeError):
        example = given if isinstance(given, Example) else Example(**{"output": "", **given})
        calls = tuple(map(_tool_call, example.tool_calls))
        if example.input.strip() and (example.output.strip() or calls):
            return Example(example.input, example.output, calls, example.source and example.source.strip())
    raise InputError(
        f'Example {number} of "{agent}" must be {_EXAMPLE}, with text in both. '
        'Its answer may also be "tool_calls": [{"name": "...", "args": {...}}].'
    )


def _tool_call(given: Mapping[str, Any]) -> dict[str, Any]:
    """From OpenAI's form or LangChain's."""
    function = given.get("function") or {"name": given["name"], "arguments": given.get("args", {})}
    arguments = function["arguments"]
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    return tool_call(given.get("id"), function["name"].strip(), dict(arguments))


def _chosen_model(agent: Agent | None) -> str | None:
    """The model that a version has put in the place of the app's own."""
    return agent.model if agent and (agent.teacher or agent.takes_over) else None


def _check_names(team: Team, names: Collection[str], store: Store) -> None:
    known = [*team.agents, *team.settings]
    if all(name in known for name in names):
        return
    logged = logged_agents(store, team.name)
    guessed = [] if logged or team.built_in else _likely_agents(team.plain)
    known = list(dict.fromkeys([*known, *logged, *guessed]))
    for name in names:
        if name not in known:
            raise InputError(
                f'Team "{team.name}" has no agent "{name}". {suggest(str(name), known)} '
                "If a run would call it, record such a run first."
            )


def _likely_agents(graph: Any) -> list[str]:
    """Before any run is logged. An agent is mostly named after its node."""
    graphs = [graph, *(inner for _, inner in graph.get_subgraphs(recurse=True))]
    loops = [agent_loop(getattr(one, "nodes", {})) for one in graphs]
    nodes = [node for one, loop in zip(graphs, loops, strict=True) if not loop for node in one.nodes]
    prebuilt = [loop.model or loop.name or UNNAMED for loop in loops if loop]
    return [name for name in (*nodes, *prebuilt) if not name.startswith("__")]
