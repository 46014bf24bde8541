"""Who in this process is told of the feedback that a team's runs are given."""

from collections.abc import Callable

from mapl_flow.core.records import Run
from mapl_flow.store.label_rows import Label

# By the store's name and the team's. Each is given the name of a hook's method, the run and the label.
listeners: dict[tuple[str | None, str], Callable[[str, Run, Label], None]] = {}


def tell_listeners(event: str, run: Run, given: Label) -> None:
    if listener := listeners.get((run.store, run.team)):
        listener(event, run, given)
