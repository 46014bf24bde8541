"""The processes of one `accelerate launch`: the first gives orders, and the others carry them out.

Orders and other small messages go over gloo, where a process may wait for any time. Tensors go through
accelerate's collectives on the device, and only between two such messages.

An error in the midst of shared work leaves the processes out of step, so it ends the launch. The first error
is noted in the launcher's store, and is the one that every process reports.
"""

import atexit
import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import cache
from typing import Any, NoReturn, TypeVar

import torch
from torch import distributed

from mapl_flow.core.errors import InputError, MaplFlowError, describe
from mapl_flow.core.process.rank import is_launched, process_count, process_index
from mapl_flow.models.engine.weights.loading import pick_device

T = TypeVar("T")

# The others wait while the first samples or scores, which can take any time.
_PATIENCE = timedelta(days=7)
_M_MMAP_THRESHOLD = -3
_FAILURE = "mapl-flow/failure"
_GONE = "A process of the training has gone, or the launcher was stopped."
_UNSUPPORTED = {
    "DEEPSPEED": "DeepSpeed",
    "MEGATRON_LM": "Megatron-LM",
    "PARALLELISM_CONFIG": "a parallelism config",
}


@cache
def connect() -> "Launch | None":
    """None in a process that is on its own."""
    if not is_launched():
        return None
    for name, what in _UNSUPPORTED.items():
        if _is_on(name):
            raise InputError(f"A training cannot be launched with {what}. Use --multi_gpu or --use_fsdp.")
    is_sharded = _is_on("FSDP")
    # Models are sharded as they are read, at a precision of their own. If transformers and accelerate saw
    # these, they would read the weights in the first process alone, shard them again, and cast them.
    os.environ.update(ACCELERATE_USE_FSDP="false", ACCELERATE_MIXED_PRECISION="no")
    return Launch(is_sharded) if process_count() > 1 else None


def _is_on(name: str) -> bool:
    return os.environ.get(f"ACCELERATE_USE_{name}", "").lower() in ("true", "1")


class Launch:
    def __init__(self, is_sharded: bool) -> None:
        from accelerate import PartialState

        self.is_sharded, self.index, self.size = is_sharded, process_index(), process_count()
        on_cpu = pick_device().type != "cuda"
        if is_sharded and on_cpu and torch.cuda.is_available():
            raise InputError(
                "FSDP uses the GPUs. Unset MAPL_FLOW_DEVICE, or hide them with CUDA_VISIBLE_DEVICES=."
            )
        if is_sharded and on_cpu and sys.platform == "linux":
            # Otherwise glibc keeps the freed copies of the layers, which soon outgrow the whole model.
            with suppress(AttributeError):
                ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**20)
        os.environ["MAPL_FLOW_DEVICE"] = str(PartialState(cpu=on_cpu).device)
        self._group = distributed.new_group(backend="gloo", timeout=_PATIENCE)
        self._notes = self._group.get_group_store()
        self._lock = threading.RLock()
        self._failure: str | None = None
        self._is_interrupted = False
        if not self.index:
            atexit.register(self._dismiss)
        if threading.current_thread() is threading.main_thread():
            if self.index:
                signal.signal(signal.SIGINT, self._on_interrupt)
            elif signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
                signal.signal(signal.SIGTERM, self._on_terminate)

    def exchange(self, own: T) -> list[T]:
        """What each process gives, once all of them are here."""
        if self._is_interrupted:
            raise KeyboardInterrupt
        each: list[Any] = [None] * self.size
        distributed.all_gather_object(each, own, self._group)
        return each

    def tell(self, message: Any = None) -> Any:
        """The first process's message, once all of them are here."""
        self.exchange(None)
        box = [message]
        distributed.broadcast_object_list(box, 0, self._group)
        return box[0]

    def order(self, work: Callable[..., object], *arguments: Any) -> None:
        """In the first process, within `together`: have each other one call `work`."""
        self.tell((work, arguments))

    def turn(self) -> AbstractContextManager[object]:
        """The first process has many threads, and only one at a time may talk to the others."""
        return nullcontext() if self.index else self._lock

    @contextmanager
    def together(self) -> Iterator[None]:
        """For work that all processes do in step."""
        with self.turn():
            self.check()
            try:
                yield
            except BaseException as error:
                cause = self.leave(error)
                if isinstance(error, Exception) and str(cause) != self._worded(error):
                    raise cause from error
                raise

    def aside(self, work: Callable[[], T]) -> T:
        """Within `together`: all get the result of what the first alone does, which may give orders too."""
        if self.index:
            result: T = self._obey()
            return result
        self._lock.release()
        try:
            result = work()
        finally:
            self._lock.acquire()
        self.check()
        self.tell((None, result))
        return result

    def check(self) -> None:
        if self._failure:
            raise MaplFlowError(self._failure)

    def leave(self, error: BaseException | None = None) -> MaplFlowError:
        """Do no more shared work. Returns the launch's first error, which may be another process's."""
        if not self._failure:
            is_lost = isinstance(error, distributed.DistError) or "gloo/transport" in str(error)
            self._failure = _GONE if error is None or is_lost else self._worded(error)
            with suppress(RuntimeError):
                self._failure = self._notes.compare_set(_FAILURE, "", self._failure).decode()
        return MaplFlowError(self._failure)

    def follow(self) -> NoReturn:
        """In any process but the first: carry out its orders until it exits."""
        try:
            self._obey()
        except BaseException as error:
            if (cause := str(self.leave(error))) in (self._worded(error), _GONE):
                print(f"Error: {cause}", file=sys.stderr)
            sys.stderr.flush()
            # The launcher ends the rest when one exits. An orderly exit might wait for a collective.
            os._exit(1)
        distributed.destroy_process_group()
        raise SystemExit

    def _obey(self) -> Any:
        while True:
            work, given = self.tell()
            if work is None:
                return given
            work(*given)

    def _worded(self, error: BaseException) -> str:
        what = "was interrupted." if isinstance(error, KeyboardInterrupt) else f"failed: {describe(error)}"
        return f"Process {self.index} of the training {what}"

    def _on_interrupt(self, *_: object) -> None:
        """It stops at the next message. If it left a collective, the first could write no checkpoint."""
        self._is_interrupted = True

    def _on_terminate(self, *_: object) -> None:
        """The launcher's word that a process has exited. There are 30 seconds left for a checkpoint."""
        if not self._failure:
            raise self.leave()

    def _dismiss(self) -> None:
        with suppress(MaplFlowError, RuntimeError), self.together():
            self.tell((None, None))
            distributed.destroy_process_group()
