"""Which logged runs are held out of training. A run stays on its side as the log grows."""

from collections.abc import Collection, Iterable, Sequence

from mapl_flow.core.records import Run, derive_seed, digest
from mapl_flow.core.versions import Version
from mapl_flow.store import Store

# What `--tasks logged:held-out` takes. A training that holds out a larger share holds these out too.
HELD_OUT = 0.1


def is_held_out(run: Run, share: float) -> bool:
    """A thread goes to one side whole. So do the runs of one input that have no thread."""
    return derive_seed("held out", run.thread or run.input) < share * 2**63


def held_out(runs: Sequence[Run], share: float) -> list[Run]:
    """The held-out runs, but for those whose input is also asked in a thread on the training side."""
    trained = {run.input for run in runs if not is_held_out(run, share)}
    return [run for run in runs if is_held_out(run, share) and run.input not in trained]


def unseen_by(versions: Iterable[Version | None], runs: Sequence[Run], store: Store) -> list[Run]:
    """The runs whose input and thread none of these versions, nor their ancestors, learned from."""
    inputs: set[str] = set()
    used: set[str] = set()
    for version in filter(None, versions):
        inputs.update(version.inputs)
        used.update(run for one in ancestry(version, store.versions(version.team)) for run in one.runs)
    inputs |= {digest(run.input) for run in runs if run.id in used}
    threads = {run.thread for run in runs if run.thread and run.id in used}
    return [run for run in runs if digest(run.input) not in inputs and run.thread not in threads]


def ancestry(version: Version, versions: Collection[Version]) -> list[Version]:
    """The version, then its parent, and so on."""
    parent = next((one for one in versions if one.name == version.parent), None)
    return [version, *(ancestry(parent, versions) if parent else ())]
