"""Which runs are not independent, and so belong together in an interval or on one side of a split."""

from collections import Counter
from collections.abc import Sequence

from mapl_flow.records import Task, digest


def units_of(runs: Sequence[tuple[str | None, Task]]) -> list[str]:
    """From each run's thread and task. A thread of one run, as a job makes, is no conversation."""
    turns = Counter(thread for thread, _ in runs)
    return [thread if thread and turns[thread] > 1 else digest(task.input) for thread, task in runs]
