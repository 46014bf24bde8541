"""Checks of a structure's options, which may come from a team file and be of any type."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from mapl_flow.core.errors import InputError, SettingError, suggest
from mapl_flow.models.agent import Agent
from mapl_flow.teams.team import by_name

# Of rounds, layers and revisions.
MOST_REPEATS = 100
# These tell a team file's JSON Schema what `check_count` holds.
Rounds = Annotated[int, Field(ge=1, le=MOST_REPEATS)]
LayerCount = Annotated[int, Field(ge=2, le=MOST_REPEATS)]
Revisions = Annotated[int, Field(ge=0, le=MOST_REPEATS)]


def bad_option(option: str, value: object, fix: str) -> SettingError:
    return SettingError(option, f'The option "{option}" cannot be {value!r:.60}. {fix}')


def check_count(option: str, value: object, least: int, most: int = MOST_REPEATS) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise bad_option(option, value, f"Give a whole number from {least} to {most}.")


def check_flag(option: str, value: object) -> None:
    if not isinstance(value, bool):
        raise bad_option(option, value, "Give true or false.")


def cast_role(
    structure: str, option: str, value: Agent | str | None, agents: Sequence[Agent], least: int
) -> tuple[list[Agent], list[Agent], Agent | None]:
    """The whole team, the `least` or more in it who do not have the special role, and the one who does."""
    named = by_name(agents)
    if isinstance(value, str):
        if value not in named:
            raise bad_option(option, value, f"No agent has that name. {suggest(value, named)}")
        value = named[value]
    if not isinstance(value, Agent | None):
        raise bad_option(option, value, f"Give the name of one of the agents: {', '.join(named)}.")
    others = [agent for agent in agents if agent is not value]
    if len(others) < least:
        wanted = ("one agent" if least == 1 else f"{least} agents") + f" besides its {option}" * bool(value)
        raise InputError(
            f'The structure "{structure}" needs at least {wanted}, and has {len(others)}. Add an agent.'
        )
    joins = [value] if value and len(others) == len(agents) else []
    return [*agents, *joins], others, value


def cast_aggregator(
    structure: str, value: Agent | str | None, agents: Sequence[Agent], least: int
) -> tuple[list[Agent], list[Agent], Agent]:
    """As `cast_role`, for an aggregator that is by default the last agent."""
    value = agents[-1] if value is None and agents else value
    everyone, proposers, aggregator = cast_role(structure, "aggregator", value, agents, least)
    assert aggregator
    return everyone, proposers, aggregator
