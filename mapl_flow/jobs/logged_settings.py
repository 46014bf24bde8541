"""An evaluation or a rollout of a task that an app has logged: the config and the context that it had."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from mapl_flow.core.records import Task, digest
from mapl_flow.data.feedback.logs import in_pages
from mapl_flow.runtime.recording.starts import is_lost
from mapl_flow.runtime.recording.states import as_mapping
from mapl_flow.runtime.state_codec import Decoder
from mapl_flow.store import Store
from mapl_flow.store.earlier_runs import app_starts

# The "config", "metadata" and "context" of a run's start, still encoded, and whether it had a "thread".
Settings = Mapping[str, Any]
_PARTS = ("config", "metadata", "context", "defaults")


def logged_settings(store: Store, team: str, tasks: Sequence[Task]) -> Iterator[list[Settings]]:
    """The distinct ones of each task in turn, and none if no app has logged it.

    Their order is by chance, and yet the same in every job, so that runs which are compared are given alike.
    """
    for ids in in_pages(task.id for task in tasks):
        found = app_starts(store, team, set(ids), _PARTS)
        for task in ids:
            own = [settings_in(start) | {"thread": bool(thread)} for thread, start in found.get(task, ())]
            distinct = {digest([task, identity(one)]): one for one in reversed(own)}
            yield [distinct[key] for key in sorted(distinct)]


def settings_in(start: Mapping[str, Any] | None) -> dict[str, Any]:
    """Without the graph's own defaults, which are those of the graph that is tried."""
    start = start or {}
    found = {"context": start.get("context")}
    for part in ("config", "metadata"):
        given = (start.get(part) or {}).items()
        found[part] = {key: one for key, one in given if key not in start.get("defaults", ())}
    return found


def identity(settings: Settings) -> Any:
    """Metadata often has an id for each request."""
    return settings["config"], settings["context"]


def restored(settings: Settings, decode: Decoder) -> tuple[dict[str, Any], dict[str, Any], Any]:
    """The config, the metadata and the context. What the log lacks, such as a key, keeps its default."""
    config, metadata = (
        {key: decode(one) for key, one in settings[part].items() if not is_lost(key, one)}
        for part in ("config", "metadata")
    )
    logged = settings["context"]
    context = decode(logged)
    if isinstance(logged, Mapping) and logged.get("$") == "object":
        lost = [key for key, one in logged["fields"].items() if is_lost(key, one)]
        # Its class may have fields with no default.
        with suppress(Exception):
            defaults = as_mapping(type(context)()) if lost else {}
            for key in lost:
                object.__setattr__(context, key, defaults[key])
    return config, metadata, context
