"""The workers of a Ray cluster, and a job's runs spread over them.

Only this process writes to the store, and only runs that have come back. So a worker that dies loses
nothing but time: its share is sent to another, unless that could repeat a side effect.
"""

import logging
import math
import os
import socket
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from mapl_flow.core.caps import CapError, Meter, active_meter
from mapl_flow.core.errors import InputError, MaplFlowError, describe
from mapl_flow.core.records import Run, Task, new_id
from mapl_flow.jobs.attempt import Attempt, Ended
from mapl_flow.jobs.loop import Signs
from mapl_flow.jobs.ray.ledger import shared
from mapl_flow.jobs.ray.shipping import Parcel, identity, pack
from mapl_flow.jobs.ray.worker import Outcome, Worker
from mapl_flow.runtime.background import does_no_live_work
from mapl_flow.runtime.job_scope import compared
from mapl_flow.store import Store
from mapl_flow.teams.team import Team

logger = logging.getLogger(__name__)

_MOST_TRIES = 3
_START_SECONDS = 300
_LOST = (
    "The runs of a lost Ray worker were not made again, as they may have had side effects. "
    "The finished runs are stored. To go on, repeat the command with --resume."
)


@dataclass
class _Share:
    """Runs that one worker makes together. `first` is the place of the first in its job."""

    first: int
    arguments: tuple[Any, ...]
    # What is stored, if the worker is lost, of those that may have side effects.
    if_lost: list[Run]
    tries: int = 0


class Pool:
    """A worker for each GPU. If the cluster has none, one for each machine, with all of its cores."""

    def __init__(self, address: str) -> None:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        import ray

        self._ray: Any = ray
        self._is_ours = not ray.is_initialized()
        if self._is_ours:
            _connect(ray, address)
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        wanted = [{"num_gpus": 1, "num_cpus": 0} for node in nodes for _ in range(int(node.get("GPU", 0)))]
        wanted = wanted or [{"num_cpus": int(node["CPU"])} for node in nodes if node.get("CPU", 0) >= 1]
        self._size = len(wanted)
        self._needs: dict[Any, dict[str, int]] = {}
        self._idle: deque[Any] = deque()
        self._starting: dict[Any, Any] = {}
        self._failed_starts = 0
        # The largest first, or a small one could take the only machine that a large one fits.
        for needs in sorted(wanted, key=lambda needs: -needs["num_cpus"]):
            self._start(needs)

    def close(self) -> None:
        for worker in self._needs:
            self._ray.kill(worker)
        if self._is_ours:
            self._ray.shutdown()

    def runs(
        self, attempts: Iterable[Attempt], concurrency: int, store: Store | None
    ) -> Generator[list[Ended], None, None]:
        """Each share's runs as it ends, with their places among `attempts`."""
        if not self._size:
            raise InputError("The Ray cluster has no machine with a CPU or a GPU to run on.")
        with shared(active_meter.get()) as meter:
            yield from self._spread(self._shares(iter(attempts), concurrency), concurrency, meter, store)

    def _spread(
        self, shares: Iterator[_Share], concurrency: int, meter: Meter | None, store: Store | None
    ) -> Iterator[list[Ended]]:
        signs = Signs()
        waiting = deque(islice(shares, 1))
        busy: dict[Any, tuple[Any, _Share]] = {}
        error: Exception | None = None
        since = time.monotonic()
        try:
            # After an error, the shares that have started are waited for, as they are paid for.
            while busy or (waiting and not error):
                while self._idle and waiting and not error and len(busy) < concurrency:
                    worker, share = self._idle.popleft(), waiting.popleft()
                    if store:
                        for run in share.if_lost:
                            store.writer.expect(run)
                    busy[worker.run.remote(signs, meter, *share.arguments)] = worker, share
                    waiting.extend(islice(shares, not waiting))
                since = time.monotonic() if busy else since
                if time.monotonic() - since > _START_SECONDS:
                    raise MaplFlowError(
                        f"No Ray worker started in {_START_SECONDS} s. See why with: ray status"
                    )
                for ended in self._ray.wait([*busy, *self._starting], timeout=1)[0]:
                    if ended in self._starting:
                        self._take_started(ended)
                        continue
                    worker, share = busy.pop(ended)
                    if not (outcome := self._take_outcome(ended, worker, share)):
                        if share.if_lost:
                            yield [(None, run) for run in share.if_lost]
                            error = error or MaplFlowError(_LOST)
                        else:
                            waiting.appendleft(share)
                        continue
                    signs.add(outcome.signs)
                    yield [(None if at is None else share.first + at, run) for at, run in outcome.runs]
                    # A cap lets the runs that had started come back. Another error does not.
                    if outcome.error and not isinstance(outcome.error, CapError):
                        back = {run.seed for _, run in outcome.runs}
                        yield [(None, run) for run in share.if_lost if run.seed not in back]
                    if store:
                        for run in share.if_lost:
                            store.writer.forget(run.id)
                    error = error or outcome.error or (signs.hopeless if waiting else None)
            if error:
                raise error
        finally:
            # They would go on spending on a job that has stopped.
            for worker, _ in busy.values():
                self._replace(worker)

    def _shares(self, attempts: Iterator[Attempt], concurrency: int) -> Iterator[_Share]:
        """Neighbours stay together, so that the samples of a task share their prompt's cache."""
        # The team is held, so that no other can get its identity.
        sent: dict[tuple[Any, ...], tuple[Team, str, Any]] = {}
        first = 0
        while some := list(islice(attempts, concurrency)):
            size = math.ceil(len(some) / self._size)
            for own in (some[start : start + size] for start in range(0, len(some), size)):
                for team in (one.team for one in own if identity(one.team) not in sent):
                    sent[identity(team)] = team, new_id(), self._ray.put(Parcel.of(pack(team)))
                teams = [sent[identity(one.team)] for one in own]
                made = Parcel.of([(key, one.maker()) for one, (_, key, _) in zip(own, teams, strict=True)])
                parcels = {key: parcel for _, key, parcel in teams}
                if_lost = [_as_lost(one) for one in own if one.may_have_effects]
                yield _Share(first, (compared.get(), made, list(parcels), *parcels.values()), if_lost)
                first += len(own)

    def _start(self, needs: dict[str, int]) -> None:
        worker = self._ray.remote(Worker).options(**needs).remote(does_no_live_work.get())
        self._needs[worker], self._starting[worker.ready.remote()] = needs, worker

    def _replace(self, worker: Any) -> None:
        self._ray.kill(worker)
        self._start(self._needs.pop(worker))

    def _take_started(self, ended: Any) -> None:
        worker = self._starting.pop(ended)
        try:
            self._ray.get(ended)
        except self._ray.exceptions.RayError as error:
            self._failed_starts += 1
            if self._failed_starts >= _MOST_TRIES * self._size:
                raise MaplFlowError(
                    f"A Ray worker could not start: {_last_line(error)} Each machine needs this mapl-flow."
                ) from None
            self._replace(worker)
        else:
            self._failed_starts = 0
            self._idle.append(worker)

    def _take_outcome(self, ended: Any, worker: Any, share: _Share) -> Outcome | None:
        """None if the worker has died."""
        try:
            outcome: Outcome = self._ray.get(ended)
        except self._ray.exceptions.RayError as error:
            self._replace(worker)
            share.tries += 1
            if share.tries == _MOST_TRIES:
                raise MaplFlowError(
                    f"{_MOST_TRIES} Ray workers failed on the same runs: {_last_line(error)}"
                ) from None
            again = "" if share.if_lost else ", and its runs are made again"
            logger.warning("A Ray worker was lost%s. %s", again, _last_line(error))
            return None
        self._idle.append(worker)
        return outcome


def _as_lost(attempt: Attempt) -> Run:
    team, why = attempt.team, "Its Ray worker stopped before it had ended."
    run = Run(new_id(), team.name, Task(""), team.version_name, attempt.origin, "abandoned", why)
    return attempt.labelled(replace(run, seed=attempt.seed))


def _connect(ray: Any, address: str) -> None:
    host, _, port = address.rpartition(":")
    try:
        if address != "auto":
            # Ray itself would try for minutes, and takes "local" for a wish to start a cluster.
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(
            f'There is no Ray cluster at "{address}": {_last_line(error)} Give the HOST:PORT that "ray start '
            '--head" printed, or auto, on a machine of that cluster.'
        ) from None


def _last_line(error: BaseException) -> str:
    return describe(error).strip().splitlines()[-1][:300].rstrip(".") + "."
