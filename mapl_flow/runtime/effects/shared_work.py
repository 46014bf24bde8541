"""Whether a replay could leave work where a thread of the app would find it, and do it for real."""

import threading
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from langchain_core.tools import BaseTool

from mapl_flow.core.errors import InputError
from mapl_flow.core.process.code_text import text_of
from mapl_flow.runtime.effects.backlogs import containers_in
from mapl_flow.runtime.effects.polling_code import polled_names, polling_of, started_names
from mapl_flow.runtime.effects.reach import is_a_librarys, is_apps_function, within_reach
from mapl_flow.runtime.sandbox.guard import line_to_paste
from mapl_flow.runtime.scopes import RunningTeam


def refuse_shared_work(team: RunningTeam, instead: str) -> None:
    """For a process that serves live traffic. Python gives no sign of a write to a dictionary or a set."""
    # A tool does not run, unless the user has vouched for it.
    reached = list(within_reach([team], closed=(BaseTool,)))
    for worker, container in [*_running(reached), *_yet_to_start(reached)]:
        if worker not in team.safe_nodes:
            raise InputError(
                f'The graph can reach "{container}", from which the thread "{worker}" takes its work. '
                f"So a replay beside live traffic could have real work done. {instead} "
                f"Or, if no replay gives it work that matters, list it: "
                f"{line_to_paste('safe_nodes', worker, team.safe_nodes)}"
            )


def _running(reached: Sequence[Any]) -> list[tuple[str, str]]:
    ids, functions = set(map(id, reached)), list(filter(is_apps_function, reached))

    def is_reached(holder: dict[str, Any], key: str) -> bool:
        # By its name too, as the worker may have swapped it meanwhile.
        named = (one.__globals__ is holder and key in text_of(one.__code__).reads for one in functions)
        return id(holder) in ids or id(holder.get(key)) in ids or any(named)

    pollings = filter(None, map(polling_of, threading.enumerate()))
    return [(one.name, key) for one in pollings for holder, key in one.takes if is_reached(holder, key)]


def _yet_to_start(reached: Sequence[Any]) -> list[tuple[str, str]]:
    ids = set(map(id, reached))
    own = (one for one in reached if is_apps_function(one) or _may_hold_work(one))
    names = [name for (_, name), items in containers_in(own, polled_names(reached)) if id(items) in ids]
    # A subclass of `Thread` is given no function.
    return [(worker, min(names)) for worker in sorted(started_names(reached) or ["run"])] if names else []


def _may_hold_work(one: Any) -> bool:
    kind = one if issubclass(type(one), type) else type(one)
    return kind is SimpleNamespace or not is_a_librarys(kind)
