"""One run that a job is to make, here or on a pool of workers."""

import asyncio
import threading
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any, Protocol

from langchain_core.runnables import RunnableConfig

from mapl_flow.core.caps import CapError
from mapl_flow.core.records import Origin, Run
from mapl_flow.core.text.limits import USUAL_STEPS
from mapl_flow.core.variables import holding
from mapl_flow.models.engine import engine_for
from mapl_flow.models.engine.dispatcher import Dispatcher
from mapl_flow.runtime.effects.files import watch_open_files
from mapl_flow.runtime.effects.pollers import watching_pollers
from mapl_flow.runtime.effects.web import watch_requests
from mapl_flow.runtime.job_scope import JobScope, active_job
from mapl_flow.runtime.proof import install_guards
from mapl_flow.runtime.record import active_recorder
from mapl_flow.runtime.recording.ends import is_stream
from mapl_flow.runtime.recording.recorder import Recorder
from mapl_flow.runtime.sandbox.guard import Sandbox
from mapl_flow.store import Store
from mapl_flow.teams.team import Team

# A run and its attempt's place. One that a cap cut short has no place: it is stored, and given to no caller.
Ended = tuple[int | None, Run]
Ends = Generator[Ended, None, None]
OnRun = Callable[[Run], None]
_UNREAD = "The graph returns a stream, which nothing reads here. Let its last node read it unless is_live()."


def can_act(team: Team) -> bool:
    """Whether its live runs may have side effects. Those of a node's own code are in no log."""
    return not team.built_in or any(agent.tools for agent in team.agents.values())


@dataclass(eq=False)
class Attempt:
    """One run that a job is to make. A subclass says how the graph is invoked."""

    team: Team
    origin: Origin
    seed: int
    seeds: Mapping[str, int] = field(default_factory=dict)
    # Tells apart the teams that a job compares, as one may work where another cannot.
    side: str = ""
    sandbox: Sandbox | None = field(default=None, init=False)
    # The team's run so far: it is recorded each time that the graph stops.
    run: Run | None = field(default=None, init=False)
    # From when the team is invoked until its graph starts.
    is_starting: bool = field(default=True, init=False)
    # As the job has stored it.
    stored: Run | None = field(default=None, init=False)

    @property
    def purpose(self) -> Origin:
        return self.origin

    @property
    def given(self) -> list[Any]:
        """The app's own objects that the graph is invoked with."""
        return []

    @property
    def may_have_effects(self) -> bool:
        return not self.sandbox and can_act(self.team)

    async def play(self, config: RunnableConfig) -> None:
        raise NotImplementedError

    def maker(self) -> Callable[[Team], "Attempt"]:
        """What makes this attempt again from its team, and can be pickled for another process."""
        given = {one.name: getattr(self, one.name) for one in fields(self) if one.init and one.name != "team"}
        return partial(type(self), **given)

    def labelled(self, run: Run) -> Run:
        return run

    async def invoke(self, input: Any, config: RunnableConfig, *, sync: bool, **options: Any) -> Any:
        self.is_starting = True
        if sync:
            return await asyncio.to_thread(self.team.invoke, input, config, **options)
        return await self.team.ainvoke(input, config, **options)

    async def make(self, index: int, dispatcher: Dispatcher, on_start: OnRun, others: "OtherRuns") -> None:
        """Play it within its job's scope, and record it in `run`."""
        if self.sandbox:
            install_guards()
            watch_open_files()
        watch_requests()

        recorder = _AttemptRecorder(self, on_start) if self.sandbox else _LiveRecorder(self, on_start, others)
        scope = JobScope(index, dispatcher, recorder, self.seed, self.seeds, self.purpose, self.sandbox)
        team, sandbox = self.team, self.sandbox
        watching = watching_pollers(sandbox, team, self.given, team.reward) if sandbox else nullcontext()
        with watching, holding(active_job, scope), holding(active_recorder, recorder):
            await self.play(RunnableConfig(callbacks=[recorder, scope], recursion_limit=USUAL_STEPS))

    def outcome(self, store: Store | None, capped: CapError | None) -> Run:
        """The run as it is to be stored. One that a cap or the sandbox cut short has no answer."""
        assert self.run
        name = store.database.name if store else None
        run = replace(self.run, origin=self.origin, seed=self.seed, _store=name)
        if self.sandbox and self.sandbox.blocked:
            run = replace(run, status="blocked", error=self.sandbox.blocked, output="")
        elif self.sandbox and (past := self.sandbox.memory.past) and past.unknown:
            run = replace(run, status="cancelled", error=past.unknown, output="")
        elif self.sandbox and is_stream(run.output):
            run = replace(run, status="blocked", error=_UNREAD, output="")
        if capped:
            calls = tuple(
                replace(call, status="cancelled", _raw=None) if call.error == str(capped) else call
                for call in run.calls
            )
            run = replace(run, status="cancelled", error=str(capped), output="", calls=calls)
        return self.labelled(run)


class _AttemptRecorder(Recorder):
    """A thread that outlives the graph may go on to call a model, and that is no run of the team's."""

    def __init__(self, attempt: Attempt, on_start: OnRun) -> None:
        super().__init__(self._ended, unfinished=lambda *_: attempt.run)
        self._attempt = attempt
        self._on_start: OnRun | None = on_start

    def admit(self, run: Run) -> Run:
        on_start, self._on_start = self._on_start, None
        if on_start:
            on_start(replace(run, origin=self._attempt.origin, seed=self._attempt.seed))
        return run

    def _ended(self, run: Run) -> None:
        if run.start or not self._attempt.run:
            self._attempt.run = run


class OtherRuns(Protocol):
    def other_started(self, run: Run) -> None: ...

    def other_ended(self, run: Run) -> None: ...

    def other_withdrawn(self, run: Run) -> None: ...

    def store_again(self, attempt: Attempt) -> None: ...


class _LiveRecorder(_AttemptRecorder):
    """What a live run leaves going is the app's own work, and makes runs of its own."""

    keeps_background = is_always_open = stores_again = True

    def __init__(self, attempt: Attempt, on_start: OnRun, others: OtherRuns) -> None:
        super().__init__(attempt, on_start)
        self._others, self._own, self._ending = others, set[str](), threading.Lock()
        self._unfinished = lambda *_: None

    def admit(self, run: Run) -> Run:
        if not self._attempt.is_starting:
            self._others.other_started(run)
            return run
        self._own.add(run.id)
        self._attempt.is_starting = run.team != self._attempt.team.name
        return super().admit(run)

    def withdraw(self, run: Run) -> None:
        self._others.other_withdrawn(run)

    def _ended(self, run: Run) -> None:
        if run.id in self._own:
            with self._ending:
                had = self._attempt.run
                if not (had and had.id == run.id and had.latency > run.latency):
                    super()._ended(run)
            self._others.store_again(self._attempt)
        else:
            self._others.other_ended(run)


class Workers(Protocol):
    def runs(
        self, attempts: Iterable[Attempt], concurrency: int, store: Store | None
    ) -> Generator[list[Ended], None, None]: ...


active_pool: ContextVar[Workers | None] = ContextVar("mapl_flow_pool", default=None)


def load_models(team: Team) -> None:
    """Before a job starts, so that a model that cannot be loaded is one error."""
    if active_pool.get():
        return
    for agent in team.agents.values():
        if agent.is_local and not agent.served_by:
            engine_for(agent.model)
    if team.learned:
        team.learned.prepare()
