"""Finding structures, rewards, trainers and credit rules by name, and a user's code by `file.py:name`."""

import re
import sys
from importlib.metadata import entry_points
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from mapl_flow.errors import InputError, accepts, describe, last_line, suggest
from mapl_flow.extras import EXTRAS, missing_extra
from mapl_flow.hooks import Hooks
from mapl_flow.records import digest
from mapl_flow.rewards import Reward, reward_name

Group = Literal["graphs", "rewards", "trainers", "credit"]
NOUNS: dict[Group, str] = {
    "graphs": "structure",
    "rewards": "reward",
    "trainers": "trainer",
    "credit": "credit rule",
}


def plugin_names(group: Group) -> list[str]:
    return sorted(entry_points(group=f"mapl_flow.{group}").names)


def load_plugin(group: Group, name: str) -> Any:
    found = entry_points(group=f"mapl_flow.{group}", name=name)
    label = f'The {NOUNS[group]} "{name}"'
    if not found:
        raise InputError(f'There is no {NOUNS[group]} "{name}". {suggest(name, plugin_names(group))}')
    try:
        return found[name].load()
    except Exception as error:
        absent = (error.name or "").partition(".")[0] if isinstance(error, ModuleNotFoundError) else None
        for extra, modules in EXTRAS.items():
            if absent in modules:
                raise missing_extra(extra, label) from error
        raise InputError(f"{label} ({found[name].value}) could not be loaded: {describe(error)}") from error


def load_reward(reward: Reward | str, folder: Path = Path()) -> Reward:
    """A reward from its registered name or from `file.py:function`. A function is returned as it is."""
    if isinstance(reward, str):
        reward = load_target(reward, folder) if ".py" in reward else load_plugin("rewards", reward)
    if not callable(reward):
        raise InputError(f"A reward is a function of (task, run), and {reward!r:.60} is not a function.")
    if not accepts(reward, 2):
        name = reward_name(reward).partition("@")[0]
        raise InputError(f'The reward "{name}" must take two arguments. Write it as: def {name}(task, run)')
    return reward


def is_target(value: Any) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(r"[^\n]+\.py:\w+", value))


def load_hook(target: str, folder: Path = Path()) -> Hooks:
    hook = load_target(target, folder)
    if not (isinstance(hook, type) and issubclass(hook, Hooks)):
        raise InputError(f'The hook "{target}" must be a subclass of mapl_flow.Hooks.')
    try:
        return hook()
    except Exception as error:
        raise InputError(
            f'The hook "{target}" could not be made with no arguments: {describe(error)}'
        ) from error


def load_target(target: str, folder: Path = Path()) -> Any:
    file, _, name = target.rpartition(":")
    if not file.endswith(".py") or not name:
        raise InputError(f'"{target}" does not name a function or class. Write it as file.py:name.')
    path = folder / Path(file).expanduser()
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check the path before the colon.")
    module = _import_file(path)
    if not hasattr(module, name):
        own = [
            key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__
        ]
        raise InputError(f'{path} has no "{name}". ' + (suggest(name, own) if own else "Define it there."))
    return getattr(module, name)


def _import_file(path: Path) -> ModuleType:
    file = path.resolve()
    name = f"mapl_flow_user_{digest([str(file), file.stat().st_mtime_ns])}"
    if name in sys.modules:
        return sys.modules[name]
    spec = spec_from_file_location(name, file)
    assert spec and spec.loader
    module = sys.modules[name] = module_from_spec(spec)
    # So that it can import its neighbours. They come last, and cannot shadow an installed package.
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        del sys.modules[name]
        line = last_line(error, str(file))
        place = f"{path}, line {line}" if line else path
        raise InputError(f"{place} could not be run: {describe(error)}") from error
    return module
