"""A job: many runs at once, each through its team's graph, scored by its reward, and into the store."""

import asyncio
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

from langchain_core.runnables import RunnableConfig

from mapl_flow.caps import CapError
from mapl_flow.cluster import active_pool
from mapl_flow.encoders import encoder_for
from mapl_flow.engine import engine_for
from mapl_flow.engine.dispatcher import Dispatcher
from mapl_flow.errors import InputError
from mapl_flow.job_loop import Ended, Ends, Signs, run_here
from mapl_flow.recording import active_recorder
from mapl_flow.recording.recorder import Recorder
from mapl_flow.records import CONCURRENCY, Origin, Run
from mapl_flow.redaction import Redact
from mapl_flow.sandbox import Sandbox
from mapl_flow.sandbox.proof import install_guards
from mapl_flow.scopes import JobScope, active_job
from mapl_flow.store import Store
from mapl_flow.team import USUAL_STEPS, Team


@dataclass(eq=False)
class Attempt:
    """One run that a job is to make. A subclass says how the graph is invoked."""

    team: Team
    origin: Origin
    seed: int
    sandbox: Sandbox | None
    seeds: Mapping[str, int] = field(default_factory=dict)
    # The team's run so far: it is recorded each time that the graph stops.
    run: Run | None = None

    @property
    def purpose(self) -> Origin:
        return self.origin

    async def play(self, config: RunnableConfig) -> None:
        raise NotImplementedError

    def maker(self) -> Callable[[Team], "Attempt"]:
        """What makes this attempt again from its team, and can be pickled for another process."""
        raise NotImplementedError

    def labelled(self, run: Run) -> Run:
        return run

    async def invoke(self, input: Any, config: RunnableConfig, *, sync: bool, **options: Any) -> Any:
        if sync:
            return await asyncio.to_thread(self.team.invoke, input, config, **options)
        return await self.team.ainvoke(input, config, **options)

    async def make(self, index: int, dispatcher: Dispatcher, on_start: Callable[[Run], None]) -> None:
        """Play it within its job's scope, and record it in `run`."""
        if self.sandbox:
            install_guards()

        recorder = _AttemptRecorder(self, on_start)
        scope = JobScope(index, dispatcher, recorder, self.seed, self.seeds, self.purpose, self.sandbox)
        job, recording = active_job.set(scope), active_recorder.set(recorder)
        try:
            await self.play(RunnableConfig(callbacks=[recorder, scope], recursion_limit=USUAL_STEPS))
        finally:
            active_job.reset(job)
            active_recorder.reset(recording)

    def outcome(self, store: Store | None, capped: CapError | None) -> Run:
        """The run as it is to be stored. One that a cap or the sandbox cut short has no answer."""
        assert self.run
        name = store._database.name if store else None
        run = replace(self.run, origin=self.origin, seed=self.seed, _store=name)
        if self.sandbox and self.sandbox.blocked:
            run = replace(run, status="blocked", error=self.sandbox.blocked, output="")
        if capped:
            calls = tuple(
                replace(call, status="cancelled", _raw=None) if call.error == str(capped) else call
                for call in run.calls
            )
            run = replace(run, status="cancelled", error=str(capped), output="", calls=calls)
        return self.labelled(run)


class _AttemptRecorder(Recorder):
    """A thread that outlives the graph may go on to call a model, and that is no run of the team's."""

    def __init__(self, attempt: Attempt, on_start: Callable[[Run], None]) -> None:
        super().__init__(self._ended, unfinished=lambda *_: attempt.run)
        self._attempt = attempt
        self._on_start: Callable[[Run], None] | None = on_start

    def admit(self, run: Run) -> Run:
        on_start, self._on_start = self._on_start, None
        if on_start:
            on_start(replace(run, origin=self._attempt.origin, seed=self._attempt.seed))
        return run

    def _ended(self, run: Run) -> None:
        if run._start or not self._attempt.run:
            self._attempt.run = run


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
    pool = active_pool.get()
    ends = (
        _stored(pool.runs(attempts, concurrency), store, redact)
        if pool
        else run_here(attempts, store, concurrency, redact, Signs())
    )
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


def _stored(shares: Generator[list[Ended], None, None], store: Store | None, redact: Redact | None) -> Ends:
    """Runs that other processes have made."""
    with closing(shares):
        for share in shares:
            name = store._database.name if store else None
            ends = [(place, replace(run, _store=name)) for place, run in share]
            for written in [store._writer.submit(run, redact) for _, run in ends] if store else ():
                written.result()
            yield from ends


def check_job_size(samples: int, concurrency: int) -> None:
    if samples < 1 or concurrency < 1:
        raise InputError("samples and concurrency must be 1 or more.")


def load_models(team: Team) -> None:
    """Before a job starts, so that a model that cannot be loaded is one error."""
    if active_pool.get():
        return
    for agent in team.agents.values():
        if agent.is_local and not agent.served_by:
            engine_for(agent.model)
    if team._learned:
        encoder_for(team._learned.encoder)
