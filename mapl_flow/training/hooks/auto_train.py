"""A hook that lets a live team improve by itself. auto_train_process.py does the work."""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mapl_flow.core.errors import InputError, suggest
from mapl_flow.core.process import rank
from mapl_flow.core.process.plugins import plugin_names
from mapl_flow.core.records import Correction, Feedback, Preference, Run
from mapl_flow.evaluation.promotion import checked_share
from mapl_flow.rewards import is_scored
from mapl_flow.store import Store, store_of
from mapl_flow.store.releases import Release
from mapl_flow.teams.hooks import Hooks, check_count
from mapl_flow.training.hooks.auto_promote import AutoPromote
from mapl_flow.training.hooks.auto_train_schedule import Rounds


class AutoTrain(Hooks):
    """Train, evaluate and promote in another process, after every `every` new feedbacks.

    The new version is set against the live one on `tasks`, by `reward` or else the team's, and is promoted
    only on a gain whose interval is above zero. With `agent`, it is scored on that agent's logged prompts.
    With a `share`, it gets that share of the traffic instead, and feedback decides, as with `AutoPromote`.
    That needs no reward. `settings` are the trainer's. Paths are relative to the team file.
    """

    def __init__(
        self,
        team_file: str | os.PathLike[str],
        algorithm: str = "kto",
        *,
        every: int = 100,
        tasks: str | None = None,
        reward: str | None = None,
        agent: str | None = None,
        settings: Mapping[str, Any] | None = None,
        share: float | None = None,
        max_feedback: int = 10_000,
    ) -> None:
        file = Path(team_file).resolve()
        if not file.is_file():
            raise InputError(f"There is no team file {team_file}.")
        if algorithm not in (trainers := plugin_names("trainers")):
            raise InputError(f'There is no trainer "{algorithm}". {suggest(algorithm, trainers)}')
        if not isinstance(settings, Mapping | None) or not isinstance(reward, str | None):
            raise InputError("settings must be a mapping, and reward a name or file.py:function.")
        if share is not None and checked_share(share) == 1:
            raise InputError("share must be below 1. To promote a version outright, leave it out.")
        self._decider = Hooks() if share is None else AutoPromote(max_feedback=max_feedback)
        self._every = check_count("every", every)
        job: dict[str, Any] = {
            "team_file": file,
            "algorithm": algorithm,
            "every": every,
            "tasks": tasks,
            "reward": reward,
        }
        job |= {"agent": agent, "settings": dict(settings or {}), "share": share and float(share)}
        self._job = json.dumps(job, default=str)
        self._lock = threading.Lock()
        self._child: subprocess.Popen[bytes] | None = None

    def on_share(self, release: Release, store: Store) -> None:
        self._decider.on_share(release, store)

    def on_feedback(self, run: Run, feedback: Feedback) -> None:
        self._decider.on_feedback(run, feedback)
        if not is_scored(feedback):
            self._start_if_due(run)

    def on_label(self, run: Run, label: Preference | Correction) -> None:
        if isinstance(label, Correction) or not is_scored(label):
            self._start_if_due(run)

    def _start_if_due(self, run: Run) -> None:
        store = store_of(run, None)
        rounds = Rounds(store, run.team)
        with self._lock:
            if (
                (self._child and self._child.poll() is None)
                or not rounds.is_due(self._every)
                or rounds.is_busy()
            ):
                return
            # Not among the arguments, where anyone could read its password.
            url = store.database.engine.url.render_as_string(hide_password=False)
            inherited = {name: value for name, value in os.environ.items() if name not in rank.VARIABLES}
            with rounds.log.open("ab") as log:
                self._child = subprocess.Popen(
                    [sys.executable, "-m", "mapl_flow.training.hooks.auto_train_process", self._job],
                    env={
                        **inherited,
                        "MAPL_FLOW_STORE": url,
                        "MAPL_FLOW_WEIGHTS": str(store.trainings.weights),
                    },
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    # It outlives the command that gave the feedback, and that command's Ctrl-C.
                    start_new_session=True,
                )
