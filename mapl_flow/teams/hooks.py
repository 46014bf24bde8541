"""Hooks: a user's code that is called as a training goes, and when a live team gets feedback."""

import inspect
import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from mapl_flow.core.errors import InputError, accepts, describe, suggest
from mapl_flow.core.process.plugins import load_plugin
from mapl_flow.core.process.user_code import load_target
from mapl_flow.core.records import Correction, Feedback, Preference, Run
from mapl_flow.core.versions import Version
from mapl_flow.store import Store
from mapl_flow.store.releases import Release

logger = logging.getLogger(__name__)


class Hooks:
    """Override any of these. They are called on the thread that trains, runs or gives the feedback."""

    def on_train_start(self, training: Any) -> None:
        """A `Training` starts, or is resumed. `training.stop(reason)` ends it early, with a version."""

    def on_run_end(self, run: Run) -> None:
        """A rollout has ended and is in the store."""

    def on_feedback(self, run: Run, feedback: Feedback) -> None:
        """A training's reward has scored a run, or a live team's run was given a reward."""

    def on_label(self, run: Run, label: Preference | Correction) -> None:
        """A live team's run was preferred to another, or corrected. A preferred one has no calls here."""

    def on_share(self, release: Release, store: Store) -> None:
        """A live run is about to start, on one side or the other of a release to a share of traffic."""

    def on_step(self, step: int, metrics: Mapping[str, float]) -> None:
        """A step has ended. The first is 1."""

    def on_iteration(self, iteration: int) -> None:
        """A pass over all the training data has ended. The first is 1."""

    def on_checkpoint(self, step: int, path: Path) -> None:
        """A checkpoint is on disk. The next one replaces it."""

    def on_train_end(self, version: Version) -> None:
        """The new version is in the store."""


def check_hooks(hooks: Iterable[Hooks]) -> list[Hooks]:
    """Refuse a hook that would never be called, or would fail every time."""
    checked = list(hooks) if isinstance(hooks, Iterable) else [hooks]
    events = {
        name: inspect.signature(method) for name, method in vars(Hooks).items() if name.startswith("on_")
    }
    for hook in checked:
        if not isinstance(hook, Hooks):
            raise InputError(f"A hook is an instance of a subclass of mapl_flow.Hooks, not {hook!r:.60}.")
        for name in [name for name in dir(type(hook)) if name.startswith("on_")]:
            label = f"The hook {type(hook).__name__}.{name}"
            if name not in events:
                raise InputError(f"{label} would never be called. {suggest(name, events)}")
            if not accepts(getattr(hook, name), len(events[name].parameters) - 1):
                raise InputError(f"{label} must take ({', '.join(events[name].parameters)}).")
    return checked


def call_hooks(hooks: Iterable[Hooks], event: str, *arguments: Any) -> None:
    """A hook that raises is named, and does not cost the user the training."""
    for hook in hooks:
        try:
            getattr(hook, event)(*arguments)
        except (Exception, SystemExit) as error:
            logger.warning("The hook %s.%s failed: %s", type(hook).__name__, event, describe(error))


def check_count(name: str, value: Any) -> int:
    if type(value) is not int or value < 1:
        raise InputError(f"{name} must be a whole number, 1 or more, and not {value!r:.60}.")
    return value


def find_hook(target: str, folder: Path) -> Any:
    return load_target(target, folder) if ".py" in target else load_plugin("hooks", target)


def load_hook(target: str, team_file: Path, folder: Path = Path(), settings: Mapping[str, Any] = {}) -> Hooks:
    """From a registered name or `file.py:name`. A class that takes `team_file` is given it."""
    hook = find_hook(target, folder)
    if isinstance(hook, Hooks) and not settings:
        return hook
    if not (isinstance(hook, type) and issubclass(hook, Hooks)):
        raise InputError(f'The hook "{target}" must be a subclass of mapl_flow.Hooks.')
    own = {"team_file": team_file} if "team_file" in inspect.signature(hook).parameters else {}
    try:
        return hook(**{**own, **settings})
    except Exception as error:
        given = "these settings" if settings else "no arguments"
        raise InputError(f'The hook "{target}" could not be made with {given}: {describe(error)}') from error
