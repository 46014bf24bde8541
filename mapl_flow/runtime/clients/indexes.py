"""LangChain's retrievers, vector stores and embeddings, whose calls are lookups."""

import inspect
import re
from collections.abc import Iterator, Mapping
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

from mapl_flow.core.call_marks import EMBEDDING, RETRIEVAL
from mapl_flow.runtime.clients.lookups import looking_up
from mapl_flow.runtime.recording.recorder import Recorder
from mapl_flow.runtime.scopes import handlers_of
from mapl_flow.runtime.wrapping import Method, sync_and_async, wrap_methods

_SEARCHES = re.compile(r"a?(search|(similarity|max_marginal_relevance|hybrid)_search\w*)")
_EMBEDS = re.compile(r"a?embed_(query|documents)")
_WRAPPED = "_mapl_flow_lookup"


def watch_retrievers(module: ModuleType) -> None:
    wrap_methods(sync_and_async(module.BaseRetriever, "invoke", "ainvoke", _retrieve))


def watch_vector_stores(module: ModuleType) -> None:
    _watch_subclasses(module.VectorStore, _SEARCHES, RETRIEVAL)


def watch_embeddings(module: ModuleType) -> None:
    _watch_subclasses(module.Embeddings, _EMBEDS, EMBEDDING)


def _watch_subclasses(root: Any, names: re.Pattern[str], kind: str) -> None:
    """They have no common method to wrap."""

    def watch(subclass: type) -> None:
        for owner in subclass.__mro__:
            for name, method in list(vars(owner).items()):
                if names.fullmatch(name) and type(method) is FunctionType and _WRAPPED not in vars(method):
                    wrapper = _acall if inspect.iscoroutinefunction(method) else _call
                    wrap_methods({(owner, name): partial(wrapper, root, kind, name.removeprefix("a"))})
                    vars(vars(owner)[name])[_WRAPPED] = True

    def on_subclass(subclass: type, /, **options: Any) -> None:
        super(root, subclass).__init_subclass__(**options)
        watch(subclass)

    root.__init_subclass__ = classmethod(on_subclass)
    known = [root]
    for one in known:
        known += type.__subclasses__(one)
        watch(one)


def _call(
    root: type, kind: str, name: str, original: Method, owner: Any, /, *given: Any, **named: Any
) -> Any:
    if not (isinstance(owner, root) and handlers_of(Recorder)):
        return original(owner, *given, **named)
    with _lookup(kind, name, original, owner, given, named) as lookup:
        lookup.result = lookup.answer.give() if lookup.answer else original(owner, *given, **named)
    return lookup.result


async def _acall(
    root: type, kind: str, name: str, original: Method, owner: Any, /, *given: Any, **named: Any
) -> Any:
    if not (isinstance(owner, root) and handlers_of(Recorder)):
        return await original(owner, *given, **named)
    with _lookup(kind, name, original, owner, given, named) as lookup:
        lookup.result = lookup.answer.give() if lookup.answer else await original(owner, *given, **named)
    return lookup.result


def _lookup(kind: str, name: str, method: Method, owner: Any, given: Any, named: Mapping[str, Any]) -> Any:
    code = getattr(inspect.unwrap(method), "__code__", method.__code__)
    keys = code.co_varnames[1 : code.co_argcount]
    arguments = {keys[i] if i < len(keys) else str(i): value for i, value in enumerate(given)}
    return looking_up(kind, f"{type(owner).__name__}.{name}", {**arguments, **named}, owner)


def _retrieve(
    original: Method, retriever: Any, /, input: Any, config: Any = None, **named: Any
) -> Iterator[Method]:
    if not handlers_of(Recorder):
        yield partial(original, retriever, input, config, **named)
        return
    own = getattr(retriever, "search_kwargs", None)
    arguments = {"query": input, **(own if isinstance(own, dict) else {}), **named}
    arguments.pop("run_id", None)
    with looking_up(RETRIEVAL, retriever.get_name(), arguments, retriever) as lookup:
        asked = retriever
        if answer := lookup.answer:

            async def agive(*_: Any, **__: Any) -> Any:
                return answer.give()

            # A copy with another body, so that the app's callbacks see it as they did.
            asked = retriever.model_copy()
            vars(asked).update(
                _get_relevant_documents=lambda *_, **__: answer.give(), _aget_relevant_documents=agive
            )

        def retrieve() -> Any:
            lookup.result = original(asked, input, config, **named)
            return lookup.result

        async def aretrieve() -> Any:
            lookup.result = await original(asked, input, config, **named)
            return lookup.result

        yield aretrieve if inspect.iscoroutinefunction(original) else retrieve
