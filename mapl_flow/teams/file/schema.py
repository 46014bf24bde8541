"""The JSON Schema of team files, made from the agent's fields and the installed plugins' signatures."""

import inspect
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import reduce
from operator import or_
from typing import Any, get_origin

from pydantic import PydanticUserError, TypeAdapter

from mapl_flow.core.errors import InputError
from mapl_flow.core.process.plugins import Group, load_plugin, plugin_names
from mapl_flow.models.agent import Agent
from mapl_flow.models.api.client import litellm_arguments
from mapl_flow.models.chat_model import ReplyingModel
from mapl_flow.teams.file.keys import STRUCTURE_ARGUMENTS, TEAM_KEYS
from mapl_flow.teams.file.values import alternatives, parameter_types

Schema = dict[str, Any]

_NOTHING: Schema = {"type": "null"}
_PRICES = r"\w+_cost(_\w+)?"
_TARGET: Schema = {"type": "string", "pattern": r"\.py:\w+$"}


def team_schema() -> Schema:
    """In draft 7, which editors know best."""
    agent = _agent_settings()
    judge = {key: schema for key, schema in agent.items() if key not in ("prompt", "tools")}
    judge |= {"name": {"type": "string"}, "rubric": {"type": "string"}}
    judge |= {"calls_of": {"type": "string"}, "tool_calls": {"type": "boolean", "default": False}}
    structures, hooks = dict(_plugins("graphs")), dict(_plugins("hooks"))

    own = {key: _schema_of(kind) for key, kind in TEAM_KEYS.items()}
    own["structure"]["enum"] = list(structures)
    own["graph"] |= {"pattern": r":\w+$", "required": ["path"]}
    # `init` writes these with all their entries commented out.
    for key in ("safe_tools", "stand_ins"):
        own[key]["type"] = [own[key]["type"], "null"]
    own["agents"]["additionalProperties"] = {"anyOf": [_NOTHING, _settings(agent)]}
    del own["reward"]["type"]
    own["reward"]["anyOf"] = [
        {"type": "string", "examples": plugin_names("rewards")},
        {**_settings(judge), "required": ["model", "rubric"]},
        _NOTHING,
    ]
    with_settings = {name: _parameters(hook, ["team_file"]) for name, hook in hooks.items()}
    own["hooks"]["items"] = {
        "anyOf": [
            {"enum": list(hooks)},
            _TARGET,
            {
                "type": "object",
                "properties": with_settings,
                "patternProperties": {_TARGET["pattern"]: {}},
                "additionalProperties": False,
                "maxProperties": 1,
            },
        ]
    }
    options = [
        {
            "if": {"properties": {"structure": {"const": name}}, "required": ["structure"]},
            "then": {"properties": {"options": _parameters(structure, STRUCTURE_ARGUMENTS)}},
        }
        for name, structure in structures.items()
    ]
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "A mapl-flow team",
        **_settings(own | agent),
        "anyOf": [{"required": ["agents"]}, {"required": ["graph"]}],
        "dependencies": {
            "input": ["graph"],
            "output": ["graph"],
            "graph": {"properties": {"structure": False}},
        },
        "allOf": options,
    }


def _agent_settings() -> dict[str, Schema]:
    """Without LangChain's own fields."""
    names = [name for name in Agent.model_fields if name not in ReplyingModel.model_fields]
    fields = {name: Agent.model_fields[name] for name in (*names, "disable_streaming")}
    return {
        name: _with_default(_schema_of(field.rebuild_annotation()), field.default)
        for name, field in fields.items()
    }


def _settings(properties: dict[str, Schema]) -> Schema:
    # As a pattern, so that an editor allows these hundreds of names and does not offer them.
    others = {*litellm_arguments(), *Agent.model_fields} - {*properties, *TEAM_KEYS}
    names = sorted(name for name in others if not re.fullmatch(rf"_.*|{_PRICES}", name))
    return {
        "type": "object",
        "properties": properties,
        "patternProperties": {f"^({'|'.join([*names, _PRICES])})$": {}},
        "additionalProperties": False,
    }


def _with_default(schema: Schema, default: Any) -> Schema:
    return {**schema, "default": default} if isinstance(default, bool | int | float | str) else schema


def _plugins(group: Group) -> Iterator[tuple[str, Any]]:
    for name in plugin_names(group):
        # `mapl-flow plugins` says what is wrong with one that cannot be loaded.
        with suppress(InputError):
            yield name, load_plugin(group, name)


def _parameters(function: Any, given: Collection[str]) -> Schema:
    if not callable(function):
        return _NOTHING
    parameters = inspect.signature(function).parameters
    properties = {
        name: _with_default(_written_as(kind), parameters[name].default)
        for name, kind in parameter_types(function).items()
        if name not in given
    }
    return {
        "description": inspect.getdoc(function) or "",
        "type": ["object", "null"],
        "properties": properties,
        "additionalProperties": any(one.kind is one.VAR_KEYWORD for one in parameters.values()),
    }


def _written_as(annotation: Any) -> Schema:
    """A file gives an agent by its name, and a function as file.py:function."""
    kinds = list(alternatives(annotation))
    named = [str if kind is Agent or get_origin(kind) is Callable else kind for kind in kinds]
    return _schema_of(annotation if named == kinds else reduce(or_, named))


def _schema_of(annotation: Any) -> Schema:
    try:
        schema = TypeAdapter(annotation).json_schema()
    except PydanticUserError:
        return {}
    return {} if "$defs" in schema else schema
