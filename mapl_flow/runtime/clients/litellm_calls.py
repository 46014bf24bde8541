"""litellm's functions and its `Router`. A call counts once, with its retries and fallbacks."""

import inspect
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache, partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

from langchain_core.language_models import BaseChatModel

from mapl_flow.core.credentials import remember_within
from mapl_flow.core.process.threads import run_on_loop
from mapl_flow.runtime.clients.exchange import ask
from mapl_flow.runtime.clients.forms import chat
from mapl_flow.runtime.clients.forms.form import Form, Json, given
from mapl_flow.runtime.clients.lines import (
    ClientModel,
    Line,
    Listener,
    as_plain,
    at_once,
    is_watched,
    quietly,
)
from mapl_flow.runtime.clients.lookups import embed
from mapl_flow.runtime.effects.hosted_tools import judge_hosted_tools, without_hosted_tools
from mapl_flow.runtime.model_requests import one_call
from mapl_flow.runtime.replies import sampling_settings
from mapl_flow.runtime.revisions.naming import reach_in
from mapl_flow.runtime.wrapping import Method, wrap_methods

_NAMES = ("completion", "acompletion", "embedding", "aembedding")
# What litellm tells apps to read from a response's hidden parameters.
_HIDDEN = ("response_cost", "custom_llm_provider")
_ASKED = (
    *("messages", "tools", "functions", "stream", "stream_options"),
    *("input", "dimensions", "encoding_format"),
)
_SHAPING = (*_ASKED, "response_format", "function_call", "parallel_tool_calls", "n")


def watch(main: ModuleType) -> None:
    for name in _NAMES:
        _wrap_in_place(getattr(main, name), partial(_call, name))


def watch_router(core: ModuleType) -> None:
    def call(name: str, original: Method, router: Any, /, *arguments: Any, **options: Any) -> Any:
        return _call(name, partial(original, router), *arguments, **options)

    wrap_methods({(core.RustCore, name): partial(call, name) for name in _NAMES})


def _wrap_in_place(function: FunctionType, wrapper: Method) -> None:
    """The app may hold the function already, by `from litellm import completion`. So it gets other code."""
    original = FunctionType(function.__code__, function.__globals__, None, None, function.__closure__)
    original.__defaults__, original.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    # Code must have as many free variables as its function has cells.
    cells = ", ".join(function.__code__.co_freevars)
    kind, wait = ("async", "await") if inspect.iscoroutinefunction(function) else ("", "")
    inner = f"{kind} def call(*arguments, _mapl_flow, **options):".lstrip()
    source = f"def outer({cells}):\n {inner}\n  [{cells}]\n  return {wait} _mapl_flow(*arguments, **options)"
    code = compile(source, __file__, "exec")
    for _ in range(2):
        code = next(one for one in code.co_consts if isinstance(one, CodeType))
    function.__kwdefaults__ = {**(function.__kwdefaults__ or {}), "_mapl_flow": partial(wrapper, original)}
    function.__code__ = code


def _call(name: str, original: Method, /, *arguments: Any, **options: Any) -> Any:
    # With these options, litellm calls itself and returns a coroutine.
    if options.get("acompletion") or options.get("aembedding"):
        return original(*arguments, **options)
    line = _Line(name, original, arguments, options)
    return line.make() if line.is_async else at_once(line.make())


class _Line(Line):
    client = "litellm"
    _falls_back = False

    def __init__(self, name: str, original: Method, arguments: tuple[Any, ...], options: Json) -> None:
        self._original, self._arguments, self._options = original, arguments, options
        self.is_async, self._embeds = name.startswith("a"), name.endswith("embedding")
        self._first = ("model", "input" if self._embeds else "messages")[: len(arguments)]
        self._named = {**dict(zip(self._first, arguments, strict=False)), **options}
        self.model = str(self._named.get("model"))

    async def make(self) -> Any:
        if is_watched():
            return await (embed(self) if self._embeds else ask(self, chat))
        with one_call():
            return await self.send({}, None)

    @cached_property
    def request(self) -> Json:
        asked = {key: self._named.get(key) for key in _ASKED} | sampling_settings(self._named)
        if self._named.get("complete_response"):
            asked["stream"] = None
        return given({**as_plain(asked), "response_format": self._named.get("response_format")})

    def reach(self) -> object:
        own = {key: one for key, one in self._named.items() if key not in _SHAPING}
        return reach_in(own), self._falls_back

    def fall_back(self) -> bool:
        is_routed = isinstance(self._original, partial)
        self._falls_back = not self._falls_back and bool(is_routed or self._named.get("fallbacks"))
        return self._falls_back

    async def send(self, edits: Json, listener: Listener | None) -> Any:
        # litellm calls some MCP servers itself, before any request to the provider shows them.
        judge_hosted_tools(self._named)
        first = [edits.get(name, self._named[name]) for name in self._first]
        options = self._options | {key: value for key, value in edits.items() if key not in self._first}
        result = await self.wait(self._original(*first, *self._arguments[len(first) :], **options))
        if listener:
            with quietly():
                _listen(result, listener)
        return result

    async def fetch(self, edits: Json) -> Any:
        return _body(await self.send({**edits, "stream": False, "stream_options": None}, None))

    async def give(self, body: Any) -> Any:
        litellm = sys.modules["litellm"]
        own = {key: value for key, value in body.items() if key != "hidden"}
        kind = litellm.EmbeddingResponse if self._embeds else litellm.ModelResponse
        response = kind(**own | {"usage": litellm.Usage(**body.get("usage") or {})})
        response._hidden_params |= body.get("hidden") or {"response_cost": 0.0}  # noqa: SLF001
        return response

    async def give_stream(self, events: Any, error: Exception | None) -> Any:
        litellm = sys.modules["litellm"]

        def chunks() -> Iterator[Any]:
            yield from (litellm.ModelResponseStream(**given(event)) for event in events)
            if error:
                raise error

        async def achunks() -> AsyncIterator[Any]:
            async for event in events:
                yield litellm.ModelResponseStream(**given(event))

        own = achunks() if isinstance(events, AsyncIterator) else chunks()
        stream = object.__new__(_replayed(litellm.CustomStreamWrapper))
        vars(stream).update(model=self.model, completion_stream=own, chunks=[], _hidden_params={})
        return stream

    def refusal_in(self, error: BaseException) -> None:
        # Its errors may quote the key, and do not hold their request.
        remember_within(self._named)

    def failed(self, logged: Exception) -> Exception:
        import httpx

        if isinstance(status := getattr(logged, "status_code", None), int):
            request = httpx.Request("POST", "/")
            vars(logged).update(request=request, response=httpx.Response(status, request=request), body=None)
        return logged

    def as_model(self, form: Form) -> BaseChatModel:
        shaping = (*_SHAPING, *sampling_settings(self._named))
        reach = {key: value for key, value in without_hosted_tools(self._named).items() if key not in shaping}
        original, is_async = self._original, self.is_async

        def complete(request: Json) -> Any:
            result = original(**reach | request)
            return _body(run_on_loop("providers", result).result() if is_async else result)

        return ClientModel(model=self.model, form=form, ask=complete)


def _body(result: Any) -> Any:
    return result.model_dump(warnings=False)


def _listen(result: Any, listener: Listener) -> None:
    if not isinstance(result, sys.modules["litellm"].CustomStreamWrapper):
        hidden = {key: getattr(result, "_hidden_params", {}).get(key) for key in _HIDDEN}
        # litellm gives 0 for a model whose price it does not know.
        listener.end({**_body(result), "hidden": hidden}, cost=hidden["response_cost"] or None)
        return
    events: list[Json] = []
    vars(result)["_mapl_flow"] = events, listener.follow(lambda: events)
    result.__class__ = _followed(result.__class__)


@contextmanager
def _reading(stream: Any) -> Iterator[Callable[[Any], Any]]:
    events, end = vars(stream)["_mapl_flow"]

    def note(chunk: Any) -> Any:
        with quietly():
            events.append(_body(chunk))
        return chunk

    try:
        # Some providers are asked only at the first read, and a router falls back in the middle.
        with one_call():
            yield note
    except BaseException as error:
        end(None if isinstance(error, StopIteration | StopAsyncIteration) else error)
        raise


@lru_cache(maxsize=32)
def _followed(kind: Any) -> Any:
    """The stream stays the object that litellm made, as apps read its attributes and check its class."""

    def read(stream: Any) -> Any:
        with _reading(stream) as note:
            return note(kind.__next__(stream))

    async def aread(stream: Any) -> Any:
        with _reading(stream) as note:
            return note(await kind.__anext__(stream))

    def close(stream: Any) -> None:
        kind.close(stream)
        vars(stream)["_mapl_flow"][1](None)

    async def aclose(stream: Any) -> None:
        await kind.aclose(stream)
        vars(stream)["_mapl_flow"][1](None)

    return type(
        kind.__name__, (kind,), {"__next__": read, "__anext__": aread, "close": close, "aclose": aclose}
    )


@lru_cache(maxsize=1)
def _replayed(kind: Any) -> Any:
    def read(stream: Any) -> Any:
        stream.chunks.append(next(stream.completion_stream or iter(())))
        return stream.chunks[-1]

    async def aread(stream: Any) -> Any:
        if isinstance(stream.completion_stream, AsyncIterator):
            stream.chunks.append(await anext(stream.completion_stream))
            return stream.chunks[-1]
        try:
            return read(stream)
        except StopIteration:
            raise StopAsyncIteration from None

    async def aclose(stream: Any) -> None:
        stream.close()

    return type(kind.__name__, (kind,), {"__next__": read, "__anext__": aread, "aclose": aclose})
