"""LangChain's ways of calling a chat model, whole or streamed, over one that gives a `Reply`."""

import asyncio
from abc import abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from queue import SimpleQueue
from typing import Any, Self

from langchain_core.callbacks import AsyncCallbackManagerForLLMRun, CallbackManagerForLLMRun
from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage
from langchain_core.messages.block_translators import register_translator
from langchain_core.outputs import ChatResult
from langchain_core.runnables import RunnableConfig
from pydantic import PrivateAttr

from mapl_flow.core.process.threads import Watcher, run_on_loop
from mapl_flow.core.records import Message
from mapl_flow.models.streams import OnPiece, Piece, ReplyChunk, on_this_loop, to_chunk
from mapl_flow.runtime.job_scope import job_of, watcher_of
from mapl_flow.runtime.replies import Reply, to_generation, to_openai

RunManager = CallbackManagerForLLMRun | AsyncCallbackManagerForLLMRun | None
# The `ls_provider` that LangChain derives for an `Agent`.
_PROVIDER = "agent"


class ReplyingModel(BaseChatModel):
    # Settings that are no fields, as LangChain hands fields to tracers, and these may hold credentials.
    _others: dict[str, Any] = PrivateAttr(default_factory=dict)
    # LangChain gives `_stream` no run manager, so the callbacks of `stream` are kept here.
    _streamed_with: Any = PrivateAttr(default=None)

    @property
    def others(self) -> Mapping[str, Any]:
        return self._others

    def with_private(self, **private: Any) -> Self:
        """A copy with other values for some of what is no field."""
        copy = self.model_copy()
        for name, value in private.items():
            setattr(copy, name, value)
        return copy

    @abstractmethod
    def call_settings(self, stop: list[str] | None, overrides: dict[str, Any]) -> dict[str, Any]: ...

    @abstractmethod
    def _player_in(self, run_manager: RunManager) -> "ReplyingModel":
        """The model that answers for this one in the run's version."""

    @abstractmethod
    async def _aplayer_in(self, run_manager: RunManager) -> "ReplyingModel": ...

    @abstractmethod
    def _reply_now(
        self, messages: Sequence[Message], settings: dict[str, Any], run_manager: RunManager
    ) -> Reply: ...

    @abstractmethod
    async def reply(
        self,
        messages: Sequence[Message],
        settings: dict[str, Any],
        run_manager: RunManager = None,
        on_piece: OnPiece | None = None,
    ) -> Reply: ...

    def _generate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        if (other := self._player_in(run_manager)) is not self:
            return other._generate(messages, stop, run_manager, **kwargs)  # noqa: SLF001
        if run_manager and self._is_listened_to(run_manager, kwargs):
            for chunk in self._stream(messages, stop, run_manager, **kwargs):
                chunk.message.id = f"lc_run--{run_manager.run_id}"
                run_manager.on_llm_new_token(chunk.text, chunk=chunk)
            return _result(chunk.reply, chunk.message.id)
        return _result(self._reply_now(_as_sent(messages), self.call_settings(stop, kwargs), run_manager))

    async def _agenerate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        if (other := await self._aplayer_in(run_manager)) is not self:
            return await other._agenerate(messages, stop, run_manager, **kwargs)  # noqa: SLF001
        if run_manager and self._is_listened_to(run_manager, kwargs):
            async with aclosing(self._astream(messages, stop, run_manager, **kwargs)) as chunks:
                async for chunk in chunks:
                    chunk.message.id = f"lc_run--{run_manager.run_id}"
                    await run_manager.on_llm_new_token(chunk.text, chunk=chunk)
            return _result(chunk.reply, chunk.message.id)
        return _result(await self.reply(_as_sent(messages), self.call_settings(stop, kwargs), run_manager))

    def stream(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Iterator[AIMessageChunk]:
        return BaseChatModel.stream(self.for_stream(config), input, config, **kwargs)

    def astream(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[AIMessageChunk]:
        return BaseChatModel.astream(self.for_stream(config), input, config, **kwargs)

    def for_stream(self, config: RunnableConfig | None) -> Self:
        """In a job the reply comes whole, as its seed and its place in a wave go by the call's address."""
        callbacks = (config or {}).get("callbacks")
        copy = self.model_copy(update={"disable_streaming": True} if job_of(callbacks) else None)
        return copy.with_private(_streamed_with=callbacks)

    def _should_stream(self, *, async_api: bool, run_manager: RunManager = None, **kwargs: Any) -> bool:
        """For a listener, `_generate` streams. LangChain's own way would keep only the sum of the chunks."""
        return run_manager is None and super()._should_stream(async_api=async_api, **kwargs)

    def _should_use_protocol_streaming(self, **_: Any) -> bool:
        return False

    def _is_listened_to(self, run_manager: RunManager, kwargs: dict[str, Any]) -> bool:
        asked = {**self._others, **kwargs}
        wanted = super()._should_stream(async_api=False, run_manager=run_manager, **asked)
        return wanted and not job_of(run_manager)

    def _stream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> Iterator[ReplyChunk]:
        """The pieces, and then the reply. Closing it cancels the work."""
        scopes = run_manager or self._streamed_with
        player = self._player_in(scopes)
        work = partial(player.reply, _as_sent(messages), player.call_settings(stop, kwargs), scopes)
        pieces: SimpleQueue[Piece | None] = SimpleQueue()
        future = (watcher_of(scopes) or Watcher()).watch(lambda: run_on_loop("streams", work(pieces.put)))
        future.add_done_callback(lambda _: pieces.put(None))
        try:
            yield from map(to_chunk, iter(pieces.get, None))
            yield to_chunk(future.result())
        finally:
            future.cancel()

    async def _astream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> AsyncGenerator[ReplyChunk]:
        scopes = run_manager or self._streamed_with
        player = await self._aplayer_in(scopes)
        work = partial(player.reply, _as_sent(messages), player.call_settings(stop, kwargs), scopes)
        pieces: asyncio.Queue[Piece | None] = asyncio.Queue()
        put = on_this_loop(pieces.put_nowait)
        task = asyncio.create_task(work(put))
        task.add_done_callback(lambda _: put(None))
        try:
            while piece := await pieces.get():
                yield to_chunk(piece)
            yield to_chunk(task.result())
        finally:
            task.cancel()


def _blocks(message: AIMessage) -> list[Any]:
    """`ModelRefusalMiddleware` looks for this block. Any other message is left to LangChain."""
    if message.response_metadata.get("finish_reason") != "content_filter":
        raise NotImplementedError
    text = [{"type": "text", "text": message.text}] * bool(message.text)
    return [*text, {"type": "refusal", "refusal": message.text}]


register_translator(_PROVIDER, _blocks, _blocks)


def _as_sent(messages: list[BaseMessage]) -> list[Message]:
    return to_openai(messages, to_send=True)


def _result(reply: Reply | None, message_id: str | None = None) -> ChatResult:
    assert reply and reply.model
    generation = to_generation(reply, reply.model)
    # A graph's stream tells by the id that it has sent this message already, in chunks.
    generation.message.id = message_id
    # Summarization trusts a reply's count of tokens only if this is the model's `ls_provider`.
    generation.message.response_metadata["model_provider"] = _PROVIDER
    return ChatResult(generations=[generation])
