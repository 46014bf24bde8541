"""Rewards of different sources are on different scales, so whatever learns from logs reads one source."""

import logging
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from datetime import datetime
from typing import Any

from mapl_flow.core.errors import InputError, suggest
from mapl_flow.core.records import Feedback, Preference, Run, deciding

logger = logging.getLogger(__name__)


class Edits:
    """Of the edits of one reward, only the last to be used counts, or the one that `wanted` names in full."""

    def __init__(self, runs: Iterable[Run] = (), preferences: Iterable[Preference] = ()) -> None:
        self._used: dict[str, datetime] = {}
        for preference in preferences:
            self._note(source_of(preference), preference.created_at)
        for run in runs:
            self.add(run)

    def add(self, run: Run) -> None:
        for feedback in run.feedback:
            if feedback.value is not None:
                self._note(source_of(feedback), feedback.created_at)
        for credit in run.credits:
            self._note(credit.reward, credit.created_at)

    def _note(self, source: str, time: datetime) -> None:
        self._used[source] = max(time, self._used.get(source, time))

    def outdated(self, wanted: str | None) -> set[str]:
        edits = [name for name in self._used if re.search(r"@[0-9a-f]{6}$", name)]
        edits.sort(key=lambda name: (name == wanted, self._used[name]))
        return set(edits) - set({name.rpartition("@")[0]: name for name in edits}.values())


def source_of(feedback: Feedback | Preference) -> str:
    return "person" if feedback.source == "person" else feedback.name or feedback.source


def latest_from(run: Run, source: str | None, agent: str | None = None) -> Feedback | None:
    """The source's latest reward for the team, or for one agent. None stands for any source.

    Among people, it is the rating that most of them side with.
    """
    if source == "person":
        return deciding([one for one in run.ratings if one.agent == agent])
    given = (f for f in reversed(run.feedback) if f.agent == agent and source in (None, source_of(f)))
    # A reward that is asked again and gives no value has taken its earlier one back. One that fails has not.
    latest = next((f for f in given if f.value is not None or (source and not f.error)), None)
    return latest if latest and latest.value is not None else None


def reward_from(run: Run, source: str, agent: str | None = None) -> float | None:
    latest = latest_from(run, source, agent)
    return latest.value if latest else None


def sources_named(wanted: str | None, sources: Collection[str]) -> list[str]:
    """A reward's name stands for it with any hash, and None for every source."""
    named = [name for name in sources if wanted in (None, name, name.partition("@")[0])]
    if wanted is not None and not named:
        choices = suggest(wanted, sources) if sources else "No run has a reward."
        raise InputError(f'No run has a reward from "{wanted}". {choices}')
    return named


def best_source(
    sources: Collection[str], wanted: str | None, worth: Callable[[str], Any], *, warn: bool = True
) -> str:
    """Of the sources that `wanted` names, the first that is worth the most. Empty if there is none."""
    options = sources_named(wanted, sources)
    chosen = max(options, key=worth, default="")
    if warn and len(options) > 1:
        logger.warning(
            'Using the rewards from "%s" and not those from %s. Choose with --reward-source.',
            chosen,
            ", ".join(f'"{name}"' for name in options if name != chosen),
        )
    return chosen


def sources_in(runs: Sequence[Run], wanted: str | None, *, of_agents: bool = False) -> list[str]:
    """Those of the team's rewards, or of single agents', that are not outdated. People come first."""
    given = (f for run in runs for f in run.feedback if f.value is not None and bool(f.agent) == of_agents)
    current = set(map(source_of, given)) - Edits(runs).outdated(wanted)
    return sorted(current, key=lambda name: (name != "person", name))


def choose_source(runs: Sequence[Run], wanted: str | None, *, of_agents: bool = False) -> str:
    """`wanted`, or if that is None, the source that has rewarded the most runs."""

    def rewarded(source: str) -> int:
        return sum(reward_from(run, source) is not None for run in runs)

    return best_source(sources_in(runs, wanted, of_agents=of_agents), wanted, rewarded)
