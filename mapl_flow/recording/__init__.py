"""`record`: every graph that is invoked inside the block becomes a run in the store."""

import asyncio
from contextvars import ContextVar
from typing import Self

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.tracers.context import register_configure_hook

from mapl_flow.recording.recorder import Recorder
from mapl_flow.store import Store, StoreLike, as_store

active_recorder: ContextVar[BaseCallbackHandler | None] = ContextVar("mapl_flow_recorder", default=None)
register_configure_hook(active_recorder, inheritable=True)


class Recording:
    """`run_ids` lists the runs in the order that they started.

    A thread of your own does not inherit the block. Give its calls
    `config={"callbacks": [recording.handler]}`.
    """

    def __init__(self, store: Store) -> None:
        recorder = Recorder(store._writer.offer)
        self.run_ids = recorder.run_ids
        self.handler: BaseCallbackHandler = recorder
        self._store = store

    def __enter__(self) -> Self:
        self._token = active_recorder.set(self.handler)
        return self

    def __exit__(self, *_: object) -> None:
        active_recorder.reset(self._token)
        self._store._writer.flush()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *_: object) -> None:
        active_recorder.reset(self._token)
        await asyncio.to_thread(self._store._writer.flush)


def record(store: StoreLike = None) -> Recording:
    """Use with `with` or `async with`. The runs are durable once the block has exited."""
    return Recording(as_store(store))
