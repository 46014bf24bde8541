"""Work that would leave the run: for another process, or for a worker that cannot tell whose work it is."""

import asyncio
from collections.abc import Hashable, Iterator
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from mapl_flow.runtime.effects.callers import (
    IMPORTS,
    always,
    caller_of_hook,
    guarding,
    is_apps,
    is_called_by_app,
    judge,
    module_of,
)
from mapl_flow.runtime.effects.reach import within_reach
from mapl_flow.runtime.effects.workers import frames_of_workers, is_taken_unfollowed
from mapl_flow.runtime.job_scope import sandbox_of
from mapl_flow.runtime.run_threads import (
    follow,
    is_connection,
    is_followed,
    joining_sender,
    note_sender,
    was_started_guarded,
)
from mapl_flow.runtime.wrapping import Method

# These start a process to learn about the machine, or to compile for it.
_ASK_THE_MACHINE = (
    *("platform", "ctypes.util", "uuid", "distro", "cpuinfo", "joblib.externals.loky.backend.context"),
    *("torch._inductor", "triton", *IMPORTS),
)
_PROCESS = "start a process", _ASK_THE_MACHINE
EVENTS = dict.fromkeys(
    (
        *("subprocess.Popen", "os.system", "os.exec", "os.spawn", "os.posix_spawn"),
        *("os.fork", "os.forkpty", "os.startfile"),
    ),
    lambda *_: judge(*_PROCESS),
)
_TO_A_WORKER = "hand work to a worker outside its run"

_made_within: WeakSet[Any] = WeakSet()
_borrowed: WeakKeyDictionary[Any, dict[int, Any]] = WeakKeyDictionary()


def _make_queue(original: Method, queue: Any, /, *arguments: Any, **options: Any) -> None:
    original(queue, *arguments, **options)
    if sandbox_of() and isinstance(queue, Hashable):
        _made_within.add(queue)


def _take(original: Method, queue: Any, /, *arguments: Any, **options: Any) -> Any:
    item = original(queue, *arguments, **options)
    if sandbox_of() and queue not in _made_within and is_called_by_app(("asyncio.queues",)):
        _borrowed.setdefault(queue, {})[id(item)] = item
    return item


def _is_work(queue: Any, item: Any) -> bool:
    """A connection is not, nor what a run has taken from a queue and puts back."""
    if not (guarding() and isinstance(queue, Hashable)) or queue in _made_within:
        return False
    return id(item) not in _borrowed.get(queue, ()) and not is_connection(item)


def _put_async(original: Method, queue: asyncio.Queue[Any], item: Any) -> Any:
    """What takes the item is a task with a context of its own. A library's queue is its own business."""
    if _is_work(queue, item):
        caller = caller_of_hook(("asyncio.queues",))
        if is_apps(caller) or module_of(caller).startswith("asyncio."):
            judge(_TO_A_WORKER)
    return original(queue, item)


def _schedule(original: Method, loop: Any, callback: Any, *arguments: Any, **options: Any) -> Any:
    """A put that is left to the queue's own loop may come after the run's end."""
    queue = getattr(callback, "__self__", None)
    is_put = isinstance(queue, asyncio.Queue) and callback.__name__ == "put_nowait"
    if is_put and arguments and _is_work(queue, arguments[0]) and is_called_by_app():
        judge(_TO_A_WORKER)
    return original(loop, callback, *arguments, **options)


def _put(original: Method, queue: Any, item: Any, *arguments: Any, **options: Any) -> Any:
    if _is_work(queue, item) and is_called_by_app(("queue",)) and is_taken_unfollowed(queue):
        judge(f"{_TO_A_WORKER} that has no thread of its own")
    return original(queue, item, *arguments, **options)


def _put_simply(original: Method, queue: Any, item: Any, *arguments: Any, **options: Any) -> Any:
    """A worker may hold `get` as it was before any wrapping, so it cannot be followed as a `Queue`'s is."""
    if _is_work(queue, item) and is_called_by_app() and any(one is queue for one in _known_to_workers()):
        judge(f"{_TO_A_WORKER} through a SimpleQueue")
    if is_followed(queue):
        note_sender(queue, item)
    return original(queue, item, *arguments, **options)


def _take_simply(original: Method, queue: Any, /, *arguments: Any, **options: Any) -> Any:
    """A worker that a replay has started is followed, as live runs may need it next."""
    if not (was_started_guarded() and is_called_by_app()):
        return _take(original, queue, *arguments, **options)
    # Before it waits, as its first item may be a live run's.
    follow(queue)
    return joining_sender(queue, _take(original, queue, *arguments, **options))


def _known_to_workers() -> Iterator[Any]:
    """The objects that the app's code in other threads names, and what those hold, the nearest first."""
    found: list[Any] = []
    for frame in frames_of_workers():
        found += [*frame.f_locals.values(), *map(frame.f_globals.get, frame.f_code.co_names)]
    return within_reach(found)


def _to_a_process(original: Method, /, *arguments: Any, **options: Any) -> Any:
    if guarding() and is_called_by_app():
        judge("hand work to another process")
    return original(*arguments, **options)


WRAPPERS: dict[str, Method] = {
    "multiprocessing.process: BaseProcess: start": always(*_PROCESS),
    "concurrent.futures.process: ProcessPoolExecutor: submit": always(*_PROCESS),
    "multiprocessing.queues: Queue JoinableQueue SimpleQueue: put put_nowait": _to_a_process,
    "multiprocessing.connection: Connection: send send_bytes": _to_a_process,
    "queue: SimpleQueue: put put_nowait": _put_simply,
    "queue: SimpleQueue: get get_nowait": _take_simply,
    "asyncio: Queue: get_nowait": _take,
    "queue: Queue: put": _put,
    "asyncio queue: Queue: __init__": _make_queue,
    "asyncio: Queue: put_nowait": _put_async,
    "asyncio: BaseEventLoop: call_soon_threadsafe": _schedule,
}
