"""`promote` and `rollback`: which version of a team is live."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from mapl_flow.errors import InputError, MaplFlowError
from mapl_flow.intervals import Difference, paired
from mapl_flow.records import BASE
from mapl_flow.store import Store, StoreLike, as_store
from mapl_flow.store.releases import Promotion, Scores
from mapl_flow.tally import counted
from mapl_flow.versions import Version

if TYPE_CHECKING:
    from mapl_flow.team import Team

logger = logging.getLogger(__name__)


class WorseError(MaplFlowError):
    """A version evaluated worse than the live one, and was not promoted."""


@dataclass(frozen=True)
class Standing:
    """Two versions' evaluations by one reward, over the tasks that both were given."""

    ours: Scores
    theirs: Scores
    difference: Difference | None
    # How many more of those tasks got no score with ours.
    more_failed: int

    @property
    def worse(self) -> bool:
        return self.more_failed > 0 or bool(self.difference and self.difference.mean < -1e-12)

    def __str__(self) -> str:
        found = []
        if gap := self.difference:
            ends = f" ({gap.ci95[0]:+.3f} to {gap.ci95[1]:+.3f})" if gap.ci95 else ""
            found.append(f"scored {gap.mean:+.3f}{ends} on {counted(gap.n, 'task')}")
        if self.more_failed > 0:
            found.append(f"failed on {counted(self.more_failed, 'more task')}")
        by = f"as agent {self.ours.agent}" if self.ours.agent else f"by {self.ours.reward.partition('@')[0]}"
        return f"Against {self.theirs.version}, {self.ours.version} {' and '.join(found)}, {by}."


def standings(evaluations: Sequence[Scores], version: str, against: str) -> list[Standing]:
    """For each reward that has scored both versions on some tasks. `evaluations` are newest first."""
    found, others = [], _merged(evaluations, against)
    for key, ours in _merged(evaluations, version).items():
        if theirs := others.get(key):
            shared = ours.scores.keys() & theirs.scores.keys()
            more = sum((ours.scores[task] is None) - (theirs.scores[task] is None) for task in shared)
            if (gap := paired(ours.values, theirs.values)) or more > 0:
                found.append(Standing(ours, theirs, gap, more))
    return found


def _merged(evaluations: Sequence[Scores], version: str) -> dict[tuple[str, str | None], Scores]:
    """Each task's newest score, so that a quick look at a few tasks does not undo a large evaluation."""
    merged: dict[tuple[str, str | None], Scores] = {}
    for one in (one for one in evaluations if one.version == version):
        newer = merged.get((one.reward, one.agent), one)
        merged[one.reward, one.agent] = replace(newer, scores={**one.scores, **newer.scores})
    return merged


def promote(
    team: "Team | str", version: Version | str, *, force: bool = False, store: StoreLike = None
) -> str:
    """Make a version the live one, and return its name. `team` is a team or a team's name.

    One that evaluated worse than the live version is refused, unless forced.
    """
    opened = as_store(store)
    return replace_live(team, version, opened._releases.live(name_of(team)), opened, force=force)


def replace_live(team: "Team | str", version: Version | str, live: str, store: Store, *, force: bool) -> str:
    """As `promote`, and only if `live` is still the live version."""
    name = name_of(team)
    if isinstance(version, Version) and version.team != name:
        raise InputError(f'{version} is a version of "{version.team}", and not of "{name}".')
    chosen = _usable(team, str(version), store)
    if chosen == live:
        logger.info("%s is live already.", chosen)
        return chosen
    compared = standings(store._releases.scores(name), chosen, live)
    worse = " ".join(str(standing) for standing in compared if standing.worse)
    if worse and not force:
        raise WorseError(
            f"{chosen} evaluated worse than the live version. {worse} To promote it, add --force."
        )
    store._releases.add(Promotion(name, chosen, "force" if worse else "promote"), replacing=live)
    for standing in compared:
        logger.log(logging.WARNING if standing.worse else logging.INFO, "%s", standing)
    if not compared:
        logger.warning("%s and %s have not been evaluated on the same tasks by one reward.", chosen, live)
    return chosen


def rollback(team: "Team | str", *, store: StoreLike = None) -> str:
    """Undo the last promotion that is not undone yet, and return the name of the version now live."""
    opened, name = as_store(store), name_of(team)
    stack = live_in_turn(opened._releases.history(name))
    if len(stack) == 1:
        raise InputError(f'Team "{name}" is at base, with no promotion to undo.')
    opened._releases.add(Promotion(name, _usable(team, stack[-2], opened), "rollback"), replacing=stack[-1])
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
