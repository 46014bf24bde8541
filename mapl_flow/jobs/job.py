"""A job: many runs at once, each through its team's graph, scored by its reward, and into the store."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace

from mapl_flow.core.errors import InputError
from mapl_flow.core.records import CONCURRENCY, Run
from mapl_flow.core.redaction import Redact
from mapl_flow.jobs.attempt import Attempt, Ended, Ends, active_pool
from mapl_flow.jobs.loop import LocalJob, Signs
from mapl_flow.store import Store
from mapl_flow.teams.live_version import Staying


def run_job(
    attempts: Iterable[Attempt],
    store: Store | None,
    *,
    concurrency: int = CONCURRENCY,
    on_run: Callable[[Run], None] | None = None,
    redact: Redact | None = None,
) -> Iterator[Run]:
    """The runs in the order of their attempts, each once it is durable. With no store they are not kept.

    A run that fails is recorded as failed, and the others go on. `on_run` is told of each as it ends.
    A run that a cap cuts short is not given: the job raises `CapError` once the others have ended.
    """
    attempts = _without_deleted_examples(attempts, store) if store else attempts
    if pool := active_pool.get():
        ends = _stored(pool.runs(attempts, concurrency, store), store, redact)
    else:
        ends = LocalJob(store, redact, Signs()).runs(attempts, concurrency)
    early: dict[int, Run] = {}
    index = 0
    with closing(ends):
        for place, run in ends:
            if place is None:
                continue
            early[place] = run
            if on_run:
                on_run(run)
            while index in early:
                yield early.pop(index)
                index += 1


def _without_deleted_examples(attempts: Iterable[Attempt], store: Store) -> Iterator[Attempt]:
    """A job holds its versions to its end, and a deletion may take examples from them meanwhile."""
    staying: dict[tuple[str, str], Staying] = {}
    for attempt in attempts:
        if (version := attempt.team.version) and version.examples:
            own = staying.setdefault((version.team, version.training), Staying(store, version))
            if (current := own.current(attempt.team)).settings != attempt.team.settings:
                attempt.team = current
        yield attempt


def _stored(shares: Generator[list[Ended], None, None], store: Store | None, redact: Redact | None) -> Ends:
    """Runs that other processes have made."""
    with closing(shares):
        for share in shares:
            name = store.database.name if store else None
            ends = [(place, replace(run, _store=name)) for place, run in share]
            for written in [store.writer.submit(run, redact) for _, run in ends] if store else ():
                written.result()
            yield from ends


def check_job_size(samples: int, concurrency: int) -> None:
    if samples < 1 or concurrency < 1:
        raise InputError("samples and concurrency must be 1 or more.")
