"""Finding structures, rewards, trainers, credit rules and hooks by name."""

import inspect
import sys
from collections.abc import Mapping
from functools import lru_cache
from importlib.metadata import EntryPoints, entry_points
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from mapl_flow.errors import InputError, accepts, describe, suggest
from mapl_flow.extras import EXTRAS, missing_extra
from mapl_flow.hooks import Hooks
from mapl_flow.rewards import Reward, reward_name
from mapl_flow.targets import load_target

Group = Literal["graphs", "rewards", "trainers", "credit", "hooks"]
NOUNS: dict[Group, str] = {
    "graphs": "structure",
    "rewards": "reward",
    "trainers": "trainer",
    "credit": "credit rule",
    "hooks": "hook",
}


@lru_cache(maxsize=16)
def _installed(group: Group, _path: tuple[str, ...]) -> EntryPoints:
    """Kept for each search path, as finding them reads the metadata of every package."""
    return entry_points(group=f"mapl_flow.{group}")


def plugin_names(group: Group) -> list[str]:
    return sorted(_installed(group, tuple(sys.path)).names)


def load_plugin(group: Group, name: str) -> Any:
    found = _installed(group, tuple(sys.path)).select(name=name)
    label = f'The {NOUNS[group]} "{name}"'
    if not found:
        raise InputError(f'There is no {NOUNS[group]} "{name}". {suggest(name, plugin_names(group))}')
    try:
        return found[name].load()
    except (Exception, SystemExit) as error:
        absent = (error.name or "").partition(".")[0] if isinstance(error, ModuleNotFoundError) else None
        for extra, modules in EXTRAS.items():
            if absent in modules:
                raise missing_extra(extra, label) from error
        raise InputError(f"{label} ({found[name].value}) could not be loaded: {describe(error)}") from error


def load_reward(reward: Reward | str, folder: Path = Path()) -> Reward:
    """From a registered name, `file.py:function`, a judge's YAML file or a reward model's folder."""
    if isinstance(reward, str) and reward.lower().endswith((".yaml", ".yml")):
        # team_file imports this module.
        from mapl_flow.team_file import load_judge

        return load_judge(folder / Path(reward).expanduser())
    if isinstance(reward, PathLike) or (isinstance(reward, str) and reward not in plugin_names("rewards")):
        saved = folder / Path(reward).expanduser()
        if isinstance(reward, PathLike) or saved.is_dir():
            from mapl_flow.rewards.learned import RewardModel

            return RewardModel(saved)
    if isinstance(reward, dict):
        raise InputError("A reward is a function, and not a dict. For a judge, give Judge(model, rubric).")
    if isinstance(reward, str):
        reward = load_target(reward, folder) if ".py" in reward else load_plugin("rewards", reward)
    if not callable(reward):
        raise InputError(f"A reward is a function of (task, run), and {reward!r:.60} is not a function.")
    if not accepts(reward, 2):
        name = reward_name(reward).partition("@")[0]
        raise InputError(
            f'The reward "{name}" must take two arguments. Write it as a function of (task, run).'
        )
    return reward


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
