"""A run as a reply of /v1/responses, whole or as a stream."""

from itertools import count
from typing import Any

from mapl_flow.core.records import Run
from mapl_flow.models.streams import Piece
from mapl_flow.runtime.clients.forms import responses
from mapl_flow.runtime.clients.forms.form import Json
from mapl_flow.runtime.replies import Reply
from mapl_flow.server.answering import Answering
from mapl_flow.server.completions import answering_call, event, finish_reason, tokens_used
from mapl_flow.server.responses_request import ResponsesRequest, packed_reasoning
from mapl_flow.server.wire import ApiError

_CUT_BY = {"length": "max_output_tokens", "content_filter": "content_filter"}
_ECHOED = {"instructions", "previous_response_id", "temperature", "top_p", "max_output_tokens"}


class ResponseWording:
    """The output is built as it is streamed, so that a whole reply and a stream cannot differ."""

    def __init__(self, request: ResponsesRequest, answering: Answering) -> None:
        run = answering.run
        # A later request may send an item's id in place of the item.
        self._key = f"{run.id}_{answering.call_id[:12]}"
        self._head = {
            **request.model_dump(include=_ECHOED),
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": int(run.started_at.timestamp()),
            "model": request.model,
            "system_fingerprint": run.version,
            "tools": [tool.model_dump() for tool in request.tools or ()],
            "tool_choice": request.model_dump(include={"tool_choice"})["tool_choice"] or "auto",
            "parallel_tool_calls": request.parallel_tool_calls is not False,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            "metadata": {},
        }
        self._numbers = count()
        self._output: list[Json] = []
        # The item that is being written: "message" or "reasoning", and its text so far.
        self._kind: str | None = None
        self._texts: list[str] = []
        self._written: set[str] = set()

    def first(self) -> bytes:
        begun = {"response": {**self._head, "status": "in_progress", "output": []}}
        return self._events([{"type": f"response.{kind}", **begun} for kind in ("created", "in_progress")])

    def piece(self, piece: Piece) -> bytes:
        return self._events([*self._add("reasoning", piece.reasoning), *self._add("message", piece.output)])

    def last(self, run: Run) -> bytes:
        return self._events(self._finish(run))

    def whole(self, run: Run) -> Json:
        return self._finish(run)[-1]["response"]  # type: ignore[no-any-return]

    def failed(self, error: ApiError) -> bytes:
        """The SDKs raise at the first of these."""
        problem = error.body["error"]
        cause = {"code": "rate_limit_exceeded" if error.status == 429 else "server_error"}
        ended = {**self._head, "status": "failed", "output": [], "error": {**cause, "message": error.message}}
        return self._events(
            [{**problem, "type": "error", "error": problem}, {"type": "response.failed", "response": ended}]
        )

    def _finish(self, run: Run) -> list[Json]:
        last = answering_call(run)
        made, steps = last.tool_calls if last else (), []
        if not self._written and last and last.reasoning and len(run.calls) == 1:
            steps += self._add("reasoning", last.reasoning)
        if "message" not in self._written and (run.output or not made):
            steps += [*self._open("message"), *self._add("message", run.output)]
        if packed := last and packed_reasoning(last):
            steps += self._open("reasoning")
        steps += self._close({"encrypted_content": packed} if packed else {})
        read, written = tokens_used(run)
        reply = Reply("", None, tool_calls=made, input_tokens=read, output_tokens=written)
        body = responses.body(reply, run.team, self._key)
        for number, item in enumerate(body["output"] if made else ()):
            item["id"] = f"fc_{self._key}_{number}"
            steps += self._steps(item)
            self._output.append(item)
        body["usage"]["input_tokens_details"]["cache_write_tokens"] = 0
        cut = _CUT_BY.get(finish_reason(last))
        status = "incomplete" if cut else "completed"
        ending = {"status": status, "incomplete_details": cut and {"reason": cut}, "usage": body["usage"]}
        whole = {**self._head, **ending, "output": self._output}
        return [*steps, {"type": f"response.{status}", "response": whole}]

    def _add(self, kind: str, text: str) -> list[Json]:
        if not text:
            return []
        steps = self._open(kind)
        self._texts.append(text)
        if kind == "reasoning":
            return [*steps, self._of_summary("text.delta", delta=text)]
        delta = {"type": "response.output_text.delta", "content_index": 0, "delta": text, "logprobs": []}
        return [*steps, {**delta, **self._place()}]

    def _open(self, kind: str) -> list[Json]:
        if kind == self._kind:
            return []
        closing, self._kind = self._close({}), kind
        self._written.add(kind)
        item = {**self._item(), "status": "in_progress"}
        if kind == "message":
            return [*closing, *self._steps(item)[:2]]
        added = self._steps({**item, "summary": []})[0]
        return [*closing, added, self._of_summary("part.added", part=item["summary"][0])]

    def _close(self, more: Json) -> list[Json]:
        if not self._kind:
            return []
        item = self._item() | more
        steps = self._steps(item)[2 if self._kind == "message" else 1 :]
        for part in item.get("summary", ()):
            steps[:0] = [
                self._of_summary("text.done", text=part["text"]),
                self._of_summary("part.done", part=part),
            ]
        self._output.append(item)
        self._kind, self._texts = None, []
        return steps

    def _item(self) -> Json:
        text, own = "".join(self._texts), {"id": self._place()["item_id"], "status": "completed"}
        if self._kind == "reasoning":
            return {"type": "reasoning", "summary": [{"type": "summary_text", "text": text}], **own}
        return {**responses.body(Reply(text, None), "", "")["output"][0], **own}

    def _place(self) -> Json:
        index = len(self._output)
        return {
            "item_id": f"{'msg' if self._kind == 'message' else 'rs'}_{self._key}_{index}",
            "output_index": index,
        }

    def _of_summary(self, step: str, **more: Any) -> Json:
        return {"type": f"response.reasoning_summary_{step}", "summary_index": 0, **self._place(), **more}

    def _steps(self, item: Json) -> list[Json]:
        """From the item's start to its end, without its text."""
        _, _, *steps = responses.events({"output": [item]}, {}, lambda _: ())
        return [{**step, "output_index": len(self._output)} for step in steps]

    def _events(self, steps: list[Json]) -> bytes:
        return b"".join(
            f"event: {step['type']}\n".encode() + event({**step, "sequence_number": next(self._numbers)})
            for step in steps
        )
