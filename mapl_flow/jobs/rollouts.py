"""Running a team over many tasks: through its graph, scored by its reward, and into the store."""

import logging
import secrets
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import cache
from itertools import repeat
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.types import Command

from mapl_flow.core.call_marks import is_lookup
from mapl_flow.core.errors import InputError, MaplFlowError, describe
from mapl_flow.core.records import CONCURRENCY, Origin, Run, Task, derive_seed
from mapl_flow.core.versions import QUOTES
from mapl_flow.jobs.attempt import Attempt, load_models
from mapl_flow.jobs.job import run_job
from mapl_flow.jobs.logged_approvals import LoggedApprovals
from mapl_flow.jobs.logged_starts import (
    Start,
    begin_turn,
    is_personal,
    logged_starts,
    restored,
    thread_for,
    warn_of_missing,
)
from mapl_flow.jobs.logged_tools import LoggedTools, Results, decoder_for, logged_results, logged_with_tools
from mapl_flow.runtime.recording.entrypoints import PREVIOUS, is_entrypoint, logged_value
from mapl_flow.runtime.sandbox.guard import Sandbox
from mapl_flow.runtime.sandbox.memory import Memory
from mapl_flow.store import Store
from mapl_flow.teams.references import References, reference_keys
from mapl_flow.teams.team import Team

logger = logging.getLogger(__name__)

_MOST_RESUMES = 20
_UNANSWERED = (
    'The graph was interrupted, and the log has no answer to that question. Give the team a "resume".'
)


@dataclass(frozen=True)
class Rollouts:
    """Iterating runs each task `samples` times, as one job, and gives the runs in that order."""

    team: Team
    tasks: Sequence[Task]
    store: Store
    origin: Origin
    samples: int = 1
    seed: int | None = None
    training: str | None = None
    concurrency: int = CONCURRENCY
    on_run: Callable[[Run], None] | None = None
    # The places among `draws` that are not to be run.
    without: Container[int] = ()
    # The team's fingerprint, which each run's start keeps, so that a resume can tell an edit.
    fingerprint: Sequence[str] = ()
    # The team whose log gives the tasks their starts, if that is another.
    logged_by: str | None = None

    def __iter__(self) -> Iterator[Run]:
        load_models(self.team)
        return run_job(self.attempts(), self.store, concurrency=self.concurrency, on_run=self.on_run)

    def draws(self) -> Iterator[tuple[Task, int]]:
        """Each run's task and seed. No seed depends on a task's place, so a subset repeats its runs."""
        seed = secrets.randbits(63) if self.seed is None else self.seed
        drawn: Counter[str] = Counter()
        for task in self.tasks:
            for _ in range(self.samples):
                yield task, derive_seed(seed, task.id, drawn[task.id])
                drawn[task.id] += 1

    def attempts(self) -> Iterator[Attempt]:
        is_live, references = self.origin == "live", reference_keys(self.team, self.tasks)
        by_task = logged_starts(self.store, self.logged_by or self.team.name, self.tasks)
        with_tools = repeat([]) if is_live else logged_with_tools(self.store, self.team.name, self.tasks)
        if is_live:
            unread, by_task = by_task, repeat([])
            # A live job can start while the store is down.
            with suppress(MaplFlowError):
                by_task = iter([*unread]) if any(references) else by_task
        by_draw = (own for own in zip(by_task, with_tools, strict=False) for _ in range(self.samples))
        shared: dict[str, Any] = {"training": self.training, "fingerprint": self.fingerprint}
        for place, ((task, seed), (logged, runs)) in enumerate(zip(self.draws(), by_draw, strict=False)):
            if place in self.without:
                continue
            # A trainer compares a task's samples with each other. A live run must not act as a logged user.
            turn = place % self.samples if self.origin == "eval" else 0
            start = logged[turn % len(logged)] if logged and not is_live else {}
            own: dict[str, Any] = {"start": start, "results": logged_results(runs, start)}
            # Whatever an app has logged as a field was an input.
            own["withheld"] = () if logged else _withheld(references)
            yield _Rollout(self.team, self.origin, seed, task=task, **own, **shared)


@cache
def _withheld(keys: References) -> Sequence[str]:
    """It is said once."""
    as_input = 'If it is an input, give the team an "input" function.'
    for key in keys.doubtful:
        raise InputError(
            f'The column "{key}" could be an input or the right answer, as a node may write that key of the '
            f"state. If it is the right answer, give it a name that the state does not have. {as_input}"
        )
    if keys.sure:
        named = '" or "'.join(keys.sure)
        logger.info(
            'The graph is not given the column "%s", which is taken for the right answer. %s', named, as_input
        )
    return keys.sure


@dataclass(eq=False, kw_only=True)
class _Rollout(Attempt):
    task: Task
    training: str | None
    fingerprint: Sequence[str]
    results: Results
    # Empty unless an app has logged the task.
    start: Start
    # The keys of the state that the task's columns must not fill.
    withheld: Sequence[str]

    def __post_init__(self) -> None:
        if self.origin != "live":
            self.sandbox = Sandbox(LoggedTools(self.results, self.team) if self.results else None)

    async def play(self, config: RunnableConfig) -> None:
        team, sync = self.team, self.team.needs_sync
        try:
            await self._on_new_thread(config, sync=sync)
        except NotImplementedError:
            # Some checkpointers and middleware have no async form, which shows only when they are reached.
            calls = self.run.calls if self.run and not self.sandbox else ()
            effects = any(call.kind == "tool" and not is_lookup(call) for call in calls)
            if sync or effects:
                raise
            team.needs_sync = True
            if self.sandbox:
                self.sandbox.memory = Memory()
            await self._on_new_thread(config, sync=True)

    async def _on_new_thread(self, config: RunnableConfig, *, sync: bool) -> None:
        resume, start = self.team.resume if self.sandbox else None, self.start
        decode, thread = decoder_for(self.team, {}), thread_for(start)
        if self.sandbox and (start or resume is not None):
            self.team = copy(self.team)
        if self.sandbox and resume is not None and not self.team.graph.checkpointer:
            self.team.graph = self.team.graph.copy({"checkpointer": self.sandbox.memory.saver()})
        options: dict[str, Any] = {}
        given: Any = self.task
        if start:
            own, metadata, options["context"] = restored(start, decode)
            config = {**config, "configurable": own, "metadata": metadata}
        if self.sandbox and "at" in start:
            decode.missing.clear()
            given = begin_turn(self.team, self.sandbox.memory, self.task, start, decode, thread)
            warn_of_missing(start["run"], decode)
        if self.team.graph.checkpointer or start.get("thread"):
            config = {**config, "configurable": {**config.get("configurable", {}), "thread_id": thread}}
            if self.sandbox and PREVIOUS in self.task.fields and is_entrypoint(self.team.graph):
                self.sandbox.memory.saver(self.team.graph.checkpointer)
                saved = {"memory": [thread, ""], "step": 0, "versions": {PREVIOUS: 1}, "seen": {}}
                previous = logged_value(self.team.graph, self.task, PREVIOUS)
                self.sandbox.memory.restore(saved, {PREVIOUS: previous})
        if self.withheld:
            given = {key: one for key, one in self.team.as_state(given).items() if key not in self.withheld}
        state = await self.invoke(given, config, sync=sync, **options)
        approvals = LoggedApprovals(start, decode)
        for _ in range(_MOST_RESUMES + len(start.get("resumes", ()))):
            if not self.run or self.run.status != "interrupted":
                return
            answers = approvals.answers(self.run) if resume is None else _answers_by(resume, state)
            if answers is None:
                return
            given = Command(resume=answers) if answers else None
            state = await self.invoke(given, config, sync=sync, **options)

    def labelled(self, run: Run) -> Run:
        own: dict[str, Any] = {"team": list(self.fingerprint)} if self.fingerprint else {}
        own |= {"at": self.start["at"]} if "at" in self.start else {}
        # A person was asked there too. What they would have said is unknown, and is not the team's fault.
        was_asked = self.start.get("resumes") or "pause" in self.start
        if run.status == "interrupted" and was_asked and self.team.resume is None:
            run = replace(run, status="cancelled", error=_UNANSWERED)
        if is_personal(self.start):
            # So that it is deleted with that run, also if others have asked the same.
            run = replace(run, tags=(*run.tags, QUOTES + self.start["run"]))
        return replace(run, task=self.task, training=self.training, _start=run.start and {**run.start, **own})


def _answers_by(resume: Any, state: Any) -> dict[str, Any]:
    asked = state.get("__interrupt__", ()) if isinstance(state, dict) else ()
    try:
        return {one.id: resume(one.value) if callable(resume) else resume for one in asked}
    except Exception as error:
        raise InputError(f"The team's resume function failed: {describe(error)}") from error
