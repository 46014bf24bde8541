"""Finding structures, rewards, trainers, credit rules and hooks by name."""

import sys
from functools import lru_cache
from importlib.metadata import EntryPoints, entry_points
from typing import Any, Literal

from mapl_flow.core.errors import InputError, describe, suggest
from mapl_flow.core.process.extras import EXTRAS, missing_extra

Group = Literal["graphs", "rewards", "trainers", "credit", "hooks", "artifacts"]
NOUNS: dict[Group, str] = {
    "graphs": "structure",
    "rewards": "reward",
    "trainers": "trainer",
    "credit": "credit rule",
    "hooks": "hook",
    "artifacts": "artifact",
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
