"""Starting where a logged run started: with its config, its thread's state, its input and its memory."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import MISSING, fields
from typing import Any

from pydantic import BaseModel

from mapl_flow.core.credentials import HIDDEN
from mapl_flow.core.records import Task, digest, new_id
from mapl_flow.data.feedback.logs import in_pages
from mapl_flow.jobs.deadlines import with_time_left
from mapl_flow.runtime.recording.entrypoints import is_entrypoint
from mapl_flow.runtime.recording.starts import is_lost
from mapl_flow.runtime.sandbox.memory import Memory, Past
from mapl_flow.runtime.state_codec import Decoder, as_json, has_opaque
from mapl_flow.store import Store
from mapl_flow.store.earlier_runs import app_starts
from mapl_flow.teams.graph_io import logged_state
from mapl_flow.teams.team import Team

logger = logging.getLogger(__name__)

# A run's start, still encoded. For a task, it is as `app_starts` gives it.
Start = Mapping[str, Any]
_PARTS = ("config", "metadata", "context", "defaults", "resumes", "pause", "input", "checkpoints", "memory")


def logged_starts(store: Store, team: str, tasks: Sequence[Task]) -> Iterator[list[Start]]:
    """The distinct ones of each task in turn, and none if no app has logged it.

    Their order is by chance, and yet the same in every job, so that runs which are compared are given alike.
    """
    by_id = iter(tasks)
    for ids in in_pages(task.id for task in tasks):
        found = app_starts(store, team, set(ids), _PARTS)
        for _, task in zip(ids, by_id, strict=False):
            # The first of each kind is kept: the newest, but one that went on before one that still waits.
            own = sorted(found.get(task.id, ()), key=lambda start: "pause" in start)
            if task.is_users_own:
                # It only happens to have a logged one's words, so its start is an empty one.
                own = [{} for _ in own]
            distinct = {digest([task.id, *identity(one), as_json(_held(one))]): one for one in reversed(own)}
            yield [distinct[key] for key in sorted(distinct)]


def _held(start: Start) -> list[Any]:
    """The rest of what tells two starts of one task apart."""
    values = [saved["values"] for saved in start.get("checkpoints", ()) if saved["values"]]
    return [values, [one[:3] for use in start.get("memory", ()) for one in use["values"]]]


def is_personal(start: Start) -> bool:
    """Whether it holds anything of its run's user beyond the task."""
    return any([*_settings_in(start).values(), *_held(start), start.get("resumes")])


def restore_memory(
    team: Team, memory: Memory, start: Start, decode: Decoder, threads: tuple[Any, Any], at: float | None
) -> None:
    """`threads` are the logged one and the one that takes its place. `team` must be a copy."""
    memory.past = Past(start.get("memory", ()), at, decode)
    saver = memory.saver(team.graph.checkpointer)
    for saved in start.get("checkpoints", ()):
        thread, namespace = saved["memory"]
        place = [threads[1] if thread == threads[0] else thread, namespace]
        memory.restore({**saved, "memory": place}, decode(saved["values"]))
        # A server often adds its checkpointer to a graph that is built without one.
        if place == [threads[1], ""] and not team.graph.checkpointer:
            team.graph = team.graph.copy({"checkpointer": saver})


def warn_of_missing(run: str, decode: Decoder) -> None:
    if decode.missing:
        names = ", ".join(dict.fromkeys(decode.missing))
        logger.warning("Run %s started with objects that cannot be restored: %s.", run[:8], names)


def thread_for(start: Start) -> str:
    """A new one, unless the app has named a part of its memory after the logged one."""
    own = start.get("thread")
    names = [use["input"][1:3] for use in start.get("memory", ())]
    names += [saved["memory"][0] for saved in start.get("checkpoints", ()) if saved["memory"][0] != own]
    return own if own and own in str(names) else new_id()


def begin_turn(team: Team, memory: Memory, task: Task, start: Start, decode: Decoder, thread: str) -> Any:
    """Restore what the logged run found, and return the graph's input. That is the task, if no other fits."""
    checkpoints = start.get("checkpoints", ())
    held: Start = next((one["values"] for one in checkpoints if one["memory"] == [start["thread"], ""]), {})
    usable = {key: one for key, one in held.items() if not _is_gone(one)}
    logged = start.get("input", {})
    given: Any = task
    if logged is None or (isinstance(logged, Mapping) and logged.get("class") == "langgraph.types:Command"):
        given = decode(logged)
    elif isinstance(logged, Mapping) and not is_entrypoint(team.plain):
        if logged.get("$") == "object":
            logged = {key: one for key, one in logged["fields"].items() if one is not None}
        kept = {key: decode(one) for key, one in logged.items() if not _is_gone(one)}
        given = logged_state(task, team.plain, team.input, team.name, kept, usable) or task
    elif isinstance(logged, list) and "__root__" in team.plain.channels:
        given = decode(logged)
    # A task brings its conversation with it.
    again = {"messages"} if given is task and task.messages else ()
    values = {key: one for key, one in usable.items() if key not in again}
    own = [{**one, "values": values} if one["values"] is held else one for one in checkpoints]
    restore_memory(
        team, memory, {**start, "checkpoints": own}, decode, (start["thread"], thread), start["at"]
    )
    return given


def _is_gone(encoded: Any) -> bool:
    """A credential, or what holds a live object. The graph's default is the better guess for those."""
    return encoded == HIDDEN or has_opaque(encoded)


def _settings_in(start: Start) -> dict[str, Any]:
    """Without the graph's own defaults, which are those of the graph that is tried."""
    found = {"context": start.get("context")}
    for part in ("config", "metadata"):
        given = (start.get(part) or {}).items()
        found[part] = {key: one for key, one in given if key not in start.get("defaults", ())}
    return found


def identity(start: Start) -> tuple[Any, Any]:
    """Who asked. Metadata often has an id for each request."""
    settings = _settings_in(start)
    return settings["config"], settings["context"]


def restored(start: Start, decode: Decoder) -> tuple[dict[str, Any], dict[str, Any], Any]:
    """The config, the metadata and the context. What the log lacks, such as a key, keeps its default."""
    settings = with_time_left(_settings_in(start), start.get("at"))
    config, metadata = (
        {key: decode(one) for key, one in settings[part].items() if not is_lost(key, one)}
        for part in ("config", "metadata")
    )
    logged = settings["context"]
    context = decode(logged)
    if isinstance(logged, Mapping) and logged.get("$") in (None, "object"):
        for key, one in (logged["fields"] if "$" in logged else logged).items():
            if is_lost(key, one):
                # A field with no default stays as far as the log has it.
                with suppress(Exception):
                    _reset(context, key)
    return config, metadata, context


def _reset(context: Any, key: str) -> None:
    if isinstance(context, dict):
        del context[key]
    elif isinstance(context, BaseModel):
        vars(context)[key] = vars(context.model_construct())[key]
    else:
        (field,) = (one for one in fields(context) if one.name == key)
        default = field.default if field.default_factory is MISSING else field.default_factory()
        if default is not MISSING:
            object.__setattr__(context, key, default)
