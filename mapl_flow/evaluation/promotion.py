"""`promote` and `rollback`: which version of a team is live."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

from mapl_flow.core.errors import InputError, MaplFlowError
from mapl_flow.core.records import BASE
from mapl_flow.core.versions import Version
from mapl_flow.evaluation.standings import standings, unsettled
from mapl_flow.store import Store, StoreLike, as_store
from mapl_flow.store.releases import Promotion

if TYPE_CHECKING:
    from mapl_flow.teams.team import Team

logger = logging.getLogger(__name__)


class RefusedError(MaplFlowError):
    """A version was not promoted, as it evaluated worse than the live one or got no verdict."""


def promote(
    team: "Team | str", version: Version | str, *, force: bool = False, store: StoreLike = None
) -> str:
    """Make a version the live one, and return its name. `team` is a team or a team's name.

    One that evaluated worse than the live version, or got no verdict, is refused unless forced.
    """
    opened = as_store(store)
    return replace_live(team, version, opened.releases.live(name_of(team)), opened, force=force)


def replace_live(team: "Team | str", version: Version | str, live: str, store: Store, *, force: bool) -> str:
    """As `promote`, and only if `live` is still the live version."""
    name = name_of(team)
    if isinstance(version, Version) and version.team != name:
        raise InputError(f'{version} is a version of "{version.team}", and not of "{name}".')
    chosen = _usable(team, str(version), store)
    if chosen == live:
        logger.info("%s is live already.", chosen)
        return chosen
    against = objections(store, name, chosen, live)
    if against and not force:
        raise RefusedError(f"{' '.join(against)} To promote it all the same, add --force.")
    store.releases.add(Promotion(name, chosen, "force" if against else "promote"), replacing=live)
    if against:
        logger.warning("%s", " ".join(against))
    elif compared := standings(store.releases.scores(name), chosen, live):
        logger.info("%s", "\n".join(map(str, compared)))
    else:
        logger.warning("%s and %s have not been evaluated on the same tasks by one reward.", chosen, live)
    return chosen


def objections(store: Store, team: str, version: str, live: str) -> list[str]:
    """Why a version should not take the live one's place."""
    evaluations = store.releases.scores(team)
    found = [
        str(one) if one.verdict.problem else f"{version} evaluated worse than the live version. {one}"
        for one in standings(evaluations, version, live)
        if one.verdict.holds_back
    ]
    if problem := unsettled(evaluations, version):
        found.append(problem)
    return found


def rollback(team: "Team | str", *, store: StoreLike = None) -> str:
    """Undo the last promotion that is not undone yet, and return the name of the version now live."""
    opened, name = as_store(store), name_of(team)
    stack = live_in_turn(opened.releases.history(name))
    if len(stack) == 1:
        raise InputError(f'Team "{name}" is at base, with no promotion to undo.')
    opened.releases.add(Promotion(name, _usable(team, stack[-2], opened), "rollback"), replacing=stack[-1])
    return stack[-2]


def live_in_turn(history: Sequence[Promotion]) -> list[str]:
    """The live version, last, and before it those that rollbacks would return to."""
    stack = [BASE]
    for promotion in history:
        stack = stack[:-1] if promotion.kind == "rollback" else [*stack, promotion.version]
    return stack


def _usable(team: "Team | str", name: str, store: Store) -> str:
    """A version's own name, if the team could run it."""
    found = store.version(name_of(team), name)
    if found and not isinstance(team, str):
        team.with_version(found)
    for artifact in found.artifacts.values() if found else ():
        if not artifact.path.exists():
            raise InputError(
                f'The weights of version {found} are not at {artifact.path}. Keep the "weights" folder '
                "beside the store, or name it with MAPL_FLOW_WEIGHTS."
            )
    return found.name if found else BASE


def name_of(team: "Team | str") -> str:
    name = team if isinstance(team, str) else getattr(team, "name", None)
    if not isinstance(name, str):
        raise InputError(f"Give a Team or a team's name, and not {team!r:.60}.")
    return name
