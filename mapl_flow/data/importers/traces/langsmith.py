"""LangSmith's runs, each of which is one span, as its clients and its bulk export write them."""

from collections.abc import Iterator
from typing import Any

from mapl_flow.data.importers.traces import observations
from mapl_flow.data.importers.traces.attributes import decoded, first, label, labels, mapping, sequence
from mapl_flow.data.importers.traces.spans import SCORES, Span, nanoseconds, read_span
from mapl_flow.data.readers.json_values import as_text
from mapl_flow.data.readers.skipped import Skipped


def holds(value: dict[str, Any]) -> bool:
    return {"id", "run_type", "start_time"} <= value.keys()


def spans(place: str, run: dict[str, Any]) -> Iterator[Span | Skipped]:
    waiting = [run]
    while waiting:
        raw = waiting.pop()
        yield read_span(place, raw, _ids, _content)
        if isinstance(raw, dict) and isinstance(within := decoded(raw.get("child_runs")), list):
            waiting += within


def _ids(raw: Any) -> tuple[Any, Any, Any]:
    """A dotted order has a time and an id for each run, from the root down to this one."""
    path = [step.rpartition("Z")[2] for step in as_text(raw.get("dotted_order")).split(".") if "Z" in step]
    above = path[:-1] or sequence(raw.get("parent_run_ids"))
    parent = raw.get("parent_run_id") or next(reversed(above), None)
    return raw.get("trace_id") or next(iter(above), parent or raw["id"]), raw["id"], parent


def _content(raw: Any) -> dict[str, Any]:
    kind, extra = str(raw["run_type"]).lower(), mapping(raw.get("extra"))
    metadata = mapping(extra.get("metadata")) | mapping(raw.get("metadata"))
    given, result = (decoded(raw.get(key)) or None for key in ("inputs", "outputs"))
    usage = {"input": raw.get("prompt_tokens") or None, "output": raw.get("completion_tokens") or None}
    attributes = observations.attributes(
        {"llm": "generation", "tool": "tool"}.get(kind),
        _bare(given, "input") if kind == "tool" else given,
        _bare(result, "output") if kind in ("llm", "tool") else result,
        metadata=metadata,
        model=metadata.get("ls_model_name"),
        parameters=extra.get("invocation_params"),
        usage=usage,
        cost=first(raw, "total_cost"),
    )
    stats = mapping(raw.get("feedback_stats"))
    attributes |= {
        "tool.id": extra.get("tool_call_id"),
        "session.id": first(raw, "thread_id"),
        SCORES: [{"key": key, **mapping(one)} for key, one in stats.items() if one],
    }
    if not _ids(raw)[2]:
        # A step's tags are its root's, and those that LangChain numbers the steps with.
        name = raw.get("name") if kind != "llm" else None
        attributes |= {"langfuse.trace.name": name, "langfuse.trace.tags": labels(raw.get("tags"))}
    return {
        "name": label(raw.get("name")) or "",
        "start": nanoseconds(raw["start_time"]),
        "end": nanoseconds(raw.get("end_time") or 0),
        "attributes": attributes,
        "error": as_text(raw.get("error")).partition("Traceback (most recent")[0].strip()
        or as_text(raw.get("error"))
        or None,
    }


def _bare(value: Any, key: str) -> Any:
    """Inputs and outputs must be objects, so anything else is put in one."""
    return value[key] if isinstance(value, dict) and value.keys() == {key} else value
