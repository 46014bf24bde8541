"""Calling the function that a team file names, a structure or a user's `build`, with the file's options."""

import inspect
from collections.abc import Callable, Collection
from typing import Any

from mapl_flow.core.errors import InputError, describe, last_line, suggest
from mapl_flow.models.agent import Agent
from mapl_flow.teams.file.parsing import Section
from mapl_flow.teams.file.values import parameter_types, settings_in


def options_for(
    label: str, function: Callable[..., Any], written: Section, given: Collection[str]
) -> Section:
    """`given` are the function's parameters that are no options."""
    known = {name: kind for name, kind in parameter_types(function).items() if name not in given}
    takes_any = any(one.kind is one.VAR_KEYWORD for one in inspect.signature(function).parameters.values())
    options = settings_in(written, known)
    for key, place in options.places.items():
        if key in given or not (takes_any or key in known):
            fix = suggest(key, known) if known else "It takes none."
            raise place.error(f'{label} has no option "{key}". {fix}')
    return options


def build_graph(target: str, build: Any, agents: list[Agent], options: dict[str, Any]) -> Any:
    named = {agent.name: agent for agent in agents}
    given = [named] if agents or inspect.signature(build).parameters else []
    try:
        inspect.signature(build).bind(*given, **options)
    except TypeError as error:
        raise InputError(f"{target} is called as build(agents, **options), and cannot be: {error}.") from None
    try:
        return build(*given, **options)
    except Exception as error:
        line = last_line(error, getattr(getattr(build, "__code__", None), "co_filename", ""))
        known = f" The file's agents are: {', '.join(named) or 'none'}." * isinstance(error, KeyError)
        raise InputError(
            f"{target} failed{f' at its line {line}' * bool(line)}: {describe(error)}.{known}"
        ) from error
