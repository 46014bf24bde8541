"""The event loop on which one process makes a job's runs: which to start, and when to stop."""

import asyncio
import math
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from queue import SimpleQueue

from mapl_flow.core.caps import Amount, CapError, Meter, active_meter, metered_by
from mapl_flow.core.errors import AccessError, InputError, UnreachableError
from mapl_flow.core.process.threads import DaemonThreads
from mapl_flow.core.records import FINISHED, Feedback, Run
from mapl_flow.core.redaction import Redact
from mapl_flow.core.variables import holding
from mapl_flow.jobs.attempt import Attempt, Ended, Ends
from mapl_flow.models.engine.dispatcher import Dispatcher
from mapl_flow.rewards import NO_MODEL, REWARDS_AT_ONCE, Reward, missing, score
from mapl_flow.rewards.names import in_use
from mapl_flow.runtime.background import POLL_SECONDS, Background, active_background
from mapl_flow.runtime.effects.pollers import end_job
from mapl_flow.runtime.job_scope import is_job_aside
from mapl_flow.runtime.record import detached_context
from mapl_flow.store import Store


@dataclass
class Signs:
    """What a job has shown so far. Until a run ends well, an error is taken for one that all would meet."""

    # These two go by the attempts' sides.
    succeeded: set[str] = field(default_factory=set)
    unreachable: dict[str, UnreachableError] = field(default_factory=dict)
    scored: bool = False
    no_judge: Exception | None = None
    # Under a cap: the most that a whole run has spent, with its reward.
    dearest: Amount | None = None

    @property
    def hopeless(self) -> Exception | None:
        errors = (error for side, error in self.unreachable.items() if side not in self.succeeded)
        return (None if self.scored else self.no_judge) or next(errors, None)

    def add(self, other: "Signs") -> None:
        self.succeeded |= other.succeeded
        self.unreachable |= other.unreachable
        self.scored |= other.scored
        self.no_judge, self.dearest = other.no_judge or self.no_judge, other.dearest or self.dearest


class LocalJob:
    """The runs' event loop has its own thread, so the caller may be a notebook, and gets Ctrl-C."""

    def __init__(self, store: Store | None, redact: Redact | None, signs: Signs) -> None:
        # None follows the last run.
        self._ended: SimpleQueue[Ended | BaseException | None] = SimpleQueue()
        self._store, self._redact, self._signs = store, redact, signs
        self._meter = (outer := active_meter.get()) and Meter(outer=outer)
        # What each run in progress has spent, by its place.
        self._running: dict[int, Meter] = {}
        self._one_ended, self._storing = asyncio.Event(), threading.Lock()
        self._background = active_background.get() or Background()
        self._dispatcher = Dispatcher()
        self._scoring = asyncio.Semaphore(REWARDS_AT_ONCE)
        self._dispatcher.set_default_executor(DaemonThreads())

    def runs(self, attempts: Iterable[Attempt], concurrency: int) -> Ends:
        # A model that a reward calls makes no run, and belongs to no graph that started the job.
        with holding(is_job_aside, threading.current_thread() is not threading.main_thread()):
            context = detached_context()
        main = self._dispatcher.create_task(self._run_all(attempts, concurrency), context=context)
        thread = threading.Thread(target=self._serve, args=(main,), name="mapl-flow-job", daemon=True)
        thread.start()
        try:
            while ended := self._ended.get():
                if isinstance(ended, BaseException):
                    raise ended
                yield ended
        finally:
            with suppress(RuntimeError):
                self._dispatcher.call_soon_threadsafe(main.cancel)
            thread.join()
            end_job()
            if self._store:
                self._store.writer.secure()

    def _serve(self, main: asyncio.Task[None]) -> None:
        dispatcher = self._dispatcher
        try:
            dispatcher.run_until_complete(main)
            self._ended.put(None)
        except BaseException as error:
            self._ended.put(error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error)
        finally:
            dispatcher.release_threads()
            while left := asyncio.all_tasks(dispatcher):
                for task in left:
                    task.cancel()
                dispatcher.run_until_complete(asyncio.wait(left))
            dispatcher.run_until_complete(dispatcher.shutdown_asyncgens())
            dispatcher.close()

    @property
    def _capped(self) -> CapError | None:
        return self._meter.stopped if self._meter else None

    async def _run_all(self, attempts: Iterable[Attempt], concurrency: int) -> None:
        signs, error, is_live = self._signs, None, True
        async with asyncio.TaskGroup() as group:
            for index, attempt in enumerate(attempts):
                while self._running and (
                    len(self._running) >= concurrency or signs.hopeless or not self._can_afford(attempt)
                ):
                    await self._one_ended.wait()
                    self._one_ended.clear()
                if error := self._capped or signs.hopeless:
                    break
                # Cut short, it could be finished only by repeating its side effects.
                if attempt.may_have_effects and signs.dearest and not self._can_afford(attempt):
                    error = CapError("The cap leaves too little for another whole run.")
                    break
                self._running[index] = Meter(outer=self._meter)
                self._dispatcher.live_runs += 1
                is_live &= not attempt.sandbox
                self._dispatcher.stops_early &= all(
                    agent.is_local and not (agent.served_by or agent.tools)
                    for agent in attempt.team.agents.values()
                )
                group.create_task(self._run_one(index, attempt))
        # The runs that had started have ended by now, and are stored.
        if isinstance(signs.no_judge, AccessError) and not signs.scored:
            raise signs.no_judge
        if error := error or self._capped:
            raise error
        if is_live:
            # A thread that has outlived its run is the app's own work.
            await self._dispatcher.let_threads_finish()
            while self._background.has_runs:
                await asyncio.sleep(POLL_SECONDS)

    def other_started(self, run: Run) -> None:
        self._background.runs[run.id] = time.monotonic()
        if self._store:
            self._store.writer.expect(run, self._redact)

    def other_ended(self, run: Run) -> None:
        if self._store:
            self._store.writer.offer(run, self._redact)
        else:
            self._ended.put((None, run))
        self._background.runs.pop(run.id, None)

    def other_withdrawn(self, run: Run) -> None:
        if self._store:
            self._store.writer.forget(run.id)
        self._background.runs.pop(run.id, None)

    def store_again(self, attempt: Attempt) -> None:
        """If a call has got its answer since the run was stored."""
        with self._storing:
            stored, now = attempt.stored, attempt.run
            if stored and now and stored.status == "ok" and stored.calls != now.calls:
                attempt.stored = replace(stored, calls=now.calls, latency=now.latency, feedback=())
                self.other_ended(attempt.stored)

    def _can_afford(self, attempt: Attempt) -> bool:
        """Whether another run would leave enough for those in progress to end.

        With every run started at once, a small cap would buy the first call of each and finish none.
        """
        # A training's batches must not depend on a cap, and part of one is of no use.
        if not self._meter or attempt.purpose == "rollout" or min(left := self._meter.left()) == math.inf:
            return True
        if not (each := self._signs.dearest):
            return False
        calls = each.calls + sum(max(each.calls - one.calls, 0) for one in self._running.values())
        cost = each.cost + sum(max(each.cost - one.cost, 0) for one in self._running.values())
        return calls <= left.calls and cost <= left.cost

    async def _run_one(self, index: int, attempt: Attempt) -> None:
        spent, writer = self._running[index], self._store.writer if self._store else None
        started: list[str] = []

        def on_start(run: Run) -> None:
            # If the process is killed, the store shows it as abandoned.
            if writer and attempt.origin in ("live", "eval"):
                started.append(run.id)
                writer.expect(attempt.labelled(run), self._redact)

        try:
            with in_use(attempt.team.reward), metered_by(spent if self._meter else None):
                try:
                    await attempt.make(index, self._dispatcher, on_start, self)
                except Exception as error:
                    if not (spent.stopped and attempt.run):
                        self._take_failure(attempt, error)
                run = await self._finish(attempt, spent)
            is_kept = not spent.stopped or _has_cost_anything(attempt, run)
            stored = writer.submit(run, self._redact) if writer and is_kept else None
        except asyncio.CancelledError:
            if attempt.run:
                self._keep_what_was_paid_for(attempt, attempt.outcome(self._store, None))
            elif attempt.may_have_effects:
                # Its thread goes on. It stays expected, so that `run --resume` knows of it.
                started.clear()
            raise
        except Exception:
            if attempt.run and attempt.may_have_effects:
                self._keep_what_was_paid_for(attempt, attempt.outcome(self._store, None))
            raise
        finally:
            if writer and started:
                writer.forget(started[0])
        if stored:
            await asyncio.wrap_future(stored)
        if is_kept:
            self._ended.put((None if spent.stopped else index, run))
            if not attempt.sandbox:
                attempt.stored = run
                self.store_again(attempt)
        del self._running[index]
        self._dispatcher.live_runs -= 1
        self._one_ended.set()

    async def _finish(self, attempt: Attempt, spent: Meter) -> Run:
        run = attempt.outcome(self._store, spent.stopped)
        if run.status == "ok":
            self._signs.succeeded.add(attempt.side)
            if attempt.team.reward:
                if attempt.origin == "live":
                    # A judge may take long, and `run --resume` must not pay for the answers again.
                    self._keep_what_was_paid_for(attempt, run)
                with suppress(CapError):
                    run = replace(run, feedback=(await self._score(attempt.team.reward, run),))
        if run.status in FINISHED and not spent.stopped:
            calls, cost = self._signs.dearest or (0, 0)
            self._signs.dearest = Amount(max(calls, spent.calls), max(cost, spent.cost))
        return run

    def _take_failure(self, attempt: Attempt, error: Exception) -> None:
        # A wrong key or model name would fail every run alike, so it stops the job with one message.
        # A logged error that a replay raises again is no such fault.
        new = not hasattr(error, "replayed")
        has_worked = attempt.side in self._signs.succeeded
        if not attempt.run or (new and isinstance(error, InputError) and not has_worked):
            raise error
        if new and isinstance(error, UnreachableError):
            self._signs.unreachable[attempt.side] = error

    def _keep_what_was_paid_for(self, attempt: Attempt, run: Run) -> None:
        if self._store and _has_cost_anything(attempt, run):
            self._store.writer.offer(run, self._redact)

    async def _score(self, reward: Reward, run: Run) -> Feedback:
        try:
            async with self._scoring:
                feedback = await asyncio.to_thread(score, reward, run)
        except NO_MODEL as error:
            self._signs.no_judge = type(error)(f"The reward cannot be given. {error}")
            return missing(reward, error)
        self._signs.scored |= feedback.value is not None
        return feedback


def _has_cost_anything(attempt: Attempt, run: Run) -> bool:
    """A node of the user's may have had a side effect before any call."""
    may_have_acted = attempt.may_have_effects and not attempt.team.built_in
    return may_have_acted or any(call.status == "ok" for call in run.calls)
