"""`promote` and `rollback`: which version of a team is live, and which gets a share of its traffic."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

from mapl_flow.core.errors import InputError, MaplFlowError, finite
from mapl_flow.core.records import BASE
from mapl_flow.core.stats import RISK
from mapl_flow.core.versions import Version
from mapl_flow.evaluation.release_verdicts import release_verdict
from mapl_flow.evaluation.standings import standings, unsettled
from mapl_flow.store import Store, StoreLike, as_store
from mapl_flow.store.releases import Promotion, Traffic

if TYPE_CHECKING:
    from mapl_flow.teams.team import Team

logger = logging.getLogger(__name__)


class RefusedError(MaplFlowError):
    """A version was not promoted, as it did worse than the live one or got no verdict."""


def promote(
    team: "Team | str",
    version: Version | str,
    *,
    share: float | None = None,
    force: bool = False,
    store: StoreLike = None,
) -> str:
    """Make a version the live one, and return its name. `team` is a team or a team's name.

    With a `share` such as 0.1, only that share of the threads gets it, and the live version stays.
    One that did worse than the live version, or got no verdict, is refused unless forced.
    """
    opened = _store_of(team, store)
    traffic = opened.releases.traffic(name_of(team))
    return replace_live(team, version, traffic, opened, share=share, force=force)


def replace_live(
    team: "Team | str",
    version: Version | str,
    traffic: Traffic,
    store: Store,
    *,
    share: float | None = None,
    risk: float = RISK,
    force: bool = False,
) -> str:
    """As `promote`, and only if `traffic` still holds."""
    name, live, going = name_of(team), traffic.live, traffic.release
    if isinstance(version, Version) and version.team != name:
        raise InputError(f'{version} is a version of "{version.team}", and not of "{name}".')
    share = 1.0 if share is None else checked_share(share)
    chosen = _usable(team, str(version), store)
    if share < 1 and chosen == live:
        raise InputError(f"{chosen} is live, so it has all the traffic that no other version is given.")
    if share < 1 and going and going.version != chosen:
        raise InputError(
            f"{going.version} has {going.percent} of the traffic, and only one version can have a share. "
            f"End that first, with promote {going.version} or with rollback."
        )
    if chosen == live:
        if going:
            store.releases.withdraw(going)
        logger.info("%s is live already.", chosen)
        return chosen
    if going and going.version == chosen and share <= going.share:
        if share < going.share:
            store.releases.set_share(name, chosen, share, risk, replacing=traffic)
        return chosen
    against = objections(store, name, chosen, live)
    if against and not force:
        raise RefusedError(f"{' '.join(against)} To promote it all the same, add --force.")
    if share < 1:
        store.releases.set_share(name, chosen, share, risk, replacing=traffic)
    else:
        store.releases.add(Promotion(name, chosen, "force" if against else "promote"), replacing=traffic)
    if going and going.version != chosen:
        logger.warning("That ends the release of %s to %s of the traffic.", going.version, going.percent)
    if against:
        logger.warning("%s", " ".join(against))
    elif compared := standings(store.releases.scores(name), chosen, live):
        logger.info("%s", "\n".join(map(str, compared)))
    elif share == 1 and not (going and going.version == chosen):
        logger.warning("%s and %s have not been evaluated on the same tasks by one reward.", chosen, live)
    return chosen


def checked_share(share: float) -> float:
    if isinstance(share, bool) or not 0 < finite(share, "A share") <= 1:
        raise InputError(
            f"A share is above 0 and at most 1, such as 0.1 for a tenth of the threads, and not {share!r}. "
            "To take a share away, use rollback."
        )
    return float(share)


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
    for release in [
        one for one in store.releases.shares(team) if (one.version, one.against) == (version, live)
    ][-1:]:
        if (verdict := release_verdict(store, release)).holds_back:
            found.append(f"{version} did worse on its share of the traffic. {verdict}")
        elif verdict.problem:
            found.append(str(verdict))
    return found


def rollback(team: "Team | str", *, store: StoreLike = None) -> str:
    """End a release to a share, or else undo the last promotion. Returns the name of the version now live."""
    opened = _store_of(team, store)
    return roll_back(team, opened.releases.traffic(name_of(team)), opened)


def roll_back(team: "Team | str", traffic: Traffic, store: Store) -> str:
    """As `rollback`, and only if `traffic` still holds."""
    if traffic.release:
        store.releases.withdraw(traffic.release)
        return traffic.live
    name = name_of(team)
    stack = live_in_turn(store.releases.history(name))
    if len(stack) == 1:
        raise InputError(f'Team "{name}" is at base, with no promotion to undo.')
    store.releases.add(Promotion(name, _usable(team, stack[-2], store), "rollback"), replacing=traffic)
    return stack[-2]


def _store_of(team: "Team | str", given: StoreLike) -> Store:
    following = getattr(team, "follows", None)
    return following.store if following and given is None else as_store(given)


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
