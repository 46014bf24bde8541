"""Following a reward into its threads and tasks, to learn whether it can be run again without harm."""

import threading
from functools import partial
from multiprocessing.pool import ThreadPool
from queue import LifoQueue, Queue
from types import MethodType
from typing import Any

from mapl_flow.core.process.doings import Doings, active_doings
from mapl_flow.core.variables import holding
from mapl_flow.runtime.effects.callers import caller_of_hook, is_called_by_app, is_excused, module_of
from mapl_flow.runtime.effects.clients import is_by_unknown_client
from mapl_flow.runtime.run_threads import is_connection
from mapl_flow.runtime.wrapping import Method

_BETWEEN = ("mapl_flow.runtime", "asyncio", "concurrent.futures._base", "queue", "multiprocessing")


def _rewards_own() -> Doings | None:
    return doings if (doings := active_doings.get()) and is_called_by_app(_BETWEEN) else None


def _unknown_librarys() -> Doings | None:
    """It may upload or send for the reward. A driver's heartbeat or a tracer's upload is its own business."""
    doings = active_doings.get()
    return doings if doings and is_by_unknown_client() and not is_excused(below="mapl_flow.rewards") else None


def _within(doings: Doings, work: Method, /, *arguments: Any, **options: Any) -> Any:
    with holding(active_doings, doings):
        return work(*arguments, **options)


def _start(original: Method, thread: threading.Thread) -> None:
    if (doings := _rewards_own() or _unknown_librarys()) and not thread.ident:
        body = thread.run

        def run(_: threading.Thread) -> None:
            vars(thread).pop("run", None)
            _within(doings, body)

        vars(thread)["run"] = MethodType(run, thread)
        # A progress bar's monitor only redraws it.
        if not type(thread).__module__.startswith("tqdm."):
            doings.started.append(lambda: not thread.is_alive())
    original(thread)


def _submit(original: Method, pool: Any, work: Method, /, *arguments: Any, **options: Any) -> Any:
    if not (doings := _rewards_own() or _unknown_librarys()):
        return original(pool, work, *arguments, **options)
    future = original(pool, partial(_within, doings, work), *arguments, **options)
    doings.started.append(future.done)
    return future


def _await(original: Method, /, *arguments: Any, **options: Any) -> Any:
    future = original(*arguments, **options)
    if doings := _rewards_own():
        doings.started.append(future.done)
    return future


def _schedule(original: Method, /, *arguments: Any, **options: Any) -> Any:
    """For another thread's loop. `run_coroutine_threadsafe` is not wrapped, as apps import it by name."""
    if doings := _rewards_own():
        caller = caller_of_hook(())
        if (module_of(caller), caller.f_code.co_name) == ("asyncio.tasks", "run_coroutine_threadsafe"):
            doings.started.append(caller.f_locals["future"].done)
        elif is_called_by_app():
            doings.had_effect = True
    return original(*arguments, **options)


def _put(original: Method, queue: Any, /, *arguments: Any, **options: Any) -> Any:
    """A connection that goes back to its pool is no work. Libraries keep theirs in a stack."""
    if active_doings.get() and not (arguments and is_connection(arguments[0])):
        is_for_a_worker = isinstance(queue, Queue) and not isinstance(queue, LifoQueue)
        doings = _rewards_own() or (_unknown_librarys() if is_for_a_worker else None)
        # `_give_to_pool` judges what a pool is given.
        if doings and module_of(caller_of_hook(())) != "multiprocessing.pool":
            doings.had_effect = True
    return original(queue, *arguments, **options)


def _hand_over(original: Method, /, *arguments: Any, **options: Any) -> Any:
    if doings := _rewards_own() or _unknown_librarys():
        doings.had_effect = True
    return original(*arguments, **options)


def _give_to_pool(original: Method, pool: Any, func: Method, *arguments: Any, **options: Any) -> Any:
    """Threads can be followed, and are done when `map` returns."""
    if doings := _rewards_own() or _unknown_librarys():
        has_threads = isinstance(pool, ThreadPool)
        func = partial(_within, doings, func) if has_threads else func
        if not (has_threads and original.__name__ in ("map", "starmap")):
            doings.had_effect = True
    return original(pool, func, *arguments, **options)


WRAPPERS: dict[str, Method] = {
    "threading: Thread: start": _start,
    "concurrent.futures.thread: ThreadPoolExecutor: submit": _submit,
    "asyncio: BaseEventLoop: create_task": _await,
    "asyncio: BaseEventLoop: call_soon_threadsafe": _schedule,
    "queue asyncio multiprocessing.queues: Queue JoinableQueue SimpleQueue: put put_nowait": _put,
    "concurrent.futures.process: ProcessPoolExecutor: submit": _hand_over,
    "multiprocessing.process: BaseProcess: start": _hand_over,
    "multiprocessing.connection: Connection: send send_bytes": _hand_over,
    # `run_threads` gives `ThreadPool` methods of its own.
    "multiprocessing.pool: Pool ThreadPool: apply_async map map_async starmap starmap_async imap"
    " imap_unordered": _give_to_pool,
}
