"""Prometheus metrics. No label's value comes from a request, so their number is bounded."""

import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from prometheus_client.metrics_core import Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from mapl_flow.core.records import Run, new_id
from mapl_flow.store import Store

_SECONDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class Metrics:
    """With a `folder`, it leaves its figures there for the other workers, and reports the sums of all."""

    def __init__(self, store: Store, folder: Path | None = None) -> None:
        self._registry = registry = CollectorRegistry()
        self._of_all = CollectorRegistry()
        self._file = folder and folder / f"{os.getpid()}-{new_id()}.txt"
        self._sharing = threading.Lock()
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
        gauge("workers", "Processes that take requests.").set(1)
        gauge("runs_unwritten", "Runs that wait for the store.").set_function(lambda: store.writer.waiting)
        gauge("runs_lost", "Runs that could not be stored.").set_function(lambda: store.writer.lost)
        about = "Runs and labels that wait on disk until the store takes them."
        spooled = gauge("runs_spooled", about, registry=self._of_all)
        spooled.set_function(lambda: len(store.writer.spool.waiting()))

    def count_request(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)

    def count_run(self, run: Run) -> None:
        self._completions.labels(run.team, run.version, run.status).inc()
        self._tokens.labels(run.team, "input").inc(sum(call.input_tokens or 0 for call in run.calls))
        self._tokens.labels(run.team, "output").inc(sum(call.output_tokens or 0 for call in run.calls))
        self._cost.labels(run.team).inc(sum(call.cost or 0 for call in run.calls))

    def share(self) -> None:
        """prometheus_client's own way maps files into memory, which kills the process on a full disk."""
        if self._file:
            with self._sharing, suppress(OSError):
                self._file.parent.mkdir(parents=True, exist_ok=True)
                self._file.with_suffix(".new").write_bytes(generate_latest(self._registry))
                self._file.with_suffix(".new").replace(self._file)

    def text(self) -> bytes:
        self.share()
        own: Any = _Sums(self._file.parent) if self._file else self._registry
        return generate_latest(own) + generate_latest(self._of_all)


class _Sums(Collector):
    """What a worker counted outlives it, so that no counter goes down. What it held does not."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        sums: dict[tuple[str, str, tuple[tuple[str, str], ...]], float] = {}
        for file in self._folder.glob("*.txt"):
            worker = file.name.partition("-")[0]
            for family in text_string_to_metric_families(file.read_text(encoding="utf-8")):
                name, is_own = family.name, family.name.startswith("process_")
                is_passing = is_own or (family.type == "gauge" and name != "mapl_flow_runs_lost")
                if name.endswith("_created") or (is_passing and not _is_running(int(worker))):
                    continue
                families.setdefault(name, Metric(name, family.documentation, family.type))
                for sample in family.samples:
                    labels = {**sample.labels, "worker": worker} if is_own else sample.labels
                    key = name, sample.name, tuple(labels.items())
                    sums[key] = sums.get(key, 0) + sample.value
        for (name, sample_name, pairs), value in sums.items():
            families[name].add_sample(sample_name, dict(pairs), value)
        return iter(families.values())


def _is_running(process: int) -> bool:
    try:
        os.kill(process, 0)
    except OSError:
        return False
    return True
