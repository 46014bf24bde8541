"""OTLP over HTTP."""

import gzip
import json
from datetime import timedelta

import pytest
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from sqlalchemy import select

from mapl_flow import Store
from mapl_flow.server import trace_log
from mapl_flow.store import tables
from serving import http, serving


def chat(prompt, answer):
    def said(role, text):
        return json.dumps([{"role": role, "parts": [{"type": "text", "content": text}]}])

    messages = {
        "gen_ai.input.messages": said("user", prompt),
        "gen_ai.output.messages": said("assistant", answer),
    }
    return {"gen_ai.operation.name": "chat", **messages}


def span(number, attributes, parent=1, trace=1):
    return {
        "traceId": f"{trace:032x}",
        "spanId": f"{number:016x}",
        "parentSpanId": f"{parent:016x}",
        "startTimeUnixNano": str(number * 10**9),
        "endTimeUnixNano": str(number * 10**9 + 1 if parent else 10**11),
        "attributes": [{"key": key, "value": {"stringValue": text}} for key, text in attributes.items()],
    }


def post(url, team, *spans):
    body = gzip.compress(json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}).encode())
    headers = {"Content-Type": "application/json", "Content-Encoding": "gzip", "X-Mapl-Flow-Team": team}
    return http.post(f"{url}/v1/traces", content=body, headers=headers).raise_for_status().json()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with Store(tmp_path_factory.mktemp("served") / "store.db") as store, serving(store) as url:
        yield url, store


def test_the_sdks_exporter_delivers_a_trace_a_span_at_a_time(served):
    url, store = served
    provider = TracerProvider(resource=Resource({"service.name": "support"}))
    exporter = OTLPSpanExporter(f"{url}/v1/traces", compression=Compression.Gzip)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    tracer = provider.get_tracer("app")
    with tracer.start_as_current_span("request"):
        for name in ("triage", "billing"):
            agent = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": name}
            with tracer.start_as_current_span(name, attributes=agent):
                tracer.start_span("chat", attributes=chat("Refund?", f"From {name}")).end()
        assert not list(store.runs(team="support"))
    provider.shutdown()
    (run,) = store.runs(team="support")
    assert (run.input, run.output, run.origin, run.tags) == ("Refund?", "From billing", "imported", ())
    assert [(c.agent, c.parents) for c in run.calls] == [("triage", ()), ("billing", (run.calls[0].id,))]


def test_a_late_span_joins_its_run_which_keeps_its_reward(served):
    url, store = served
    first = span(2, chat("Hi", "One"))
    assert post(url, "late", first, span(1, {}, parent=0)) == {}
    (run,) = store.runs(team="late")
    store.add_reward(run.id, 1)
    post(url, "late", first, span(3, chat("Hi", "Two")))
    (run,) = store.runs(team="late")
    assert ([call.output for call in run.calls], run.reward) == (["One", "Two"], 1)


def test_a_bad_span_or_trace_costs_no_other(served):
    url, store = served
    huge = span(2, chat("Hi", "No") | {"gen_ai.usage.input_tokens": "9" * 30}, parent=0, trace=2)
    answer = post(url, "mixed", {"name": "no ids"}, huge, span(2, chat("Hi", "Fine"), parent=0, trace=3))
    assert answer["partialSuccess"]["rejectedSpans"] == "1"
    assert "Fine" in [run.output for run in store.runs(team="mixed")]


@pytest.mark.parametrize(
    ("kind", "body", "status"),
    [
        ("application/x-protobuf", b"", 200),
        ("application/x-protobuf", b"\xff\xff", 400),
        ("application/json", b'{"resourceSpans": 1}', 400),
        ("application/json", b"[" * 5000, 400),
        ("text/plain", b"{}", 415),
    ],
    ids=range(5),
)
def test_what_is_not_otlp_is_refused(served, kind, body, status):
    assert (
        http.post(f"{served[0]}/v1/traces", content=body, headers={"Content-Type": kind}).status_code
        == status
    )


def test_a_trace_outlives_a_restart_and_its_spans_keep_no_key_and_are_forgotten(store, monkeypatch):
    def spans():
        with store.database.transaction() as connection:
            return connection.scalars(select(tables.spans.c.value)).all()

    with serving(store) as url:
        post(url, "t", span(2, chat("Hi", "One") | {"llm.api_key": "hunter22"}))
    (part,) = store.runs()
    assert part.tags == (trace_log.NO_ROOT,) and "hunter22" not in spans()[0]
    with serving(store) as url:
        post(url, "t", span(3, chat("Hi", "Two")), span(1, {}, parent=0))
        monkeypatch.setattr(trace_log, "KEPT", timedelta(0))
        trace_log.TraceLog(store).settle()
        assert not spans()
        post(url, "t", span(4, chat("Hi", "Too late")))
    (run,) = store.runs()
    assert (run.id, run.tags, [call.output for call in run.calls]) == (part.id, (), ["One", "Two"])
