"""A thread belongs to the run that started it, and a pool's work to the run that submitted it."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import cache, partial, wraps
from typing import Any

from mapl_flow.caps import under_this_cap
from mapl_flow.scopes import active_job


@cache
def follow_threads() -> None:
    submit = ThreadPoolExecutor.submit

    @wraps(submit)
    def within_run(pool: Any, work: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        if active_job.get():
            work = partial(copy_context().run, work)
        return submit(pool, under_this_cap(work), *arguments, **options)

    ThreadPoolExecutor.submit = within_run  # type: ignore[method-assign,assignment]
