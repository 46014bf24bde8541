"""A LangChain chat model's call is recorded as that. What it asks of a provider's client is part of it."""

from collections.abc import AsyncGenerator, Generator, Iterator
from contextlib import aclosing, closing
from functools import partial
from types import ModuleType
from typing import Any

from mapl_flow.runtime.clients.lines import is_watched
from mapl_flow.runtime.model_requests import one_call
from mapl_flow.runtime.wrapping import Method, sync_and_async, wrap_methods

_END = object()


def watch(module: ModuleType) -> None:
    streams = ("stream", "astream", "_iter_v2_events", "_aiter_v2_events")
    wrap_methods(
        sync_and_async(module.BaseChatModel, "_generate_with_cache", "_agenerate_with_cache", _generate)
        | {(module.BaseChatModel, name): _stream for name in streams}
    )


def _generate(original: Method, /, *arguments: Any, **options: Any) -> Iterator[Method]:
    with one_call():
        yield partial(original, *arguments, **options)


def _stream(original: Method, /, *arguments: Any, **options: Any) -> Any:
    """Between two chunks, the code that runs is the reader's."""
    chunks = original(*arguments, **options)
    if not is_watched():
        return chunks
    return _aread(chunks) if isinstance(chunks, AsyncGenerator) else _read(chunks)


def _read(chunks: Generator[Any, None, None]) -> Iterator[Any]:
    with closing(chunks):
        while True:
            with one_call():
                chunk = next(chunks, _END)
            if chunk is _END:
                return
            yield chunk


async def _aread(chunks: AsyncGenerator[Any, None]) -> AsyncGenerator[Any, None]:
    async with aclosing(chunks):
        while True:
            with one_call():
                chunk = await anext(chunks, _END)
            if chunk is _END:
                return
            yield chunk
