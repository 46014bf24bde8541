"""A run as a chat completion, whole or as a stream, and a run that failed as its error."""

import logging
import re
from typing import Any

from mapl_flow.core.credentials import hide_in_message
from mapl_flow.core.errors import AccessError, CallError, describe
from mapl_flow.core.messages import signed_reasoning
from mapl_flow.core.records import Call, Run
from mapl_flow.models.streams import Piece
from mapl_flow.server.answering import Answering
from mapl_flow.server.wire import ApiError, to_json

logger = logging.getLogger(__name__)

NO_RETRY = {"X-Should-Retry": "false"}
_DONE = b"data: [DONE]\n\n"
_FROM_PROVIDER = {400: 400, 408: 504, 413: 400, 422: 400, 429: 429}
_USER = re.compile(r"(?<=://)[^/@\s]+@")


class ChatWording:
    def __init__(self, answering: Answering) -> None:
        run, request = answering.run, answering.request
        self._head: dict[str, Any] = {
            "id": run.id,
            "object": "chat.completion.chunk",
            "created": int(run.started_at.timestamp()),
            "model": request.model,
            "system_fingerprint": run.version,
        }
        if request.stream_options and request.stream_options.include_usage:
            self._head["usage"] = None
        self._has_text = False

    def whole(self, run: Run) -> dict[str, Any]:
        last = answering_call(run)
        message: dict[str, Any] = {"role": "assistant", "content": run.output, "refusal": None}
        if last and last.tool_calls:
            message |= {
                "content": run.output or None,
                "tool_calls": last.tool_calls,
                **signed_reasoning(last),
            }
        if last and last.reasoning and len(run.calls) == 1:
            message["reasoning_content"] = last.reasoning
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": finish_reason(last)}
        return {**self._head, "object": "chat.completion", "choices": [choice], "usage": _usage(run)}

    def first(self) -> bytes:
        return self._event({"role": "assistant", "content": ""})

    def piece(self, piece: Piece) -> bytes:
        self._has_text |= bool(piece.output)
        delta = {"reasoning_content": piece.reasoning, "content": piece.output}
        return self._event({key: text for key, text in delta.items() if text})

    def last(self, run: Run) -> bytes:
        last = answering_call(run)
        events = [] if self._has_text or not run.output else [self.piece(Piece(run.output))]
        if last and last.tool_calls:
            calls = [{"index": i, **made} for i, made in enumerate(last.tool_calls)]
            events.append(self._event({"tool_calls": calls, **signed_reasoning(last)}))
        events.append(self._event({}, finish_reason(last)))
        if "usage" in self._head:
            events.append(event({**self._head, "choices": [], "usage": _usage(run)}))
        return b"".join([*events, _DONE])

    def failed(self, error: ApiError) -> bytes:
        return event(error.body) + _DONE

    def _event(self, delta: dict[str, Any], ending: str | None = None) -> bytes:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": ending}
        return event({**self._head, "choices": [choice]})


def event(value: Any) -> bytes:
    return b"data: " + to_json(value) + b"\n\n"


def failure(run: Run, error: BaseException | None, *, is_repeatable: bool) -> ApiError:
    """Clients are told not to retry: the calls were retried, and a team's tools may have had effects."""
    said = _USER.sub("", hide_in_message(run.error or (describe(error) if error else run.status)))
    logger.warning("Run %s of %s did not end well. %s", run.id[:8], run.team, said)
    headers = NO_RETRY
    if run.status == "interrupted":
        message = "The team stopped to ask a person, which a chat request cannot answer."
        return ApiError(422, message, "interrupted", headers=headers)
    if isinstance(error, AccessError):
        # A provider that refuses a key quotes part of it.
        message = "A model's provider does not accept the server's key or model name. See the server's log."
        return ApiError(502, message, "upstream_error", headers=headers)
    if not isinstance(error, CallError):
        return ApiError(500, f"The team failed. Run {run.id} has the cause.", "run_failed", headers=headers)
    status = _FROM_PROVIDER.get(error.status or 0, 502)
    headers = {"Retry-After": "5"} if status == 429 and is_repeatable else headers
    return ApiError(status, said, "upstream_error", headers=headers)


def answering_call(run: Run) -> Call | None:
    """The call whose text is the run's answer. A team's tool calls are its own affair."""
    if run.calls and not run.start:
        return run.calls[-1]
    own = (c for c in reversed(run.calls) if c.kind == "model" and c.status == "ok" and not c.tool_calls)
    return next((call for call in own if call.output == run.output), None)


def finish_reason(call: Call | None) -> str:
    if call and call.finish_reason in ("length", "content_filter"):
        return call.finish_reason
    return "tool_calls" if call and call.tool_calls else "stop"


def tokens_used(run: Run) -> tuple[int, int]:
    """Those read, and those written."""
    return sum(c.input_tokens or 0 for c in run.calls), sum(c.output_tokens or 0 for c in run.calls)


def _usage(run: Run) -> dict[str, int]:
    read, written = tokens_used(run)
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
