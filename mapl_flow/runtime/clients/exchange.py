"""One call of a model through a provider's client: recorded, capped, and in a replay answered by the log."""

import json
import sys
from asyncio import CancelledError
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any
from uuid import uuid4

from langchain_core.callbacks import AsyncCallbackManagerForLLMRun, CallbackManagerForLLMRun
from langchain_core.messages import convert_to_messages
from langchain_core.outputs import ChatGeneration

from mapl_flow.core.call_marks import CLIENT
from mapl_flow.core.caps import CapError, active_meter
from mapl_flow.core.costs import list_price
from mapl_flow.core.errors import AccessError
from mapl_flow.core.records import LOCAL, Call, digest, new_id
from mapl_flow.runtime.clients import chains
from mapl_flow.runtime.clients.forms import chat
from mapl_flow.runtime.clients.forms.form import Form, Json, cutter, given
from mapl_flow.runtime.clients.lines import Line, quietly
from mapl_flow.runtime.clients.relays import Relay
from mapl_flow.runtime.clients.revised_requests import edits_for
from mapl_flow.runtime.detours import Detour, model_name
from mapl_flow.runtime.job_scope import job_of
from mapl_flow.runtime.logged_dates import retold
from mapl_flow.runtime.model_requests import count_unrecorded, one_call
from mapl_flow.runtime.recording.recorder import Recorder
from mapl_flow.runtime.replies import Reply, from_generation, logged_settings
from mapl_flow.runtime.revisions.naming import revision_for
from mapl_flow.runtime.revisions.own_client import own_client_edits
from mapl_flow.runtime.revisions.revision import Revision
from mapl_flow.runtime.sandbox.guard import Answer, Sandbox
from mapl_flow.runtime.scopes import enclosing, enclosing_nodes, handlers_of, teams_of
from mapl_flow.runtime.state_codec import Decoder, encode, encode_error

# A response repeats these from its request, and a provider's own tool may carry a key.
_ECHOED = ("instructions", "tools")


async def ask(line: Line, form: Form) -> Any:
    """What the client's caller gets."""
    exchange = None
    with quietly():
        exchange = Exchange(line, form)
    with one_call():
        if not exchange:
            count_unrecorded(line.model)
            return await line.send({}, None)
        try:
            return await exchange.answer()
        except BaseException as error:
            exchange.fail(error)
            if not (exchange.is_taken_over and isinstance(error, Exception) and line.fall_back()):
                raise
    return await ask(line, form)


class Exchange:
    """A call's `raw` has the reply's body under its form's name, and a stream's `cuts` and any `break`."""

    def __init__(self, line: Line, form: Form) -> None:
        self._line, self._form, self._meter = line, form, active_meter.get()
        around, job = enclosing(), job_of()
        self._revision = revision = revision_for(line.model, line.reach, around, around and around.metadata)
        self._revised = (
            edits_for(line.request, form, revision, is_openai=line.client == "openai") if revision else {}
        )
        self._request = line.request | self._revised
        self._question = form.question(self._request)
        self._is_paid = self._has_ended = False
        self._amenders: list[Callable[[Mapping[str, Any]], None]] = []
        recorders, self._parent = handlers_of(Recorder), around.parent_run_id if around else None
        self._chain = chains.Chain(self._request, recorders, self._parent)
        fields: dict[str, Any] = {
            "messages": self._chain.whole(self._question["messages"]),
            "tools": tuple(self._question["tools"]),
            "settings": {**logged_settings(self._question), CLIENT: line.client},
            "model": line.model,
            "version": revision and revision.version,
        }
        self._taking_over: Detour | None = None
        self._refusal: AccessError | None = None
        self._model = line.model
        if revision and revision.model:
            fields["model"] = self._model = model_name(revision.model)
        if revision and revision.model and (edits := self._own_client_edits(revision)):
            self._revised |= edits
            fields["settings"] = {
                **logged_settings(form.question(self._request | edits)),
                CLIENT: line.client,
            }
        elif revision and revision.model:
            options = revision.options(self._question)
            fields["settings"] = {**logged_settings(options), CLIENT: line.client}
            self._taking_over = Detour(Call("", "", new_id(), **fields), str, revision.model, options)
        fields["is_stream"] = bool(self._request.get("stream"))
        self._owns = {one: own for one in recorders if (own := one.start_call(around, **fields))}
        self._chain.tag(self._owns)
        self._sandbox = job.sandbox if job else None
        self._own = self._owns.get(job.recorder) if job else None
        self._call = job.recorder.call(self._own) if job and self._own else None

    def _own_client_edits(self, revision: Revision) -> Json | None:
        is_stored = self._form.NAME == chains.FORM and self._request.get("store") is not False
        asked = self._request | ({"previous_response_id": None} if self._chain.is_known else {})
        try:
            client = self._line.sdk_client
            edits = client and own_client_edits(revision, client, asked, is_stored=is_stored)
        except AccessError as error:
            self._refusal = error
            return None
        return edits and edits | (self._chain.edits() if self._chain.is_known else {})

    @property
    def is_taken_over(self) -> bool:
        return bool(self._revision and self._revision.model)

    async def answer(self) -> Any:
        sandbox, call, edits, other = self._sandbox, self._call, self._revised, self._taking_over
        if sandbox and call:
            sandbox.check()
            if call.agent not in sandbox.models and (
                model := other.model if other else self._line.as_model(self._form)
            ):
                sandbox.models[call.agent] = model
            if answer := sandbox.script.model(call):
                return await self._scripted(answer, sandbox, call)
            detour = sandbox.script.detour(call)
            if detour:
                self._note({"messages": detour.call.messages})
                if detour.model:
                    self._pay()
                    return await self._give(*self._written(await self._of_expert(detour, call), call))
            edits = self._edits(sandbox, detour)
            other = other and replace(other, call=call, retell=detour.retell if detour else str)
        elif sandbox:
            sandbox.for_unrecorded(self._line.model)
        if self._refusal:
            raise self._refusal
        self._pay()
        if other and self._request.get("stream") and not job_of():
            return await self._relay(other)
        if other:
            return await self._give(*self._written(await self._of_expert(other, other.call), other.call))
        # A stream of this form need not report its tokens, and the app may not expect it to.
        if sandbox and self._meter and self._form is chat and self._request.get("stream"):
            return await self._give({chat.NAME: await self._line.fetch(edits)})
        return await self._line.send(edits, self)

    async def _scripted(self, answer: Answer, sandbox: Sandbox, call: Call) -> Any:
        self._note(answer.notes)
        if answer.notes.get("status") == "blocked":
            sandbox.block(answer.notes["error"])
        logged = answer.notes.get("_raw") or {}
        if self._form.NAME in logged or "refusal" in logged:
            raw = Decoder((), {})(dict(logged))
            if "refusal" in raw:
                raise self._line.refused(raw["error"], *raw["refusal"])
            return await self._give(raw)
        try:
            (message, *_) = answer.give()
        except Exception as error:
            raise self._line.failed(error) from None
        return await self._give(*self._written(from_generation(ChatGeneration(message=message)), call))

    def _edits(self, sandbox: Sandbox, detour: Detour | None) -> Json:
        if self._request.get("conversation"):
            sandbox.for_effect("add to a conversation that a provider stores", enclosing_nodes(), teams_of())
        edits = self._revised | self._chain.edits()
        if detour:
            prompt = given({key: edits.get(key, self._request.get(key)) for key in self._form.PROMPT})
            edits |= retold(prompt, detour.retell)
        return edits

    async def _of_expert(self, detour: Detour, call: Call) -> Reply:
        kind = AsyncCallbackManagerForLLMRun if self._line.is_async else CallbackManagerForLLMRun
        manager = kind(run_id=self._own or uuid4(), handlers=[], inheritable_handlers=[])
        messages, options = convert_to_messages(call.messages), {**self._question, "run_manager": manager}
        result = (
            await detour.aask(messages, options) if self._line.is_async else detour.ask(messages, options)
        )
        (first,) = result.generations
        parsed = first.message.additional_kwargs.get("parsed")
        reply = from_generation(first)
        return reply if parsed is None else replace(reply, output=json.dumps(parsed, ensure_ascii=False))

    async def _relay(self, other: Detour) -> Any:
        key, is_async = chains.MADE_UP + new_id()[:16], self._line.is_async

        def body_of(reply: Reply) -> Json:
            return self._echoing(self._form.body(reply, other.call.model or "", key))

        def end(reply: Reply, cuts: list[int]) -> None:
            whole = replace(reply, finish_reason=reply.finish_reason or "stop")
            self._end(body_of(whole), {"cuts": cuts}, None, None, whole)

        chunks = other.chunks(convert_to_messages(other.call.messages), self._question, is_async=is_async)
        # A refusal is raised now, as the app's own client would raise it.
        first = await anext(chunks) if is_async else next(chunks)
        relay = Relay(self._form, self._request, body_of, end)
        read: Any = relay.aread if is_async else relay.read
        return await self._line.give_stream(read(first, chunks, self.follow(lambda: relay.sent)), None)

    def _echoing(self, body: Json) -> Json:
        if self._form.NAME != chains.FORM:
            return body
        return body | {key: self._request.get(key) or ([] if key == "tools" else None) for key in _ECHOED}

    def _written(self, reply: Reply, call: Call) -> tuple[Json, Reply]:
        key = chains.MADE_UP + digest([call.address, reply.output])[:16]
        return {self._form.NAME: self._form.body(reply, reply.model or self._line.model, key)}, reply

    async def _give(self, raw: Json, reply: Reply | None = None) -> Any:
        body = raw[self._form.NAME]
        self.end(body, reply=reply)
        body = self._echoing(body)
        if not self._request.get("stream"):
            return await self._line.give(body)
        events = list(self._form.events(body, self._request, cutter(raw.get("cuts", ()))))
        return await self._line.give_stream([*events, *raw.get("break", ())], raw.get("error"))

    def _pay(self) -> None:
        if self._meter:
            self._meter.start_call()
            self._is_paid = True

    def _note(self, fields: Mapping[str, Any]) -> None:
        for recorder, own in self._owns.items():
            recorder.note(own, fields)

    def end(self, body: Any, *, cost: float | None = None, reply: Reply | None = None) -> None:
        self._end(body, {}, None, cost, reply)

    def fail(self, error: BaseException) -> None:
        if not self._has_ended:
            if self._revision and self._revision.model:
                self._revision.on_failure()
            with quietly():
                raw = {"refusal": refusal} if (refusal := self._line.refusal_in(error)) else {}
                for recorder, own in self._owns.items():
                    recorder.fail(own, error, **({"_raw": raw} if raw else {}))

    def follow(self, events: Callable[[], list[Json]]) -> Callable[[BaseException | None], None]:
        """`events` gives those that a stream has brought. Returns what to call when it ends or is closed."""
        going, seen = [True], list[int]()
        amenders: list[Callable[[Mapping[str, Any]], None]] = []

        def end(error: BaseException | None) -> None:
            is_collected = isinstance(sys.exception(), GeneratorExit)
            if going and not (is_collected and any(one.is_busy(own) for one, own in self._owns.items())):
                going.clear()
                if seen and not (error or is_collected) and len(events()) > seen[0]:
                    self._has_ended, self._amenders = False, amenders
                self._end_stream(events, error)

        def end_dropped() -> None:
            """Its reader may yet go on, in a later node or after the run."""
            if going and not self._has_ended:
                amenders.extend(recorder.amender(own) for recorder, own in self._owns.items())
                seen.append(len(events()))
                with suppress(CapError):
                    self._end_stream(events, None)

        def leave_node(recorder: Recorder) -> None:
            """A stream that nobody has begun to read may be for a later node."""
            root = recorder.root_of(self._parent)
            if going and root != self._parent and not events():
                recorder.before_end(root, end_dropped)
            else:
                end_dropped()

        for recorder in self._owns:
            recorder.before_end(self._parent, partial(leave_node, recorder))
        return end

    def _end_stream(self, read: Callable[[], list[Json]], error: BaseException | None) -> None:
        if self._has_ended:
            return
        with quietly():
            events = read()
            broken = [one for one in events if one.get("error") or one.get("type") == "error"][:1]
            events = [one for one in events if one not in broken]
            raw: Json = {"cuts": [len(text) for text in map(self._form.text_in, events) if text is not None]}
            self._end(self._form.joined(events), raw | given({"break": broken or None}), error, None, None)

    def _end(
        self, body: Any, raw: Json, error: BaseException | None, cost: float | None, reply: Reply | None
    ) -> None:
        self._has_ended = True
        with quietly():
            fault = raw.get("break")
            try:
                fault, reply = fault or body.get("error"), reply or self._form.reply(body)
                if self._form.NAME == chains.FORM:
                    body = {key: value for key, value in body.items() if key not in _ECHOED}
            except (AttributeError, LookupError, TypeError):
                fault, reply = fault or "The reply has an unknown form.", Reply("", None)
            fields = {key: value for key, value in vars(reply).items() if value not in ({}, None)}
            if reply.settings:
                fields["settings"] = {**reply.settings, CLIENT: self._line.client}
            fields |= given({"cost": cost, "_raw": encode({self._form.NAME: body, **raw, **self._chain.raw})})
            is_cut_short = "cuts" in raw and not reply.finish_reason
            if is_cut_short and isinstance(error, CancelledError):
                # A replay uses it only if its node gave up waiting, and went on.
                fields["_raw"]["error"] = encode_error(TimeoutError())
            status = "failed" if fault else "cancelled" if is_cut_short else "ok"
            ending = {"status": status, "error": str(fault) if fault else None}
            for amend in self._amenders:
                amend(fields | ending)
            for recorder, own in () if self._amenders else self._owns.items():
                if error and is_cut_short:
                    recorder.fail(own, error, **fields)
                else:
                    recorder.end(
                        own, "" if fault else reply.output, "failed" if fault else "ok", **fields, **ending
                    )
            if self._is_paid and self._meter and not (fault or is_cut_short):
                self._is_paid = False
                name = reply.model or self._model
                known = fields.get("cost")
                self._meter.end_call(name, _price(reply, name, body) if known is None else known)


def _price(reply: Reply, name: str, body: Json) -> float | None:
    """A deployment or an alias has the price of the model that its reply names."""
    if name.startswith(LOCAL):
        return 0.0
    if reply.input_tokens is None:
        return None
    used = (reply.input_tokens, reply.output_tokens or 0, body.get("usage"))
    prices = (list_price(str(one), *used) for one in (name, body.get("model")))
    return next((price for price in prices if price is not None), None)
