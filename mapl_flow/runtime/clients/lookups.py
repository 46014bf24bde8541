"""A lookup is a retrieval or an embedding. It is recorded as a tool call, and only reads.

What it does within is not recorded, as its result stands for that. But if it turns out to call a model or
a tool, it `passes on`: it keeps no result, so a replay runs it, and the lookups within it are recorded.
"""

import json
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any

from langchain_core.documents import Document

from mapl_flow.core.call_marks import EMBEDDING, LOOKUP
from mapl_flow.core.caps import active_meter
from mapl_flow.core.costs import list_price
from mapl_flow.core.records import Call, digest, now
from mapl_flow.core.tally import counted
from mapl_flow.core.variables import holding
from mapl_flow.runtime import vectors
from mapl_flow.runtime.clients.forms.form import Json, given
from mapl_flow.runtime.clients.likeness import looks
from mapl_flow.runtime.clients.lines import Line, quietly
from mapl_flow.runtime.job_scope import job_of
from mapl_flow.runtime.model_requests import one_call
from mapl_flow.runtime.recording.recorder import Recorder, before_call
from mapl_flow.runtime.replies import tool_call
from mapl_flow.runtime.sandbox.guard import Answer
from mapl_flow.runtime.scopes import enclosing, handlers_of
from mapl_flow.runtime.state_codec import as_json, encode

# In characters. Longer arguments are kept as their start and a hash.
_MOST_ASKED, _SHOWN = 20_000, 200
_TOO_MANY = "Too many vectors to keep."

_open: ContextVar["Lookup | None"] = ContextVar("mapl_flow_lookup", default=None)
_lock = threading.RLock()


class Lookup:
    """`index` is the retriever, store or model that is asked. A provider's client is none."""

    has_ended = False

    def __init__(self, kind: str, name: str, arguments: Json, index: Any) -> None:
        self._kind, self._name, self._arguments, self._index = kind, name, arguments, index
        self._around, self._recorders, self._began = enclosing(), handlers_of(Recorder), now()
        outer = _open.get()
        self._outer = outer if outer and not outer.has_ended else None
        self._inner: list[Lookup] = []
        self._error: BaseException | None = None
        self._passes_on = self._is_bulk = False
        # In a replay, what takes its place.
        self.answer: Answer | None = None
        self.result: Any = None
        self.fields: Json = {}

    @cached_property
    def _question(self) -> Json:
        encoded = encode(vectors.abridged(self._arguments))
        arguments = as_json(encoded)
        if len(text := json.dumps(arguments, ensure_ascii=False)) > _MOST_ASKED:
            self._is_bulk = True
            arguments = {"start": text[:_SHOWN], "hash": digest(arguments)}
        # Nothing shows what a function, such as a filter, would let through.
        index = None if '"$": "opaque"' in json.dumps(encoded) else digest(looks(self._index))[:12]
        settings = given({LOOKUP: self._kind, "index": index})
        return {"kind": "tool", "tool_calls": (tool_call(None, self._name, arguments),), "settings": settings}

    def consult(self) -> None:
        job = job_of()
        if job and job.sandbox and job.sandbox.script.answers_models and self._around:
            job.sandbox.check()
            site = job.recorder.address(self._around.parent_run_id)
            call = Call("", "", f"{site}/{self._name}#0", **self._question)
            self.answer = job.sandbox.script.lookup(call, self._index, is_inner=bool(self._outer))
            if self.answer and self.answer.notes.get("status") == "blocked":
                job.sandbox.block(self.answer.notes["error"])

    def pass_on(self) -> None:
        with _lock, quietly():
            if not (self._passes_on or self.has_ended):
                self._passes_on = True
                if self._outer:
                    self._outer.pass_on()
                for lookup in (self, *self._inner):
                    lookup.record()

    def end(self, error: BaseException | None) -> None:
        with _lock, quietly():
            self.has_ended, self._error = True, error
            if self._passes_on:
                return
            for inner in self._inner:
                _add_spending(self.fields, inner.fields)
            self._inner.clear()
            if self._outer:
                self._outer.take(self)
            else:
                self.record()

    def take(self, inner: "Lookup") -> None:
        if self._passes_on:
            inner.record()
        else:
            self._inner.append(inner)

    def record(self) -> None:
        for recorder in self._recorders:
            if own := recorder.start_call(self._around, started_at=self._began, **self._question):
                notes = self.answer.notes if self.answer else {}
                recorder.note(own, {key: value for key, value in notes.items() if key != "settings"})
                if self._error:
                    recorder.fail(own, self._error)
                else:
                    recorder.end(own, "", **(self._outcome if self.has_ended else {}))

    @cached_property
    def _outcome(self) -> Json:
        text = "\n\n".join(_texts(self.result))
        if self._is_bulk and self._kind == EMBEDDING:
            return {**self.fields, "output": _TOO_MANY}
        try:
            result, found = vectors.packed(self.result)
        except OverflowError:
            return {**self.fields, "output": text or _TOO_MANY}
        raw = {"result": encode(result), **({"vectors": found} if found else {})}
        output = counted(len(found), "vector") if self._kind == EMBEDDING and found else text
        return {**self.fields, "output": output, "_raw": None if result is None else raw}


@contextmanager
def looking_up(kind: str, name: str, arguments: Json, index: Any) -> Iterator[Lookup]:
    """The block sets its `result`, from its `answer` if it has one."""
    lookup = Lookup(kind, name, arguments, index)
    lookup.consult()
    try:
        with holding(_open, lookup), holding(before_call, lookup.pass_on):
            yield lookup
    except BaseException as error:
        lookup.end(error)
        raise
    lookup.end(None)


async def embed(line: Line) -> Any:
    """An embedding through a provider's client. It is no model call, but its price counts against a cap."""
    asked: Json = {"model": line.model}
    with quietly():
        asked |= given({key: line.request.get(key) for key in ("input", "dimensions", "encoding_format")})
    with looking_up(EMBEDDING, f"{line.client}.embeddings", asked, "") as lookup, one_call():
        if lookup.answer:
            lookup.result = lookup.answer.give()
            return await line.give(lookup.result)
        meter = active_meter.get()
        if meter and meter.left().cost <= 0:
            meter.start_call()
        bill = _Bill(lookup, line.model)
        return await line.send({}, bill)


class _Bill:
    def __init__(self, lookup: Lookup, model: str) -> None:
        self._lookup, self._model, self._meter = lookup, model, active_meter.get()

    def end(self, body: Any, *, cost: float | None = None) -> None:
        self._lookup.result, tokens = body, (body.get("usage") or {}).get("prompt_tokens")
        if self._meter and cost is None and tokens:
            cost = list_price(self._model, tokens, 0)
        self._lookup.fields = given({"model": self._model, "input_tokens": tokens, "cost": cost})
        if self._meter and cost:
            self._meter.end_call(self._model, cost)

    def follow(self, events: Any) -> Callable[[BaseException | None], None]:
        raise TypeError("An embedding has no stream.")


def _add_spending(total: Json, part: Mapping[str, Any]) -> None:
    for key, value in part.items():
        total[key] = value if key == "model" else total.get(key, 0) + value


def _texts(result: Any) -> Iterator[str]:
    if isinstance(result, Document):
        yield result.page_content
    for item in result if isinstance(result, list | tuple) else ():
        yield from _texts(item)
