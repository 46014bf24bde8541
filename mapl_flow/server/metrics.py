"""Prometheus metrics. No label's value comes from a request, so their number is bounded."""

from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from mapl_flow.core.records import Run
from mapl_flow.store import Store

_SECONDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class Metrics:
    def __init__(self, store: Store) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        counter = partial(Counter, namespace="mapl_flow", registry=registry)
        gauge = partial(Gauge, namespace="mapl_flow", registry=registry)
        histogram = partial(Histogram, namespace="mapl_flow", registry=registry)

        self._requests = counter("requests", "HTTP requests that have ended.", ["route", "status"])
        self._seconds = histogram("request_seconds", "Time to the last byte.", ["route"], buckets=_SECONDS)
        self._completions = counter("completions", "Recorded chat requests.", ["team", "version", "status"])
        self._tokens = counter("tokens", "Tokens of model calls.", ["team", "kind"])
        self._cost = counter("cost_dollars", "The cost of model calls whose price is known.", ["team"])
        self.spans = counter("spans", "Spans that were sent to /v1/traces.", ["outcome"])
        self.in_progress = gauge("requests_in_progress", "Chat and trace requests that were admitted.")
        gauge("runs_unwritten", "Runs that wait for the store.").set_function(lambda: store.writer.waiting)
        spooled = gauge("runs_spooled", "Runs and labels that wait on disk until the store is back.")
        spooled.set_function(lambda: len(store.writer.spool.waiting()))
        gauge("runs_lost", "Runs that could not be stored.").set_function(lambda: store.writer.lost)

    def count_request(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)

    def count_run(self, run: Run) -> None:
        self._completions.labels(run.team, run.version, run.status).inc()
        self._tokens.labels(run.team, "input").inc(sum(call.input_tokens or 0 for call in run.calls))
        self._tokens.labels(run.team, "output").inc(sum(call.output_tokens or 0 for call in run.calls))
        self._cost.labels(run.team).inc(sum(call.cost or 0 for call in run.calls))
