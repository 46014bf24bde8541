"""Following a reward into its threads and tasks, to learn whether it can be run again without harm."""

import threading
from functools import partial
from types import MethodType
from typing import Any

from mapl_flow.core.process.doings import Doings, active_doings
from mapl_flow.core.variables import holding
from mapl_flow.runtime.effects.callers import is_called_by_app
from mapl_flow.runtime.effects.files import watch_open_files
from mapl_flow.runtime.wrapping import Method

_BETWEEN = ("mapl_flow.runtime", "asyncio", "concurrent.futures._base", "queue", "multiprocessing")


def note_request(*, only_reads: bool) -> None:
    if not (doings := active_doings.get()):
        return
    if not only_reads:
        doings.had_effect = True
    elif not doings.looked_up:
        doings.looked_up = True
        watch_open_files()


def _rewards_own() -> Doings | None:
    """What a library starts or queues, such as a driver's heartbeat, is that library's business."""
    return doings if (doings := active_doings.get()) and is_called_by_app(_BETWEEN) else None


def _within(doings: Doings, work: Method, /, *arguments: Any, **options: Any) -> Any:
    with holding(active_doings, doings):
        return work(*arguments, **options)


def _start(original: Method, thread: threading.Thread) -> None:
    if (doings := _rewards_own()) and not thread.ident:
        body = thread.run

        def run(_: threading.Thread) -> None:
            vars(thread).pop("run", None)
            _within(doings, body)

        vars(thread)["run"] = MethodType(run, thread)
        doings.started.append(lambda: not thread.is_alive())
    original(thread)


def _submit(original: Method, pool: Any, work: Method, /, *arguments: Any, **options: Any) -> Any:
    if doings := _rewards_own():
        work = partial(_within, doings, work)
    return _await(original, pool, work, *arguments, **options)


def _await(original: Method, /, *arguments: Any, **options: Any) -> Any:
    future = original(*arguments, **options)
    if doings := _rewards_own():
        doings.started.append(future.done)
    return future


def _hand_over(original: Method, /, *arguments: Any, **options: Any) -> Any:
    if doings := _rewards_own():
        doings.had_effect = True
    return original(*arguments, **options)


WRAPPERS: dict[str, Method] = {
    "threading: Thread: start": _start,
    "concurrent.futures.thread: ThreadPoolExecutor: submit": _submit,
    "asyncio: BaseEventLoop: create_task": _await,
    "queue asyncio multiprocessing.queues: Queue JoinableQueue SimpleQueue: put put_nowait": _hand_over,
    "concurrent.futures.process: ProcessPoolExecutor: submit": _hand_over,
    "multiprocessing.process: BaseProcess: start": _hand_over,
    "multiprocessing.connection: Connection: send send_bytes": _hand_over,
    "multiprocessing.pool: Pool: apply_async map map_async starmap starmap_async imap"
    " imap_unordered": _hand_over,
}
