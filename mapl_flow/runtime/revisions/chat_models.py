"""Any LangChain chat model. Its methods are wrapped once a process first runs a version with settings."""

from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import aclosing, closing, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage, HumanMessage, SystemMessage, convert_to_messages
from langchain_core.outputs import LLMResult
from langchain_core.runnables.config import ensure_config

from mapl_flow.core.errors import AccessError
from mapl_flow.runtime.detours import model_name
from mapl_flow.runtime.model_requests import is_within_call
from mapl_flow.runtime.replies import json_object
from mapl_flow.runtime.revisions.naming import Namer, reach_in, revision_for
from mapl_flow.runtime.revisions.own_client import own_client_edits
from mapl_flow.runtime.revisions.revision import LIMITS, Revision, followed_by
from mapl_flow.runtime.run_streams import bind_streams_of
from mapl_flow.runtime.scopes import MODEL_KEY, REVISED_KEY, handlers_of, offer_handler
from mapl_flow.runtime.wrapping import Method, wrap_methods

# Options that LangChain reads itself, and sends to no provider.
_LANGCHAINS = ("stream", "run_name", "run_id", "ls_structured_output_format", "structured_output_format")


@cache
def revise_chat_models() -> None:
    wrap_methods(
        {
            (BaseChatModel, "generate"): _generate,
            (BaseChatModel, "agenerate"): _agenerate,
            (BaseChatModel, "stream"): _stream,
            (BaseChatModel, "astream"): _astream,
            (BaseChatModel, "_chat_model_stream_v3"): _events,
            (BaseChatModel, "_achat_model_stream_v3"): _aevents,
        }
    )
    bind_streams_of(BaseChatModel)
    # For what is given callbacks of its own, or runs in a thread.
    for pick in (min, max):
        offer_handler(lambda pick=pick: pick(handlers_of(Namer), key=lambda one: one.order, default=None))  # type: ignore[misc]


@dataclass(frozen=True)
class _Request:
    """A call as the version has it. `config` has its callbacks, tags and metadata."""

    revision: Revision
    model: BaseChatModel
    options: dict[str, Any]
    config: dict[str, Any]

    @staticmethod
    def of(model: BaseChatModel, config: Mapping[str, Any], options: dict[str, Any]) -> "_Request | None":
        metadata, callbacks = config.get("metadata") or {}, config.get("callbacks")
        if REVISED_KEY in metadata:
            return None
        named = {**metadata, **(model.metadata or {})}
        revision = revision_for(
            model_name(model), partial(_reach, model), callbacks, named, config.get("tags")
        )
        if not revision and hasattr(model, "own_revision"):
            revision = model.own_revision()
        # A chat model may do its work through another.
        if not revision or is_within_call():
            return None
        marked = {**config, "metadata": {**metadata, REVISED_KEY: revision.version}}
        if revision.model and (own := _by_own_client(model, options, revision)):
            marked["metadata"][MODEL_KEY] = model_name(revision.model)
            return _Request(revision, *own, marked)
        return _Request(
            revision, *(_taken_over if revision.model else _adjusted)(model, options, revision), marked
        )

    def prompt(self, given: Sequence[BaseMessage]) -> list[BaseMessage]:
        messages = list(given)
        last, text, turns = self.revision.prompt(messages, _role)
        # A logged prompt that is asked again has them already.
        text = "" if last is not None and messages[last].text.endswith(text) else text
        start = 0 if last is None else last + 1
        if [one.content for one in messages[start : start + len(turns)]] == [one["content"] for one in turns]:
            turns = []
        if last is None:
            return [*[SystemMessage(text)] * bool(text), *convert_to_messages(turns), *messages]
        system = messages[last].model_copy(update={"content": followed_by(messages[last].content, text)})
        return [*messages[:last], system, *convert_to_messages(turns), *messages[last + 1 :]]

    def parse(self, message: BaseMessage, text: str) -> None:
        """The parser of the app's model looks for this."""
        if (
            self.revision.model
            and "response_format" in self.options
            and (value := json_object(text)) is not None
        ):
            message.additional_kwargs["parsed"] = value

    def parsed(self, result: LLMResult) -> LLMResult:
        for one in (one for answers in result.generations for one in answers):
            self.parse(one.message, one.text)  # type: ignore[attr-defined]
        return result

    @contextmanager
    def attempt(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._note(error)
            raise

    def followed(self, events: Any) -> Any:
        """A stream of events is told of its error, and its reader may hear of that before a callback does."""
        fail = events.fail

        def noting(error: BaseException) -> None:
            self._note(error)
            fail(error)

        events.fail = noting
        return events

    def _note(self, error: BaseException) -> None:
        if self.revision.model and isinstance(error, Exception):
            self.revision.on_failure()


def _reach(model: BaseChatModel) -> object:
    fields = {key: vars(model).get(key) for key in type(model).model_fields}
    return type(model), reach_in(fields | dict(getattr(model, "others", {})))


def _role(message: BaseMessage) -> Any:
    kind = (
        "system"
        if isinstance(message, SystemMessage)
        else "user"
        if isinstance(message, HumanMessage)
        else None
    )
    return kind or getattr(message, "role", None)


def _adjusted(
    model: BaseChatModel, options: dict[str, Any], revision: Revision
) -> tuple[BaseChatModel, dict[str, Any]]:
    """Each library has its own name for a setting, and some take it only as a field."""
    if revision.settings.model and hasattr(model, "own_revision"):
        # This `Agent` is a fallback, and must not hand the call to the version's model in its turn.
        model = model.with_private(_is_settled=True)  # type: ignore[attr-defined]
    for key, value in revision.sampling.items():
        names = LIMITS if key == "max_tokens" else (key,)
        options = {name: one for name, one in options.items() if name not in names}
        fields = [name for name in names if name in type(model).model_fields]
        # An `Agent` may hand the call to its student, with the options alone.
        if not fields or hasattr(model, "own_revision"):
            options[key] = value
            continue
        update = {fields[0]: value}
        for holder in ("model_kwargs", "extra_body"):
            if isinstance(held := getattr(model, holder, None), dict):
                update[holder] = {name: value if name in names else one for name, one in held.items()}
        # A cache's key is made from `_serialized`, which a copy keeps, or else may lack the setting.
        model = model.model_copy(update=update if model.is_lc_serializable() else {**update, "cache": False})
        vars(model).pop("_serialized", None)
    return model, options


def _by_own_client(
    model: BaseChatModel, options: dict[str, Any], revision: Revision
) -> tuple[BaseChatModel, dict[str, Any]] | None:
    # An `Agent` goes through litellm, as the version's model does.
    if hasattr(model, "own_revision"):
        return None
    fields, extra = type(model).model_fields, vars(model).get("model_kwargs") or {}
    client = getattr(model, "root_client", None) or getattr(model, "_client", None)
    is_stored = vars(model).get("use_responses_api") is True and vars(model).get("store") is not False
    asked = {key: vars(model).get(key) for key in ("mcp_servers", "n", "logprobs", "include", *LIMITS)}
    try:
        edits = own_client_edits(revision, client, asked | extra | options, is_stored=is_stored)
    except AccessError:
        revision.on_failure()
        raise
    if not edits:
        return None
    edits["model_name"] = edits["model"]

    def edited(given: Mapping[str, Any]) -> dict[str, Any]:
        return {key: one for key, old in given.items() if (one := edits.get(key, old)) is not None}

    update = {key: one for key, one in edits.items() if key in fields}
    model = model.model_copy(update={**update, "model_kwargs": edited(extra)})
    vars(model).pop("_serialized", None)
    return _adjusted(model, edited(options), revision)


def _taken_over(
    model: BaseChatModel, options: dict[str, Any], revision: Revision
) -> tuple[BaseChatModel, dict[str, Any]]:
    assert revision.model
    kept = {key: options[key] for key in _LANGCHAINS if key in options}
    if getattr(model, "streaming", None) is True:
        kept.setdefault("stream", True)
    fields = {key: getattr(model, key, None) for key in ("temperature", *LIMITS)}
    asked = {**fields, **model._get_invocation_params(**options)}  # noqa: SLF001
    # A library may fill in its model's own limit, which is no wish of the app's.
    most = (model.profile or {}).get("max_output_tokens")
    own = revision.options({key: one for key, one in asked.items() if key not in LIMITS or one != most})
    if hasattr(model, "own_revision"):
        own = {**options, **own}
    same = {key: getattr(model, key) for key in ("callbacks", "tags", "metadata", "disable_streaming")}
    return revision.model.model_copy(update=same), {**kept, **own}


def _as_generated(
    model: Any, messages: Any, stop: Any, callbacks: Any, options: Any
) -> tuple[Any, ...] | None:
    config = {"callbacks": callbacks, "tags": options.get("tags"), "metadata": options.get("metadata")}
    rest = {key: value for key, value in options.items() if key not in config}
    request = _Request.of(model, config, {**rest, "stop": stop})
    return (request, [request.prompt(one) for one in messages]) if request else None


def _generate(
    original: Method, model: Any, /, messages: Any, stop: Any = None, callbacks: Any = None, **options: Any
) -> Any:
    if not (revised := _as_generated(model, messages, stop, callbacks, options)):
        return original(model, messages, stop, callbacks, **options)
    request, prompts = revised
    with request.attempt():
        return request.parsed(original(request.model, prompts, **request.config, **request.options))


async def _agenerate(
    original: Method, model: Any, /, messages: Any, stop: Any = None, callbacks: Any = None, **options: Any
) -> Any:
    if not (revised := _as_generated(model, messages, stop, callbacks, options)):
        return await original(model, messages, stop, callbacks, **options)
    request, prompts = revised
    with request.attempt():
        return request.parsed(await original(request.model, prompts, **request.config, **request.options))


def _as_streamed(
    model: BaseChatModel, input: Any, config: Any, options: dict[str, Any]
) -> tuple[Any, ...] | None:
    if not (request := _Request.of(model, ensure_config(config), options)):
        return None
    own = request.model
    if own is not model and hasattr(own, "for_stream"):
        own = own.for_stream(request.config)
    return request, (own, request.prompt(model._convert_input(input).to_messages()), request.config)  # noqa: SLF001


def _stream(
    original: Method, model: BaseChatModel, /, input: Any, config: Any = None, **options: Any
) -> Iterator[Any]:
    if not (revised := _as_streamed(model, input, config, options)):
        yield from original(model, input, config, **options)
        return
    (request, arguments), text = revised, ""
    with request.attempt(), closing(original(*arguments, **request.options)) as chunks:
        for chunk in chunks:
            text += chunk.text
            if getattr(chunk, "chunk_position", "last") == "last":
                request.parse(chunk, text)
            yield chunk


async def _astream(
    original: Method, model: BaseChatModel, /, input: Any, config: Any = None, **options: Any
) -> AsyncIterator[Any]:
    if not (revised := _as_streamed(model, input, config, options)):
        async with aclosing(original(model, input, config, **options)) as chunks:
            async for chunk in chunks:
                yield chunk
        return
    (request, arguments), text = revised, ""
    with request.attempt():
        async with aclosing(original(*arguments, **request.options)) as chunks:
            async for chunk in chunks:
                text += chunk.text
                if getattr(chunk, "chunk_position", "last") == "last":
                    request.parse(chunk, text)
                yield chunk


def _events(original: Method, model: BaseChatModel, /, input: Any, config: Any = None, **options: Any) -> Any:
    if not (revised := _as_streamed(model, input, config, options)):
        return original(model, input, config, **options)
    request, arguments = revised
    return request.followed(original(*arguments, **request.options))


async def _aevents(
    original: Method, model: BaseChatModel, /, input: Any, config: Any = None, **options: Any
) -> Any:
    if not (revised := _as_streamed(model, input, config, options)):
        return await original(model, input, config, **options)
    request, arguments = revised
    return request.followed(await original(*arguments, **request.options))
