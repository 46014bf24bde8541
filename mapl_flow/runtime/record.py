"""`record`: every graph that is invoked inside the block, or after `start`, becomes a run in the store."""

import asyncio
import atexit
import logging
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import Context, ContextVar, Token, copy_context
from dataclasses import dataclass
from typing import Any, NamedTuple, Self
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables.config import var_child_runnable_config

from mapl_flow.core.errors import InputError, MaplFlowError, accepts
from mapl_flow.core.process.fork_safety import around_forks
from mapl_flow.core.records import Run, changed, derive_seed
from mapl_flow.core.redaction import Redact
from mapl_flow.core.team_redaction import recorded_with
from mapl_flow.core.variables import holding
from mapl_flow.runtime.clients import watch_clients
from mapl_flow.runtime.job_scope import LiveRuns, active_job, job_of, sandbox_of
from mapl_flow.runtime.node_cache import keep_versions_apart
from mapl_flow.runtime.recording.recorder import Recorder
from mapl_flow.runtime.run_streams import follow_streams
from mapl_flow.runtime.run_threads import follow_threads
from mapl_flow.runtime.scopes import handlers_of, offer_handler, thread_origin
from mapl_flow.store import Store, StoreLike, as_store
from mapl_flow.store.outages import unfinished_run

logger = logging.getLogger(__name__)

# A recording that lasts as long as its process keeps this many ids, so that memory stays flat.
_NEWEST_IDS = 1000

# Set to None, it also turns off a recording that was started for the whole process.
active_recorder: ContextVar[Recorder | None] = ContextVar("mapl_flow_recorder")
_started: list[Recorder] = []
# A recorder for each block that any thread is in.
_open: list[Recorder] = []
# The blocks that this thread or task is in. Several may be in one recording's at once.
_blocks: ContextVar[tuple[tuple["Recording", Token[Any]], ...]] = ContextVar("mapl_flow_blocks", default=())
_tracked: ContextVar[tuple[tuple[list[str], Sequence[str]], ...]] = ContextVar(
    "mapl_flow_tracked", default=()
)


def _active_or_started() -> Recorder | None:
    """A context variable that is set at start-up would not reach a server's requests."""
    around = _thread_recorders()
    return active_recorder.get(_started[-1] if _started and (not around or _started[-1] in around) else None)


def _thread_recorders() -> list[Recorder]:
    """Those of the run that started this thread. Once that has ended, those whose blocks are still open."""
    if not (origin := thread_origin.get()):
        return []
    recorders = (one for one in origin.callbacks.handlers if isinstance(one, Recorder))
    return [one for one in recorders if origin.goes_on or one.is_always_open or one in _open]


watch_clients()
# Now, as a graph may have begun before its node makes the first team.
keep_versions_apart()
follow_streams()
offer_handler(_active_or_started)
offer_handler(lambda: next((one for one in _thread_recorders() if one not in _started[-1:]), None))


class Target(NamedTuple):
    """What `record` was given."""

    store: Store
    team: str | None


def current_recording(callbacks: Any = None) -> Target | None:
    """Where a run that starts now is recorded."""
    recorders = (*handlers_of(_LiveRecorder, callbacks), _active_or_started())
    return next((one.target for one in recorders if isinstance(one, _LiveRecorder)), None)


@dataclass(frozen=True)
class _Unrecorded:
    """A `redact` that asks a model would otherwise make a run, to be redacted in its turn."""

    redact: Redact

    def __call__(self, text: str) -> str:
        with holding(active_recorder, None):
            return self.redact(text)


class _LiveRecorder(Recorder):
    keeps_background = stores_again = True

    def __init__(
        self, store: Store, team: str | None, tags: Sequence[str], sample: float, redact: Redact | None
    ) -> None:
        super().__init__(self._keep, self._unfinished_run, team)
        follow_threads()
        self.run_ids: list[str] = []
        self.target = Target(store, team)
        self._store, self._tags, self._sample, self._redact = (
            store,
            tags,
            sample,
            redact and _Unrecorded(redact),
        )
        around_forks(self, in_child=Recorder.leave_to_parent)

    def on_graph_start(self, loop: Any, *, run_id: UUID) -> None:
        super().on_graph_start(loop, run_id=run_id)
        if not sandbox_of():
            LiveRuns.note_graph(loop)

    def admit(self, run: Run) -> Run | None:
        if job_of():
            return None
        LiveRuns.note_run()
        if not self._is_sampled(run.thread):
            self._store.writer.leave_out(run)
            return None
        tags = [*self._tags, *run.tags]
        for ids, own in ((self.run_ids, ()), *_tracked.get()):
            tags += own
            if not (run.start and run.id in ids):
                ids.append(run.id)
        if self in _started:
            del self.run_ids[:-_NEWEST_IDS]
        admitted = changed(run, tags=tuple(dict.fromkeys(tags)))
        if self._redact:
            recorded_with[self._store.database.name, run.team] = self._redact
        # A run that is resumed is in the store already, and stays as it is if this attempt dies.
        if not run.start:
            self._store.writer.expect(admitted, self._redact)
        return admitted

    def withdraw(self, run: Run) -> None:
        self._store.writer.forget(run.id)
        for ids, _ in ((self.run_ids, ()), *_tracked.get()):
            with suppress(ValueError):
                ids.remove(run.id)

    def _keep(self, run: Run) -> None:
        self._store.writer.offer(run, self._redact)

    def _is_sampled(self, thread: str | None) -> bool:
        """Every process decides alike for a thread, so a conversation is kept whole or not at all."""
        if self._sample == 1:
            return True
        draw = random.SystemRandom().random() if thread is None else derive_seed("sample", thread) / 2**63
        return draw < self._sample

    def _unfinished_run(self, team: str, thread: str) -> Run | None:
        try:
            return unfinished_run(self._store.writer, team, thread) if self._is_sampled(thread) else None
        except MaplFlowError as error:
            logger.error("A resumed graph is recorded as a new run. %s", error)
            return None


class Recording:
    """`run_ids` lists the runs in the order that they started.

    A thread that no run started does not inherit a block. Give its calls
    `config={"callbacks": [recording.handler]}`.
    """

    def __init__(self, store: Store, recorder: _LiveRecorder) -> None:
        self.run_ids = recorder.run_ids
        self.handler: BaseCallbackHandler = recorder
        self._store, self._recorder = store, recorder

    def __enter__(self) -> Self:
        _open.append(self._recorder)
        _blocks.set((*_blocks.get(), (self, active_recorder.set(self._recorder))))
        return self

    def __exit__(self, *_: object) -> None:
        self._leave_block()
        self._make_durable()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *_: object) -> None:
        self._leave_block()
        await asyncio.to_thread(self._make_durable)

    def start(self) -> Self:
        """Record in every thread and task of this process, until `stop` or exit."""
        if self._recorder not in _started:
            _started.append(self._recorder)
            atexit.register(self.stop)
            # Such as what the process before this one left at its death.
            self._store.writer.wake()
        return self

    def stop(self) -> None:
        """End what `start` began, and wait until its runs are committed, unless the store is down."""
        with suppress(ValueError):
            _started.remove(self._recorder)
        atexit.unregister(self.stop)
        self._make_durable()

    @contextmanager
    def track(self, *tags: str) -> Iterator[list[str]]:
        """Gives the ids of the runs that start in this block, such as one request's, and tags them.

        A run outlasts the process from when its id is there. One that is left out by sampling has no id.
        """
        ids: list[str] = []
        with holding(_tracked, (*_tracked.get(), (ids, _checked_tags(tags)))):
            yield ids

    def _leave_block(self) -> None:
        _open.remove(self._recorder)
        blocks = list(_blocks.get())
        if own := [block for block in blocks if block[0] is self]:
            blocks.remove(own[-1])
            _blocks.set(tuple(blocks))
            # The block may have been entered in a context of which this one is a copy.
            with suppress(ValueError):
                active_recorder.reset(own[-1][1])

    def _make_durable(self) -> None:
        # Such as a stream that its reader dropped. If it ends after all, it is stored again.
        self._recorder.end_in_progress()
        self._store.writer.secure()


def record(
    store: StoreLike = None,
    *,
    team: str | None = None,
    tags: Sequence[str] = (),
    sample: float = 1.0,
    redact: Redact | None = None,
) -> Recording:
    """Use with `with` or `async with`, after which the runs are durable, or call `start` on it.

    `team` names the runs of graphs that are no `Team`. `sample` is the share of threads to keep.
    `redact` is given each text before it is written anywhere, and returns what may be stored.
    """
    if not isinstance(sample, int | float) or not 0 <= sample <= 1:
        raise InputError(f"sample is the share of threads to record, from 0 to 1, and cannot be {sample!r}.")
    if team is not None and not (isinstance(team, str) and team.strip()):
        raise InputError(f"team must be a name, and not {team!r:.60}.")
    check_text_function("redact", redact)
    opened = as_store(store)
    return Recording(opened, _LiveRecorder(opened, team, _checked_tags(tags), sample, redact))


def detached_context() -> Context:
    """A copy of this context in which a model call belongs to no recording, job or graph."""
    context = copy_context()
    for variable in (active_recorder, active_job, thread_origin, var_child_runnable_config):
        context.run(variable.set, None)
    return context


def check_text_function(name: str, function: Any) -> None:
    if function is not None and not (callable(function) and accepts(function, 1)):
        raise InputError(f"{name} must be a function from text to text. Write it as: def {name}(text)")


def _checked_tags(tags: Sequence[str]) -> Sequence[str]:
    listed = [tags] if isinstance(tags, str) else list(tags)
    if isinstance(tags, dict) or not all(isinstance(tag, str) for tag in listed):
        raise InputError(f'Tags are a list of text, such as ["prod", "plan:free"], and not {tags!r:.60}.')
    return listed
