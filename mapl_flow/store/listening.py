"""Telling a team's hooks of the feedback that this process gives, once its run is there."""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass, replace

from mapl_flow.core.errors import MaplFlowError
from mapl_flow.core.process.fork_safety import around_forks
from mapl_flow.core.records import Correction, Feedback, Label, Run
from mapl_flow.store.label_checks import fitted_late
from mapl_flow.store.patience import PATIENCE, patience
from mapl_flow.store.run_rows import read_run
from mapl_flow.store.sealing import hidden_id
from mapl_flow.store.writer import Writer

_MOST_AWAITED = 1000
_LEAST_SECONDS, _MOST_SECONDS = 0.25, 86_400.0

# Who in this process is told of feedback, by the store's name and the team's.
# Each is given the name of a hook's method, the run and the label.
listeners: dict[tuple[str | None, str], Callable[[str, Run, Label], None]] = {}


def tell(run: Run, label: Label) -> None:
    if listener := listeners.get((run.store, run.team)):
        if isinstance(label, Feedback):
            feedback = (*(one for one in run.feedback if one != label), label)
            listener("on_feedback", replace(run, feedback=feedback), label)
        elif isinstance(label, Correction):
            corrections = (*(one for one in run.corrections if one != label), label)
            listener("on_label", replace(run, corrections=corrections), label)
        else:
            listener("on_label", run, label)


@dataclass(eq=False)
class _Awaited:
    writer: Writer
    label: Label
    names: tuple[str, ...]
    since: float
    look_at: float = 0.0

    def is_over(self) -> bool:
        """Any process may store the run, so it is looked for, and ever less often."""
        waited = time.monotonic() - self.since
        self.look_at = time.monotonic() + waited / 2
        with suppress(MaplFlowError), patience(PATIENCE):
            if not self.writer.outage:
                runs = [read_run(self.writer.database, name, whole=True) for name in self.names]
                tell(runs[0], fitted_late(self.label, runs))
                return True
        return waited > _MOST_SECONDS or any(hidden_id(name) in self.writer.left_out for name in self.names)


class _Lookout:
    """Its thread lives only while feedback waits."""

    def __init__(self) -> None:
        self._begin()
        around_forks(self, in_child=_Lookout._begin)

    def _begin(self) -> None:
        self._awaited: deque[_Awaited] = deque(maxlen=_MOST_AWAITED)
        self._lock, self._is_looking = threading.Lock(), False

    def tell_later(self, writer: Writer, label: Label, names: tuple[str, ...]) -> None:
        if any(store == writer.database.name for store, _ in list(listeners)):
            # No thread can be started during exit.
            with self._lock, suppress(RuntimeError):
                self._awaited.append(_Awaited(writer, label, names, time.monotonic()))
                if not self._is_looking:
                    Context().run(threading.Thread(target=self._look, daemon=True).start)
                    self._is_looking = True

    def _look(self) -> None:
        while True:
            time.sleep(_LEAST_SECONDS)
            with self._lock:
                self._is_looking = bool(awaited := list(self._awaited))
            if not awaited:
                return
            for one in awaited:
                if one.look_at <= time.monotonic() and one.is_over():
                    with self._lock, suppress(ValueError):
                        self._awaited.remove(one)


tell_later = _Lookout().tell_later
