"""Several processes on one listening socket. They are forked, so the libraries are imported only once."""

import logging
import multiprocessing
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Any

from mapl_flow.core.errors import InputError, MaplFlowError

logger = logging.getLogger(__name__)

# It is given a function to call with some text once it takes requests, and whether it replaces a worker.
Work = Callable[[Callable[[str], None], bool], None]
_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_RESTART_SECONDS = 1.0


class Workers:
    """One that dies is replaced. One that cannot start at first stops them all, with its error."""

    def __init__(self, count: int, work: Work, listener: socket.socket) -> None:
        if "fork" not in multiprocessing.get_all_start_methods():
            raise InputError("This system cannot fork, which --workers needs. Start several servers instead.")
        self._count, self._work, self._listener = count, work, listener
        self._processes: list[BaseProcess] = []
        self._signal: int | None = None

    def run(self, on_ready: Callable[[str], None]) -> None:
        """Until a signal, and then until every worker has finished its requests."""
        before = [signal.signal(number, self._stop) for number in _SIGNALS]
        try:
            # The first goes alone, so that a mistake in a team file is reported once.
            about = self._ready(self._start())
            for pipe in [self._start() for _ in range(self._count - 1)]:
                self._ready(pipe)
            if not self._signal:
                on_ready(about)
            while not self._signal:
                wait([process.sentinel for process in self._processes], _RESTART_SECONDS)
                self._replace_dead()
        finally:
            self._stop(self._signal or signal.SIGTERM, None)
            self._listener.close()
            for process in self._processes:
                process.join()
            for number, handler in zip(_SIGNALS, before, strict=True):
                signal.signal(number, handler)
        if self._signal == signal.SIGINT:
            raise KeyboardInterrupt

    def _stop(self, number: int, _: FrameType | None) -> None:
        self._signal = self._signal or number
        for process in self._processes:
            process.terminate()

    def _start(self, *, replaces: bool = False) -> Connection:
        context = multiprocessing.get_context("fork")
        ours, theirs = context.Pipe(duplex=False)
        if not self._signal:
            process = context.Process(target=_worker, args=(self._work, theirs, replaces))
            # Or the child could be given a signal while it still has this process's handler.
            signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
            try:
                process.start()
                self._processes.append(process)
            finally:
                signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
        theirs.close()
        return ours

    def _ready(self, pipe: Connection) -> str:
        said: Any = "" if self._signal else None
        with pipe, suppress(EOFError):
            said = pipe.recv()
        if isinstance(said, MaplFlowError):
            raise said
        if said is None and not self._signal:
            raise MaplFlowError("A worker ended before it was ready.")
        return said or ""

    def _replace_dead(self) -> None:
        for dead in [process for process in self._processes if not process.is_alive()]:
            if self._signal:
                return
            self._processes.remove(dead)
            logger.error(
                "Worker %s ended with the code %s. Another takes its place.", dead.pid, dead.exitcode
            )
            try:
                self._ready(self._start(replaces=True))
            except MaplFlowError as error:
                logger.error("%s", error)
                time.sleep(_RESTART_SECONDS)


def _worker(work: Work, parent: Connection, replaces: bool) -> None:
    # Ctrl-C reaches every process of a terminal, and the parent answers it with SIGTERM.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
    try:
        work(parent.send, replaces)
    except (MaplFlowError, OSError) as error:
        try:
            parent.send((InputError if isinstance(error, InputError) else MaplFlowError)(str(error)))
        except OSError:
            logger.error("%s", error)
    except Exception:
        # multiprocessing would print it with any secret that it quotes.
        logger.exception("A worker failed.")
        raise SystemExit(1) from None
