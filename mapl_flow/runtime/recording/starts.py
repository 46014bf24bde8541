"""What a run starts from, which callbacks do not tell: the state from a checkpointer, and the config.

A run's start is JSON, with the user's values encoded by `mapl_flow.runtime.state_codec`:

    input, config, metadata   as the graph was given them, and so is its context
    defaults                  the keys of its config and metadata that the graph itself has bound, if any
    steps                     how many steps the graph took
    options                   the step limit, interrupt_before and interrupt_after, and whether it was async
    checkpoints               of the graph, and of each subgraph that has a memory of its own
    resumes                   each later input, how and where the run had stopped, the questions that it had
                              asked as "values", and any edited checkpoint
    memory                    its uses of LangGraph's long-term store, if any: see memory_uses.py
    at                        when the logged run began that it started from, if it is an evaluation's or such
    end                       what it wrote to the state, which keys it left "unchanged", which are "lacking"
                              here in part or whole, and "where" its output is, if its team named that
    inner_versions            by name, the version of each team that answered within it, if any
    pause                     if it has not ended well: what its next resume needs
"""

import re
import sys
from collections.abc import Mapping
from typing import Any

from mapl_flow.core.credentials import HIDDEN
from mapl_flow.runtime.recording.histories import encoded
from mapl_flow.runtime.state_codec import encode, has_opaque

# A config is where apps pass credentials, so a name only has to hint at one.
PRIVATE = re.compile(
    r"key$|token$|secret|passw|auth(?!or)|credential|cookie|header|dsn|^x-",
    re.IGNORECASE,
)
_NOT_THE_USERS = re.compile(r"^(__|checkpoint_|langgraph_|lc_|ls_|mapl_flow_|(thread|run)_id$)")


def start_of(loop: Any) -> dict[str, Any]:
    configurable = loop.config["configurable"]
    metadata = loop.config.get("metadata") or {}
    runtime = configurable.get("__pregel_runtime")
    return {
        "input": encode(loop.input),
        "config": _public(encode({k: v for k, v in configurable.items() if not _NOT_THE_USERS.search(k)})),
        "metadata": _public(encode({k: v for k, v in metadata.items() if not _NOT_THE_USERS.search(k)})),
        "context": _public(encode(getattr(runtime, "context", None))),
        "options": {
            "async": type(loop).__name__.startswith("Async"),
            "steps": loop.config["recursion_limit"],
            "before": encode(loop.interrupt_before),
            "after": encode(loop.interrupt_after),
        },
        "checkpoints": [],
        "resumes": [],
    } | ({"defaults": bound} if (bound := _bound_keys(loop)) else {})


def _bound_keys(loop: Any) -> list[str]:
    """Those whose values came from `with_config`. A loop does not know its graph, but its caller does."""
    frame: Any = sys._getframe()  # noqa: SLF001
    while frame and frame.f_code.co_name not in ("stream", "astream"):
        frame = frame.f_back
    bound = getattr(frame and frame.f_locals.get("self"), "config", None) or {}
    return [
        key
        for part in ("configurable", "metadata")
        for key, value in (bound.get(part) or {}).items()
        if (loop.config.get(part) or {}).get(key) is value and not _NOT_THE_USERS.search(key)
    ]


def is_lost(key: str, encoded: Any) -> bool:
    """Whether a logged setting stands for a credential, or holds a live object."""
    return has_opaque(encoded) or (encoded in (None, HIDDEN) and bool(PRIVATE.search(key)))


def _public(value: Any) -> Any:
    """Encoded settings, with None for whatever may be a credential."""
    if isinstance(value, list):
        return [_public(item) for item in value]
    if isinstance(value, Mapping):
        return {
            key: None if PRIVATE.search(key) and not isinstance(item, int | float) else _public(item)
            for key, item in value.items()
        }
    return re.sub(r"(?<=://)[^/@\s]+@", "", value) if isinstance(value, str) else value


def memory_of(loop: Any) -> list[str] | None:
    """The thread and namespace of a state that outlives the run. A colon marks a single task's."""
    own = loop.checkpoint_config["configurable"]
    namespace = own.get("checkpoint_ns", "")
    return [str(own.get("thread_id")), namespace] if loop.checkpointer and ":" not in namespace else None


def checkpoint_of(loop: Any) -> dict[str, Any]:
    checkpoint = loop.checkpoint
    versions, seen = checkpoint["channel_versions"], checkpoint["versions_seen"]
    # Each checkpointer numbers versions in its own way, and only their order matters.
    every = {*versions.values(), *(version for own in seen.values() for version in own.values())}
    rank = {version: i + 1 for i, version in enumerate(sorted(every))}
    values = {}
    for name in versions:
        if channel := loop.channels.get(name):
            # These keep their value outside the checkpoint.
            if type(channel).__name__ in ("DeltaChannel", "TranscriptChannel"):
                values[name] = channel.get()
            elif name in checkpoint["channel_values"]:
                values[name] = checkpoint["channel_values"][name]
    return {
        "memory": memory_of(loop),
        "step": loop.checkpoint_metadata["step"],
        "values": {name: encoded(value) for name, value in values.items()},
        "versions": {name: rank[version] for name, version in versions.items()},
        "seen": {node: {name: rank[version] for name, version in own.items()} for node, own in seen.items()},
    }
