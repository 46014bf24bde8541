"""Calling the function that a team file names, a structure, a `build` or a factory, with its options."""

import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mapl_flow.core.errors import InputError, accepts, describe, last_line, suggest
from mapl_flow.core.process.user_code import is_target, load_module_target, load_target
from mapl_flow.models.agent import Agent
from mapl_flow.teams.file.parsing import Section
from mapl_flow.teams.file.project import check_target
from mapl_flow.teams.file.values import parameter_types, settings_in
from mapl_flow.teams.graph_factory import Factory, asks_for, is_deferred
from mapl_flow.teams.graph_io import Graph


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


def load_graph(target: str, folder: Path) -> Any:
    """A graph, or a function that makes one."""
    check_target(target)
    return (load_target if is_target(target) else load_module_target)(target, folder)


def is_factory(function: Callable[..., Any], agents: list[Agent]) -> bool:
    """Whether it takes a run's config or runtime, and not a team's agents."""
    parameters = list(inspect.signature(function).parameters.values())
    if not parameters or parameters[0].name == "agents":
        return False
    if asks_for(parameters[0]) or [*map(asks_for, parameters)] == [None, "runtime"]:
        return True
    return not agents and len(parameters) == 1 and not accepts(function, 0)


def first_graph(target: str, make: Callable[..., Any], options: dict[str, Any]) -> tuple[Factory, Graph]:
    fix = ' It is first called outside any run. A team file gives what its config must hold under "options".'
    with _explained(target, make, fix):
        return Factory(make).first_graph(options)


def build_graph(
    target: str, build: Any, agents: list[Agent], options: dict[str, Any]
) -> tuple[Factory | None, Any]:
    """One that is async or a context manager may hold connections, so each run calls it again."""
    named = {agent.name: agent for agent in agents}
    given = [named] if agents or inspect.signature(build).parameters else []
    try:
        inspect.signature(build).bind(*given, **options)
    except TypeError as error:
        raise InputError(f"{target} is called as build(agents, **options), and cannot be: {error}.") from None
    with _explained(target, build, f" The file's agents are: {', '.join(named) or 'none'}." * bool(given)):
        if not is_deferred(made := build(*given, **options)):
            return None, made
        waiting = [made]

        def make() -> Any:
            return waiting.pop() if waiting else build(*given, **options)

        make.__name__ = getattr(build, "__name__", "graph")
        return Factory(make).first_graph({})


@contextmanager
def _explained(target: str, function: Any, if_key_is_missing: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        line = last_line(
            error, getattr(getattr(inspect.unwrap(function), "__code__", None), "co_filename", "")
        )
        fix = if_key_is_missing * isinstance(error, KeyError)
        raise InputError(
            f"{target} failed{f' at its line {line}' * bool(line)}: {describe(error).rstrip('.')}.{fix}"
        ) from error
