"""A job: many runs at once, each through its team's graph, scored by its reward, and into the store."""

import asyncio
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from queue import SimpleQueue
from typing import Any

from langchain_core.runnables import RunnableConfig

from mapl_flow.background import DaemonThreads
from mapl_flow.cluster import active_pool
from mapl_flow.encoders import encoder_for
from mapl_flow.engine import engine_for
from mapl_flow.engine.dispatcher import Dispatcher
from mapl_flow.errors import AccessError, InputError, UnreachableError
from mapl_flow.recording import active_recorder, detached_context
from mapl_flow.recording.recorder import Recorder
from mapl_flow.records import CONCURRENCY, Feedback, Origin, Run
from mapl_flow.redaction import Redact
from mapl_flow.rewards import NO_MODEL, REWARDS_AT_ONCE, Reward, missing, score
from mapl_flow.sandbox import Sandbox
from mapl_flow.sandbox.interception import intercept
from mapl_flow.scopes import JobScope, active_job
from mapl_flow.store import Store
from mapl_flow.team import Team

# LangGraph's own limit is 10,007 steps, which lets a loop spend a great deal.
MOST_GRAPH_STEPS = 200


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


@dataclass
class Signs:
    """What a job has shown so far. Until a run ends well, an error is taken for one that all would meet."""

    succeeded: bool = False
    scored: bool = False
    unreachable: UnreachableError | None = None
    no_judge: Exception | None = None

    @property
    def hopeless(self) -> Exception | None:
        return (None if self.scored else self.no_judge) or (None if self.succeeded else self.unreachable)

    def add(self, other: "Signs") -> None:
        vars(self).update({name: value for name, value in vars(other).items() if value})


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
            early[place] = run
            if on_run:
                on_run(run)
            while index in early:
                yield early.pop(index)
                index += 1


_Ends = Generator[tuple[int, Run], None, None]


def run_here(
    attempts: Iterable[Attempt], store: Store | None, concurrency: int, redact: Redact | None, signs: Signs
) -> _Ends:
    """Each run as it ends, with its attempt's place."""
    job = _Job(attempts, store, concurrency, redact, signs)
    try:
        while ended := job.ended.get():
            if isinstance(ended, BaseException):
                raise ended
            yield ended
    finally:
        job.stop()


def _stored(
    shares: Generator[list[tuple[int, Run]], None, None], store: Store | None, redact: Redact | None
) -> _Ends:
    """Runs that other processes have made."""
    with closing(shares):
        for share in shares:
            runs = {
                place: replace(run, _store=store._database.name if store else None) for place, run in share
            }
            for written in [store._writer.submit(run, redact) for run in runs.values()] if store else ():
                written.result()
            yield from runs.items()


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


class _Job:
    """The runs' event loop has its own thread, so the caller may be a notebook, and gets Ctrl-C."""

    def __init__(
        self,
        attempts: Iterable[Attempt],
        store: Store | None,
        concurrency: int,
        redact: Redact | None,
        signs: Signs,
    ) -> None:
        # None follows the last run.
        self.ended: SimpleQueue[tuple[int, Run] | BaseException | None] = SimpleQueue()
        self._store, self._redact = store, redact
        self._signs = signs
        self._dispatcher = Dispatcher()
        self._scoring = asyncio.Semaphore(REWARDS_AT_ONCE)
        self._dispatcher.set_default_executor(DaemonThreads())
        # A model that a reward calls makes no run, and belongs to no graph that started the job.
        context = detached_context()
        self._main = self._dispatcher.create_task(self._run_all(attempts, concurrency), context=context)
        self._thread = threading.Thread(target=self._serve, name="mapl-flow-job", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        with suppress(RuntimeError):
            self._dispatcher.call_soon_threadsafe(self._main.cancel)
        self._thread.join()
        if self._store:
            self._store._writer.flush()

    def _serve(self) -> None:
        dispatcher = self._dispatcher
        try:
            dispatcher.run_until_complete(self._main)
            self.ended.put(None)
        except BaseException as error:
            self.ended.put(error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error)
        finally:
            dispatcher.release_threads()
            while left := asyncio.all_tasks(dispatcher):
                for task in left:
                    task.cancel()
                dispatcher.run_until_complete(asyncio.wait(left))
            dispatcher.run_until_complete(dispatcher.shutdown_asyncgens())
            dispatcher.close()

    async def _run_all(self, attempts: Iterable[Attempt], concurrency: int) -> None:
        remaining = enumerate(attempts)

        async def work() -> None:
            for index, attempt in remaining:
                await self._run_one(index, attempt)
                if self._signs.hopeless:
                    break
            self._dispatcher.live_runs -= 1

        self._dispatcher.live_runs = concurrency
        async with asyncio.TaskGroup() as group:
            for _ in range(concurrency):
                group.create_task(work())
        # The runs that had started have ended by now, and are stored.
        if isinstance(self._signs.no_judge, AccessError) and not self._signs.scored:
            raise self._signs.no_judge
        if (error := self._signs.no_judge or self._signs.unreachable) and next(remaining, None):
            raise error

    async def _run_one(self, index: int, attempt: Attempt) -> None:
        try:
            await self._play(index, attempt)
            run = self._labelled(attempt)
            if run.status == "ok":
                self._signs.succeeded = True
                if attempt.team.reward:
                    run = replace(run, feedback=(await self._score(attempt.team.reward, run),))
        except asyncio.CancelledError:
            # Answers that were already paid for are kept.
            if self._store and attempt.run and any(call.status == "ok" for call in attempt.run.calls):
                self._store._writer.offer(self._labelled(attempt), self._redact)
            raise
        if self._store:
            await asyncio.wrap_future(self._store._writer.submit(run, self._redact))
        self.ended.put((index, run))

    async def _score(self, reward: Reward, run: Run) -> Feedback:
        try:
            async with self._scoring:
                feedback = await asyncio.to_thread(score, reward, run)
        except NO_MODEL as error:
            self._signs.no_judge = type(error)(f"The reward cannot be given. {error}")
            return missing(reward, error)
        self._signs.scored |= feedback.value is not None
        return feedback

    async def _play(self, index: int, attempt: Attempt) -> None:
        if attempt.sandbox:
            intercept()
        recorder = _recorder_of(attempt)
        scope = JobScope(
            index, self._dispatcher, recorder, attempt.seed, attempt.seeds, attempt.purpose, attempt.sandbox
        )
        job, recording = active_job.set(scope), active_recorder.set(recorder)
        try:
            await attempt.play(RunnableConfig(callbacks=[recorder, scope], recursion_limit=MOST_GRAPH_STEPS))
        except Exception as error:
            # A wrong key or model name would fail every run alike, so it stops the job with one message.
            # A logged error that a replay raises again is no such fault.
            new = not hasattr(error, "replayed")
            if not attempt.run or (new and isinstance(error, InputError) and not self._signs.succeeded):
                raise
            if new and isinstance(error, UnreachableError):
                self._signs.unreachable = error
        finally:
            active_job.reset(job)
            active_recorder.reset(recording)

    def _labelled(self, attempt: Attempt) -> Run:
        assert attempt.run
        store = self._store._database.name if self._store else None
        run = replace(attempt.run, origin=attempt.origin, seed=attempt.seed, _store=store)
        if attempt.sandbox and attempt.sandbox.blocked:
            run = replace(run, status="blocked", error=attempt.sandbox.blocked, output="")
        return attempt.labelled(run)


def _recorder_of(attempt: Attempt) -> Recorder:
    def ended(run: Run) -> None:
        # A thread that outlives the graph may go on to call a model, and that is no run of the team's.
        if run._start or not attempt.run:
            attempt.run = run

    return Recorder(ended, unfinished=lambda *_: attempt.run)
