"""Running a team over many tasks: through its graph, scored by its reward, and into the store."""

import asyncio
import contextvars
import secrets
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from queue import SimpleQueue

from langchain_core.runnables import RunnableConfig

from mapl_flow.background import DaemonThreads
from mapl_flow.engine import engine_for
from mapl_flow.engine.gate import Gate
from mapl_flow.errors import InputError, UnreachableError
from mapl_flow.recording import active_recorder
from mapl_flow.recording.recorder import Recorder
from mapl_flow.records import Origin, Run, Task, derive_seed, new_id
from mapl_flow.rewards import score
from mapl_flow.scopes import RolloutScope
from mapl_flow.store import Store
from mapl_flow.team import Team

CONCURRENCY = 64
_REWARDS_AT_ONCE = 8
# LangGraph's own limit is 10,007 steps, which lets a loop spend a great deal.
_MOST_GRAPH_STEPS = 200


@dataclass(frozen=True)
class Rollouts:
    """Iterating runs each task `samples` times, and gives the runs in that order, each once it is durable.

    A run that fails is recorded as failed, and the others go on. `on_run` is told of each as it ends.
    """

    team: Team
    tasks: Sequence[Task]
    store: Store
    origin: Origin
    samples: int = 1
    seed: int | None = None
    training: str | None = None
    concurrency: int = CONCURRENCY
    on_run: Callable[[Run], None] | None = None

    def __iter__(self) -> Iterator[Run]:
        for agent in self.team.agents.values():
            if agent.is_local:
                engine_for(agent.model)
        job = _Job(self)
        early: dict[int, Run] = {}
        try:
            for index in range(len(self.tasks) * self.samples):
                while index not in early:
                    ended = job.ended.get()
                    if isinstance(ended, BaseException):
                        raise ended
                    early[ended[0]] = ended[1]
                    if self.on_run:
                        self.on_run(ended[1])
                yield early.pop(index)
        finally:
            job.stop()


class _Job:
    """The runs' event loop has its own thread, so the caller may be a notebook, and gets Ctrl-C."""

    def __init__(self, plan: Rollouts) -> None:
        self.ended: SimpleQueue[tuple[int, Run] | BaseException] = SimpleQueue()
        self._plan = plan
        self._seed = secrets.randbits(63) if plan.seed is None else plan.seed
        self._any_succeeded = False
        self._unreachable: UnreachableError | None = None
        self._gate = Gate()
        self._scoring = asyncio.Semaphore(_REWARDS_AT_ONCE)
        self._gate.set_default_executor(DaemonThreads())
        context = contextvars.copy_context()
        context.run(active_recorder.set, None)
        self._main = self._gate.create_task(self._run_all(), context=context)
        self._thread = threading.Thread(target=self._serve, name="mapl-flow-rollouts", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        with suppress(RuntimeError):
            self._gate.call_soon_threadsafe(self._main.cancel)
        self._thread.join()
        self._plan.store._writer.flush()

    def _serve(self) -> None:
        gate = self._gate
        try:
            gate.run_until_complete(self._main)
        except BaseException as error:
            self.ended.put(error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error)
        finally:
            gate.release_threads()
            while left := asyncio.all_tasks(gate):
                for task in left:
                    task.cancel()
                gate.run_until_complete(asyncio.wait(left))
            gate.run_until_complete(gate.shutdown_asyncgens())
            gate.close()

    def _runs_to_make(self) -> Iterator[tuple[Task, int]]:
        """A run's seed depends on its task and not on the task's place, so a subset repeats its runs."""
        drawn: Counter[str] = Counter()
        for task in self._plan.tasks:
            for _ in range(self._plan.samples):
                yield task, derive_seed(self._seed, task.id, drawn[task.id])
                drawn[task.id] += 1

    async def _run_all(self) -> None:
        remaining = enumerate(self._runs_to_make())

        async def work() -> None:
            for index, (task, seed) in remaining:
                await self._run_one(index, task, seed)
                if self._unreachable and not self._any_succeeded:
                    break
            self._gate.live_runs -= 1

        self._gate.live_runs = self._plan.concurrency
        async with asyncio.TaskGroup() as group:
            for _ in range(self._plan.concurrency):
                group.create_task(work())
        if self._unreachable and next(remaining, None):
            raise self._unreachable

    async def _run_one(self, index: int, task: Task, seed: int) -> None:
        plan = self._plan
        recorded: list[Run] = []
        recorder = Recorder(recorded.append)
        scope = RolloutScope(index, seed, self._gate, recorder.address_of, plan.origin == "rollout")

        config = RunnableConfig(callbacks=[recorder, scope], recursion_limit=_MOST_GRAPH_STEPS)
        if plan.team.graph.checkpointer:
            config["configurable"] = {"thread_id": new_id()}

        def labelled() -> Run:
            return replace(recorded[0], task=task, origin=plan.origin, seed=seed, training=plan.training)

        try:
            try:
                await plan.team.ainvoke(task, config)
            except Exception as error:
                # A wrong key or model name would fail every run alike, so it stops the job with one message.
                if not recorded or (isinstance(error, InputError) and not self._any_succeeded):
                    raise
                if isinstance(error, UnreachableError):
                    self._unreachable = error
            run = labelled()
            if run.status == "ok":
                self._any_succeeded = True
                if plan.team.reward:
                    async with self._scoring:
                        feedback = await asyncio.to_thread(score, plan.team.reward, run)
                    run = replace(run, feedback=(feedback,))
        except asyncio.CancelledError:
            # Answers that were already paid for are kept.
            if recorded and any(call.status == "ok" for call in recorded[0].calls):
                plan.store._writer.offer(labelled())
            raise
        await asyncio.wrap_future(plan.store._writer.submit(run))
        self.ended.put((index, run))
