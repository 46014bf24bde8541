"""A store on either database, and runs to put in it."""

from mapl_flow import Run, Task
from mapl_flow.core.records import new_id


def add(store, task="x", **fields):
    run = Run(
        **{"id": new_id(), "team": "team", "task": Task(task) if isinstance(task, str) else task, **fields}
    )
    store.writer.submit(run).result()
    return run
