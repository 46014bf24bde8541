"""/v1/traces: OTLP over HTTP, as protobuf or JSON."""

import asyncio
import json
from typing import Annotated, Any

from fastapi import APIRouter, Header, Request
from google.protobuf.json_format import Error as ConversionError
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)
from starlette.responses import Response

from mapl_flow.data.importers.traces import Span, otlp, spans_of
from mapl_flow.data.readers.row import Row
from mapl_flow.server.admission import Admission
from mapl_flow.server.metrics import Metrics
from mapl_flow.server.refusals import api_router
from mapl_flow.server.trace_log import TraceLog
from mapl_flow.server.wire import ApiError, Json

_PROTOBUF, _JSON = "application/x-protobuf", "application/json"
_BODY = {
    _PROTOBUF: {"schema": {"type": "string", "format": "binary"}},
    _JSON: {"schema": {"type": "object", "properties": {"resourceSpans": {"type": "array", "items": {}}}}},
}
_Team = Annotated[
    str, Header(alias="X-Mapl-Flow-Team", description="In place of the service's name.", max_length=200)
]


def trace_routes(traces: TraceLog, admission: Admission, metrics: Metrics) -> APIRouter:
    router = api_router()

    def take(body: bytes, kind: str, team: str | None) -> int:
        found = [span for batch in _batches(body, kind) for span in spans_of(Row("/v1/traces", batch))]
        spans = [span for span in found if isinstance(span, Span)]
        try:
            traces.add(spans, team)
        except RecursionError:
            raise ApiError(400, "An attribute is nested too deeply.", "invalid_traces") from None
        rejected = len(found) - sum(not span.malformed for span in spans)
        metrics.spans.labels("accepted").inc(len(found) - rejected)
        metrics.spans.labels("rejected").inc(rejected)
        return rejected

    @router.post(
        "/v1/traces",
        openapi_extra={"requestBody": {"required": True, "content": _BODY}},
        responses={200: {"content": {_PROTOBUF: {}}}},
    )
    async def add_traces(request: Request, team: _Team = "") -> Response:
        """Each trace with a model call in it becomes a run."""
        kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        if kind not in _BODY:
            raise ApiError(
                415, f"Send OTLP with the Content-Type {_PROTOBUF} or {_JSON}.", "unsupported_media"
            )
        with admission.place():
            rejected = await asyncio.to_thread(take, await request.body(), kind, team.strip() or None)
        answer = ExportTraceServiceResponse()
        if rejected:
            answer.partial_success.rejected_spans = rejected
            answer.partial_success.error_message = "Some spans lack their ids, or have a malformed field."
        if kind == _JSON:
            return Json(MessageToDict(answer))
        return Response(answer.SerializeToString(), media_type=kind)

    return router


def _batches(body: bytes, kind: str) -> list[dict[str, Any]]:
    """The spans of each resource. One that has none is no fault."""
    try:
        value = (
            json.loads(body) if kind == _JSON else MessageToDict(ExportTraceServiceRequest.FromString(body))
        )
        batches: Any = next((value[key] for key in otlp.LISTS if key in value), [] if value == {} else None)
        if isinstance(batches, list) and all(isinstance(batch, dict) for batch in batches):
            return [batch for batch in batches if otlp.holds(batch)]
    except (ValueError, TypeError, RecursionError, DecodeError, ConversionError):
        pass
    raise ApiError(400, 'The body is not an OTLP request, which lists "resourceSpans".', "invalid_traces")
