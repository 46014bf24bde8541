import gc
import weakref
from concurrent.futures import ProcessPoolExecutor
from itertools import count
from multiprocessing import get_context
from unittest.mock import patch

import apps
from held_memory import growth, held, tracing
from mapl_flow import Store, record
from outages import APP, until

RUNS = 20
# Less than a run's input. Bounded caches of Python and sqlite3 take up to 200 while they fill.
MOST_BYTES_A_RUN = 600


def test_a_process_that_records_keeps_nothing_of_its_runs():
    """In a process of its own, as threads that earlier tests have left would count too."""
    with ProcessPoolExecutor(1, get_context("spawn")) as other:
        usual, leaking = other.submit(bytes_held).result()
    assert growth(usual) < RUNS * MOST_BYTES_A_RUN < growth(leaking)


@patch("mapl_flow.runtime.record._NEWEST_IDS", 10)
def bytes_held():
    store, numbers, leaked = Store(), count(), []

    def serve(leak=0):
        for i in (next(numbers) for _ in range(RUNS)):
            with recording.track(f"user:{i}") as ids:
                APP.invoke({"input": f"Question {i} " * 100}, {"configurable": {"thread_id": str(i)}})
            # One run at a time, so that the writer's batches are the same whatever the machine's load.
            store.add_reward(ids[0], 1)
            if leak:
                leaked.append(bytes(leak))
        until(lambda: not store.writer._thread)
        return held()

    recording = record(store, redact=str.upper).start()
    try:
        serve()
        with tracing():
            usual = [serve() for _ in range(8)]
            # On purpose, to show that a leak is seen.
            leaking = [usual[-1], *(serve(leak=3 * MOST_BYTES_A_RUN) for _ in range(3))]
    finally:
        recording.stop()
        store.close()
    return usual, leaking


def test_a_graphs_state_is_freed_when_its_run_ends(store):
    class Large(str):
        pass

    graph = apps.chain(("one", lambda _: {"output": "a"}), ("two", lambda _: {"output": "b"}))
    gc.disable()
    try:
        with record(store):
            state = weakref.ref(given := Large("x"))
            graph.invoke({"input": given})
            del given
        until(lambda: not store.writer._thread)
        assert state() is None
    finally:
        gc.enable()
