"""The `openai` and `anthropic` SDKs. All their methods meet in one `request`, which makes the retries too."""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from copy import copy
from functools import cached_property, partial
from types import ModuleType
from typing import Any

from langchain_core.language_models import BaseChatModel

from mapl_flow.core.credentials import remember_within
from mapl_flow.core.redaction import without_keys_of
from mapl_flow.core.variables import holding
from mapl_flow.runtime.clients.exchange import ask
from mapl_flow.runtime.clients.forms import chat, messages, responses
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
from mapl_flow.runtime.model_requests import count_unrecorded, one_call
from mapl_flow.runtime.revisions.naming import reach_in
from mapl_flow.runtime.wrapping import Method, sync_and_async, wrap_methods

_FORMS: dict[str, Form] = {"/chat/completions": chat, "/responses": responses, "/v1/messages": messages}
_PATHS = (*_FORMS, "/embeddings", "/completions", "/v1/complete", "/responses/compact")
_RAW = "X-Stainless-Raw-Response"

# The responses of the request in progress, before the SDK parses them. A parser may raise for a good answer.
_responses: ContextVar[list[Any] | None] = ContextVar("sdk_responses", default=None)


def watch(sdk: ModuleType) -> None:
    def request(original: Method, client: Any, cast_to: Any, options: Any, **how: Any) -> Iterator[Method]:
        if options.method.lower() != "post" or _path(options) not in _PATHS or not is_watched():
            yield partial(original, client, cast_to, options, **how)
            return
        line = _Line(sdk, partial(original, client), client, cast_to, options, how)
        yield line.make if line.is_async else lambda: at_once(line.make())

    twins = sync_and_async(None, "sync", "async", request)
    wrap_methods(
        {
            (sdk.SyncAPIClient, "request"): twins[None, "sync"],
            (sdk.AsyncAPIClient, "request"): twins[None, "async"],
            (sdk.SyncAPIClient, "_process_response"): _keep_response,
            (sdk.AsyncAPIClient, "_process_response"): _keep_response,
            (sdk.BaseClient, "_make_status_error_from_response"): _remember_keys,
        }
    )


def _path(options: Any) -> str:
    return str(options.url).partition("?")[0]


def _remember_keys(original: Method, client: Any, /, *arguments: Any, **options: Any) -> Any:
    """A provider's error may quote the key. An app may store the text of one that no recorder has seen."""
    with quietly():
        keys = [getattr(client, name, None) for name in ("api_key", "auth_token")]
        remember_within({"api_key": keys, "headers": getattr(client, "_custom_headers", None)})
    return original(client, *arguments, **options)


def _keep_response(original: Method, client: Any, **parts: Any) -> Any:
    if (kept := _responses.get()) is not None and parts["response"].is_success:
        kept.append(parts["response"])
    return original(client, **parts)


class _Line(Line):
    def __init__(self, sdk: Any, send: Method, client: Any, cast_to: Any, options: Any, how: Json) -> None:
        self._http = getattr(sdk, "httpx2", None) or sdk.httpx
        self._send, self._client, self._cast_to, self._options, self._how = (
            send,
            client,
            cast_to,
            options,
            how,
        )
        self.sdk_client = client
        self.client, self.is_async = sdk.__name__.partition(".")[0], isinstance(client, sdk.AsyncAPIClient)

    async def make(self) -> Any:
        # Anthropic's SDK reads iterators and files only now, and they can be read once.
        if prepare := getattr(self._client, "_copy_and_prepare", None):
            self._options = await self.wait(prepare(self._options))
        body, path = self._options.json_data, _path(self._options)
        self._body = {**(body if isinstance(body, dict) else {}), **(self._options.extra_json or {})}
        self.model = str(self._body.get("model") or self.client)
        if path == "/embeddings":
            return await embed(self)
        if path in _FORMS and not self._body.get("background"):
            return await ask(self, _FORMS[path])
        count_unrecorded(self.model)
        with one_call():
            return await self.send({}, None)

    @cached_property
    def request(self) -> Json:
        unset = ("Omit", "NotGiven")
        return dict(
            as_plain({key: one for key, one in self._body.items() if type(one).__name__ not in unset})
        )

    def reach(self) -> object:
        return reach_in(vars(self._client)), str(self._client.base_url)

    def _edited(self, edits: Json) -> Any:
        if not edits:
            return self._options
        options = copy(self._options)
        options.json_data, options.extra_json = given(self.request | edits), None
        return options

    async def send(self, edits: Json, listener: Listener | None) -> Any:
        kept: list[Any] = []
        try:
            with holding(_responses, kept):
                return await self.wait(self._send(self._cast_to, self._edited(edits), **self._how))
        finally:
            if listener and kept:
                with quietly():
                    self._listen(kept[-1], listener)

    def _listen(self, response: Any, listener: Listener) -> None:
        chunks: list[bytes] = []

        def end_body(error: BaseException | None) -> None:
            if chunks and not error:
                listener.end(_body(b"".join(chunks)))
                chunks.clear()

        if self._how.get("stream"):
            _tee(response, chunks, listener.follow(lambda: _events(b"".join(chunks))))
        elif response.is_closed:
            listener.end(_body(response.content))
        else:
            _tee(response, chunks, end_body)

    async def fetch(self, edits: Json) -> Any:
        kept: list[Any] = []
        with holding(_responses, kept):
            await self.wait(
                self._send(
                    self._http.Response, self._edited({**edits, "stream": None, "stream_options": None})
                )
            )
        return _body(await self.wait(kept[-1].aread() if self.is_async else kept[-1].read()))

    def _response(self, status: int, kind: str, content: Any) -> Any:
        """Its request has no key, as none is needed."""
        own = {key: value for key, value in (self._options.headers or {}).items() if key == _RAW}
        request = self._http.Request("POST", self._client.base_url, headers=own)
        return self._http.Response(status, headers={"content-type": kind}, content=content, request=request)

    async def _parsed(self, response: Any) -> Any:
        options = copy(self._options)
        cast_to = self._client._maybe_override_cast_to(self._cast_to, options)  # noqa: SLF001
        how = {"stream": False, "stream_cls": None, **self._how}
        parse = self._client._process_response  # noqa: SLF001
        return await self.wait(parse(cast_to=cast_to, options=options, response=response, **how))

    async def give(self, body: Any) -> Any:
        if isinstance(body, str):
            return await self._parsed(self._response(200, "text/plain", body))
        return await self._parsed(self._response(200, "application/json", json.dumps(body)))

    async def give_stream(self, events: Any, error: Exception | None) -> Any:
        def written(event: Json) -> bytes:
            name = f"event: {event['type']}\n" if "type" in event else ""
            return f"{name}data: {json.dumps(event)}\n\n".encode()

        def chunks() -> Iterator[bytes]:
            yield from map(written, () if isinstance(events, AsyncIterator) else events)
            if error:
                raise error
            if _path(self._options) == "/chat/completions":
                yield b"data: [DONE]\n\n"

        async def achunks() -> AsyncIterator[bytes]:
            if isinstance(events, AsyncIterator):
                async for event in events:
                    yield written(event)
            for chunk in chunks():
                yield chunk

        return await self._parsed(
            self._response(200, "text/event-stream", achunks() if self.is_async else chunks())
        )

    def refusal_in(self, error: BaseException) -> list[Any] | None:
        if not isinstance(status := getattr(error, "status_code", None), int):
            return None
        body = getattr(error, "body", None)
        # OpenAI's SDK keeps only what is under "error".
        body = {"error": body} if self.client == "openai" and isinstance(body, dict) else body
        return [status, without_keys_of(error, body if isinstance(body, str) else json.dumps(body))]

    def refused(self, logged: Exception, status: int, text: str) -> Exception:
        response = self._response(status, "application/json", text)
        error: Exception = self._client._make_status_error_from_response(response)  # noqa: SLF001
        # An app may put the text into its next prompt.
        error.args, vars(error)["message"] = (str(logged),), getattr(logged, "message", str(logged))
        return error

    def failed(self, logged: Exception) -> Exception:
        if type(logged).__name__.startswith("API"):
            vars(logged).update(request=self._response(200, "", b"").request, body=None)
        return logged

    def as_model(self, form: Form) -> BaseChatModel | None:
        """The app may have closed its connections, and async ones serve one loop, so others are made."""
        client, path, http = self._client, str(self._options.url), self._http
        is_ordinary = type(client._client).__name__.endswith("HttpxClientWrapper")  # noqa: SLF001
        if self.is_async and not is_ordinary:
            return None
        headers = {k: v for k, v in (self._options.headers or {}).items() if not k.lower().count("stainless")}
        how = {"cast_to": object, "options": {"headers": headers, "params": self._options.params}}

        async def apost(request: Json) -> Any:
            async with http.AsyncClient() as own:
                return await client.copy(http_client=own).post(path, body=request, **how)

        def post(request: Json) -> Any:
            if self.is_async:
                return asyncio.run(apost(request))
            if not (is_ordinary and client.is_closed()):
                return client.post(path, body=request, **how)
            with http.Client() as own:
                return client.copy(http_client=own).post(path, body=request, **how)

        return ClientModel(model=self.model, form=form, ask=post)


def _body(content: bytes) -> Any:
    try:
        return json.loads(content)
    except ValueError:
        return content.decode(errors="replace")


def _events(content: bytes) -> list[Json]:
    events = []
    for event in re.split(rb"\r\n\r\n|\n\n|\r\r", content):
        with suppress(ValueError):
            events.append(
                json.loads(b"\n".join(one[5:] for one in event.splitlines() if one[:5] == b"data:"))
            )
    return [event for event in events if isinstance(event, dict)]


def _tee(response: Any, chunks: list[bytes], end: Callable[[BaseException | None], None]) -> None:
    """Each chunk is noted as it passes. A response closes itself within a read, before its last chunk."""
    read, aread, close, aclose = response.iter_bytes, response.aiter_bytes, response.close, response.aclose
    is_reading = False

    def iter_bytes(*arguments: Any, **options: Any) -> Iterator[bytes]:
        nonlocal is_reading
        is_reading, failure = True, None
        try:
            for chunk in read(*arguments, **options):
                chunks.append(chunk)
                is_reading = False
                yield chunk
                is_reading = True
        except BaseException as error:
            failure = None if isinstance(error, GeneratorExit) else error
            raise
        finally:
            end(failure)

    async def aiter_bytes(*arguments: Any, **options: Any) -> AsyncIterator[bytes]:
        nonlocal is_reading
        is_reading, failure = True, None
        try:
            async for chunk in aread(*arguments, **options):
                chunks.append(chunk)
                is_reading = False
                yield chunk
                is_reading = True
        except BaseException as error:
            failure = None if isinstance(error, GeneratorExit) else error
            raise
        finally:
            end(failure)

    def closing() -> None:
        close()
        if not is_reading:
            end(None)

    async def aclosing() -> None:
        await aclose()
        if not is_reading:
            end(None)

    vars(response).update(iter_bytes=iter_bytes, aiter_bytes=aiter_bytes, close=closing, aclose=aclosing)
