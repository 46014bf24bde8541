"""The app's code that goes on outside any run, and so may act on what a run has left in memory."""

import ast
import asyncio
import atexit
import inspect
import signal
import sys
import threading
import weakref
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from types import CellType, CodeType, FrameType, FunctionType, MethodType
from typing import Any

from mapl_flow.core.process.code_text import text_of
from mapl_flow.core.process.threads import all_stacks
from mapl_flow.runtime.effects.callers import is_apps, module_of
from mapl_flow.runtime.effects.code_values import (
    Names,
    Work,
    calls_from,
    enter,
    last_name,
    place_of,
    value_of,
    work_of,
)
from mapl_flow.runtime.effects.polling_code import THREADS, goes_on, is_timer, loops_and_waits, polling_in
from mapl_flow.runtime.effects.reach import is_a_librarys, is_apps_function
from mapl_flow.runtime.job_scope import sandbox_of
from mapl_flow.runtime.run_threads import is_apps_own, sandbox_in

# In the place of a value that is made as the graph runs.
_UNKNOWN = object()
_GETS = ("get", "get_nowait")
_EMPTY = {"List": list, "Dict": dict, "dict": dict, "list": list, "set": set, "deque": deque}
_EMPTY |= dict.fromkeys(("defaultdict", "OrderedDict", "Counter"), dict)


def running() -> list[Work]:
    stacks = all_stacks()
    others = (one for one in threading.enumerate() if not _waits_for_a_job(stacks.get(one.ident or 0, [])))
    threads = list(_lasting(others))
    known = {code for work in threads for code, *_ in calls_from(work)}
    return [*threads, *_loops(stacks, known), *_scheduled(), *_handlers()]


def _waits_for_a_job(frames: Iterable[FrameType]) -> bool:
    return any(module_of(frame).startswith("mapl_flow.jobs.") for frame in frames)


def _lasting(threads: Iterable[threading.Thread]) -> Iterator[Work]:
    yield from (work_of(one) for one in threads if isinstance(one, threading.Timer) or goes_on(work_of(one)))


def _loops(stacks: Mapping[int, list[FrameType]], known: Collection[CodeType]) -> Iterator[Work]:
    """Those that wait. One in the main thread or task must be endless, as it may only wait for the job."""
    of_tasks, main = _tasks_and_main(stacks)
    for frame in (*of_tasks, *(one for one in frames_of_workers() if one.f_code not in known)):
        if loops_and_waits(frame.f_code):
            work = _work_in(frame)
            if frame not in main or getattr(polling_in(*work), "endless", False):
                yield work


def is_taken_unfollowed(queue: Any) -> bool:
    """Whether a loop takes from it in a task, a pool or the main thread, none of which can join a run."""
    of_tasks, main = _tasks_and_main(stacks := all_stacks())
    own = (one for one in threading.enumerate() if is_apps_own(one) and one is not threading.main_thread())
    followed = {frame for one in own for frame in stacks.get(one.ident or 0, ())}
    for frame in (*of_tasks, *(one for one in frames_of_workers() if one not in followed)):
        _, names = enter(*_work_in(frame)) or (None, {})
        for loop in (one for one in text_of(frame.f_code).nodes() if isinstance(one, ast.While | ast.For)):
            parts = list(ast.walk(loop))
            gets = (one for one in parts if isinstance(one, ast.Attribute) and one.attr in _GETS)
            ends = isinstance(loop, ast.For) or any(isinstance(one, ast.Break | ast.Return) for one in parts)
            is_endless = not ends and isinstance(getattr(loop, "test", None), ast.Constant)
            if (is_endless or frame not in main) and any(value_of(one.value, names) is queue for one in gets):
                return True
    return False


def _tasks_and_main(stacks: Mapping[int, list[FrameType]]) -> tuple[list[FrameType], set[FrameType]]:
    """The frames of all tasks, and those of the main thread and of each loop's main task."""
    frames = (frame for stack in stacks.values() for frame in stack if _may_hold_a_loop(frame))
    held = [one for frame in frames for one in list(frame.f_locals.values())]
    main_tasks = {one for one in held if issubclass(type(one), asyncio.Task)}
    loops = {one for one in held if issubclass(type(one), asyncio.AbstractEventLoop)}
    tasks = (
        task for loop in loops | {one.get_loop() for one in main_tasks} for task in asyncio.all_tasks(loop)
    )
    main = {*stacks.get(threading.main_thread().ident or 0, ()), *_frames_of(main_tasks)}
    return list(_frames_of(tasks)), main


def _work_in(frame: FrameType) -> Work:
    own = dict(frame.f_locals)
    cells = tuple(CellType(own.get(name)) for name in frame.f_code.co_freevars)
    return FunctionType(frame.f_code, frame.f_globals, closure=cells), (), own


def _scheduled() -> Iterator[Work]:
    """The jobs of the `schedule` package and of APScheduler."""
    if (schedule := sys.modules.get("schedule")) and is_a_librarys(schedule):
        yield from ((job.job_func, (), {}) for job in schedule.get_jobs())
    owner: Any
    for owner in (
        work.__self__ for work, *_ in map(work_of, threading.enumerate()) if type(work) is MethodType
    ):
        if type(owner).__module__.startswith("apscheduler.schedulers."):
            yield from ((job.func, job.args, job.kwargs) for job in owner.get_jobs())


def _handlers() -> Iterator[Work]:
    """What is to run at exit, on a signal, or when an object is gone."""
    finalizers = list(vars(weakref.finalize)["_registry"])
    yield from (waiting[1:] for one in finalizers if (waiting := one.peek()))
    yield from ((one, (), {}) for one in map(signal.getsignal, signal.valid_signals()) if callable(one))
    at_exit = _Compared()
    # Another's `__eq__` may fail on it.
    with suppress(Exception):
        atexit.unregister(at_exit)
    yield from ((one, (), {}) for one in at_exit.others)


class _Compared:
    """`atexit` lists its functions to nobody, but compares each with one that is to be unregistered."""

    def __init__(self) -> None:
        self.others: list[Any] = []

    def __call__(self) -> None: ...

    def __eq__(self, other: object) -> bool:
        self.others.append(other)
        return False


def frames_of_workers() -> Iterator[FrameType]:
    """Not those of this run's threads, of a graph's nodes, or of the thread that waits for the job."""
    for thread, frames in all_stacks().items():
        is_own = thread == threading.get_ident() or (sandbox_of() and sandbox_in(frames) is sandbox_of())
        if not (_waits_for_a_job(frames) or is_own):
            outer = takewhile(lambda frame: not module_of(frame).startswith("langgraph."), reversed(frames))
            yield from filter(is_apps, outer)


def _frames_of(tasks: Iterable[asyncio.Task[Any]]) -> Iterator[FrameType]:
    for task in tasks:
        awaited: Any = task.get_coro()
        while (frame := getattr(awaited, "cr_frame", None)) and not module_of(frame).startswith("langgraph."):
            yield from [frame] * is_apps(frame)
            awaited = awaited.cr_await


def _may_hold_a_loop(frame: FrameType) -> bool:
    return module_of(frame) in ("asyncio.base_events", "asyncio.runners")


def unstarted(reached: Sequence[Any]) -> Iterator[Work]:
    """The threads among these that have not been started, and those that their code makes."""
    kinds = {id(type(one)): type(one) for one in reached}.items()
    for one in reached:
        if issubclass(type(one), threading.Thread):
            yield from _lasting([] if one.ident else [one])
        elif type(one) is type and issubclass(one, threading.Thread):
            yield from filter(goes_on, [(one.run, [_UNKNOWN], {})])
        elif is_apps_function(one) and (starts := _starts_in(one.__code__)):
            own = {key for key, kind in kinds if inspect.getattr_static(kind, one.__name__, None) is one}
            owners = [it for it in reached if id(type(it)) in own]
            for starter in (one, *(MethodType(one, owner) for owner in owners)):
                works = ((start, _work_given(start, starter)) for start in starts)
                yield from (work for start, work in works if is_timer(start) or goes_on(work))


def unmade_owners(reached: Sequence[Any]) -> Iterator[Any]:
    """For each class that starts a thread and has no object yet, one with its methods and its containers."""
    made = {id(type(one)) for one in reached}
    for kind in (one for one in reached if issubclass(type(one), type) and id(one) not in made):
        methods = {
            name: one for name, one in vars(kind).items() if is_apps_function(one) and name != "__del__"
        }
        if "__init__" in methods and any(_starts_in(one.__code__) for one in methods.values()):
            owner: Any = object.__new__(type(kind.__name__, (), {**methods, "__module__": kind.__module__}))
            vars(owner).update(_containers_made(text_of(methods["__init__"].__code__).nodes()))
            yield owner


def _containers_made(nodes: Iterable[ast.AST]) -> Iterator[tuple[str, Any]]:
    pairs: list[tuple[ast.AST, ast.AST | None]] = []
    for node in nodes:
        match node:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                pairs += zip(targets, values, strict=False)
            case ast.Assign([target], value) | ast.AnnAssign(target, _, value):
                pairs.append((target, value))
    for place, made in pairs:
        kind = last_name(made.func) if isinstance(made, ast.Call) else type(made).__name__
        if isinstance(place, ast.Attribute) and kind in _EMPTY:
            yield place.attr, _EMPTY[kind]()


def _starts_in(code: CodeType) -> list[ast.Call]:
    nodes = text_of(code).nodes()
    return [one for one in nodes if isinstance(one, ast.Call) and last_name(one.func) in THREADS]


def _work_given(start: ast.Call, starter: Any) -> Work:
    entered, given = enter(starter, (), {}), {one.arg: one.value for one in start.keywords}
    assert entered
    code, names = entered
    target = given.get("target") or given.get("function") or [ast.Pass(), *start.args[1:2]][-1]
    work = value_of(target, names)
    for inner in (one for one in code.co_consts if type(one) is CodeType):
        if inner.co_name == ("<lambda>" if isinstance(target, ast.Lambda) else last_name(target)):
            cells = tuple(CellType(_value(ast.Name(name), names)) for name in inner.co_freevars)
            has_defaults = (node := text_of(inner).node) and node.args.defaults
            work = FunctionType(
                inner, starter.__globals__, None, (_UNKNOWN,) if has_defaults else None, cells
            )
    return work, [_value(one, names) for one in getattr(given.get("args"), "elts", ())], {}


def _value(node: ast.AST, names: Names) -> Any:
    if isinstance(node, ast.Constant):
        return node.value
    return value_of(node, names) if place_of(node, names) else _UNKNOWN
