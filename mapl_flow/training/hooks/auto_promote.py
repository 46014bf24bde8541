"""A hook that ends a release to a share of traffic as soon as its verdict is sure."""

import logging
import os
import threading
import time
from contextlib import suppress
from contextvars import Context

from mapl_flow.core.errors import InputError, describe
from mapl_flow.core.process.fork_safety import at_exit
from mapl_flow.core.records import Feedback, Run
from mapl_flow.evaluation.promotion import replace_live
from mapl_flow.evaluation.release_verdicts import release_verdict
from mapl_flow.store import Store, store_of
from mapl_flow.store.patience import PATIENCE
from mapl_flow.store.releases import SHARE, OvertakenError, Release
from mapl_flow.teams.hooks import Hooks, check_count

logger = logging.getLogger(__name__)

# After a look, it rests for a multiple of the time that the look took, within these seconds.
_REST_TIMES, _LEAST_REST, _MOST_REST = 30, 0.5, 120.0
# A run that fails, and feedback that another process takes, send no word.
_IDLE_SECONDS = 5.0
# By process, store and team. An app may load its team anew for each request.
_watchers: dict[tuple[int, str, str], "_Watcher"] = {}


class AutoPromote(Hooks):
    """Promote a version that has a share of traffic on a sure gain.

    Roll it back on a sure loss, on a sure rise in failures, or once `max_feedback` rated threads have left it
    undecided. With `promote=False` it only rolls back.
    """

    def __init__(self, *, promote: bool = True, max_feedback: int | None = None) -> None:
        if not isinstance(promote, bool):
            raise InputError(f"promote must be true or false, and not {promote!r:.60}.")
        self._promote = promote
        self._most = None if max_feedback is None else check_count("max_feedback", max_feedback)

    def on_share(self, release: Release, store: Store) -> None:
        self._wake(store, release.team)

    def on_feedback(self, run: Run, feedback: Feedback) -> None:
        if run.origin == "live" and any(tag.startswith(SHARE) for tag in run.tags):
            self._wake(store_of(run, None), run.team)

    def _wake(self, store: Store, team: str) -> None:
        key = (os.getpid(), store.database.name, team)
        (_watchers.get(key) or _watchers.setdefault(key, _Watcher(store, team))).wake(self)

    def decide(self, store: Store, team: str) -> bool:
        """Look at the team's release once, and end it if it is decided. Returns whether it was left going."""
        traffic = store.releases.traffic(team)
        if not (release := traffic.release):
            return False
        verdict = release_verdict(store, release)
        is_spent = self._most is not None and sum(side.rated for side in verdict.sides) >= self._most
        # The store lets one process through, of all that came to the same verdict.
        with suppress(OvertakenError):
            if verdict.holds_back or (is_spent and verdict.outcome == "undecided"):
                store.releases.withdraw(release)
                logger.warning('Team "%s": %s was rolled back. %s', team, release.version, verdict)
                return False
            if verdict.outcome == "better" and self._promote:
                replace_live(team, release.version, traffic, store)
                logger.warning('Team "%s": %s was promoted. %s', team, release.version, verdict)
                return False
        return True


class _Watcher:
    """Looks at a team's release on a thread of its own, for as long as the release goes on."""

    def __init__(self, store: Store, team: str) -> None:
        self._store, self._team = store, team
        self._changed = threading.Condition()
        self._is_wanted = self._is_exiting = False
        self._thread: threading.Thread | None = None
        self._told: str | None = None

    def wake(self, hook: AutoPromote) -> None:
        with self._changed:
            self._hook = hook
            if not self._is_wanted:
                self._is_wanted = True
                self._changed.notify()
            if not self._thread:
                thread = threading.Thread(target=self._watch, name="mapl-flow-release", daemon=True)
                # In an empty context, or the thread would be part of the run that woke it.
                Context().run(thread.start)
                self._thread = thread
                at_exit(self, _Watcher._finish)

    def _watch(self) -> None:
        while True:
            self._is_wanted, began = False, time.monotonic()
            is_going = self._look()
            rest = min(max(_REST_TIMES * (time.monotonic() - began), _LEAST_REST), _MOST_REST)
            with self._changed:
                if is_going:
                    self._changed.wait_for(lambda: self._is_exiting, rest)
                    self._changed.wait_for(lambda: self._is_exiting or self._is_wanted, _IDLE_SECONDS)
                if (self._is_exiting or not is_going) and not self._is_wanted:
                    self._thread = None
                    return

    def _look(self) -> bool:
        try:
            return self._hook.decide(self._store, self._team)
        except Exception as error:
            was, self._told = self._told, type(error).__name__
            if was != self._told:
                logger.warning('The release of team "%s" goes on for now. %s', self._team, describe(error))
            return True

    def _finish(self) -> None:
        """The command that gave the deciding feedback ends at once."""
        with self._changed:
            self._is_exiting = True
            self._changed.notify()
        if thread := self._thread:
            thread.join(PATIENCE)
