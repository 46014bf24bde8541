"""One call of an agent to a local model: from messages to a request, and from a completion to a reply."""

import asyncio
import logging
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from mapl_flow.core.errors import CallError
from mapl_flow.core.process.threads import Watcher, wait_for
from mapl_flow.core.records import Message, digest
from mapl_flow.models.agent_weights import Weights
from mapl_flow.models.engine import chat_format, engine_for
from mapl_flow.models.engine.dispatcher import Dispatcher
from mapl_flow.models.engine.requests import Completion, Request
from mapl_flow.models.engine.turns.reading import Reading, read
from mapl_flow.models.model_errors import TooLongError
from mapl_flow.models.streams import OnPiece, Piece
from mapl_flow.runtime.job_scope import JobScope
from mapl_flow.runtime.replies import (
    NUMBER_LIST,
    Reply,
    forced_tool,
    json_object,
    sampling_settings,
    tool_call,
)

logger = logging.getLogger(__name__)

DEFAULTS = {"temperature": 1.0, "max_tokens": 256}


class LocalCall:
    """Making one may load the model, so a coroutine does that in a thread."""

    def __init__(
        self,
        agent: str,
        model: str,
        messages: Sequence[Message],
        settings: Mapping[str, Any],
        weights: Weights,
        job: JobScope | None,
        address: str,
    ) -> None:
        self._agent, self._version, self._job = agent, weights.version, job
        self._address = address
        self._tools = settings.get("tools") or ()
        self._forced_tool = forced_tool(self._tools, settings.get("tool_choice"))
        template_kwargs = {**weights.chat_template_kwargs, **settings.get("chat_template_kwargs", {})}
        self._settings = {
            **DEFAULTS,
            **sampling_settings({**settings, "chat_template_kwargs": template_kwargs}),
        }
        if job and job.origin == "rollout":
            # What is sampled must be what is scored.
            self._settings = {k: v for k, v in self._settings.items() if k not in ("top_p", "top_k")}
        stop = settings.get("stop") or []
        self._stops: list[str] = list(filter(None, [stop] if isinstance(stop, str) else stop))

        self._chat = chat_format(model)
        try:
            prompt = self._chat.encode_prompt(messages, self._tools, template_kwargs)
            if len(prompt) >= self._chat.context:
                raise TooLongError(
                    f'The prompt of agent "{agent}" has {len(prompt)} tokens, and "{model}" reads '
                    f"{self._chat.context}. Shorten the task, or choose a model with a longer context."
                )
        except CallError as error:
            error.status = 400
            raise
        self._engine = engine_for(model)
        adapter, form = weights.adapter, settings.get(NUMBER_LIST)
        self._fields = self._chat.template((), self._tools).fields
        # A constrained reply cannot close the tag, and is the answer.
        self._opening = "" if form else self._chat.opening(prompt)
        self._request = Request(
            prompt,
            max_tokens=min(self._settings["max_tokens"], self._chat.context - len(prompt)),
            temperature=self._settings["temperature"],
            seed=job.seed_at(address) if job else settings.get("seed", secrets.randbits(63)),
            adapter=self._engine.adapter_at(adapter) if isinstance(adapter, Path) else adapter,
            top_p=self._settings.get("top_p"),
            top_k=self._settings.get("top_k"),
            stop_when=self._has_stop_text if self._stops else None,
            allowed=partial(self._chat.numbers.after, form) if form else None,
        )

    def result(self, watcher: Watcher | None = None) -> Reply:
        job, request = self._job, self._request
        # A blocking call on the dispatcher's own thread would wait for itself.
        if job and isinstance(loop := job.watcher, Dispatcher) and _running_loop() is not loop:
            return self._reply(loop.sample_from_thread(job.index, self._address, self._engine, request))
        return self._reply(wait_for(lambda: self._engine.submit([self._request])[0], watcher))

    async def aresult(self) -> Reply:
        job = self._job
        if job and isinstance(loop := job.watcher, Dispatcher) and _running_loop() is loop:
            return self._reply(await loop.sample(job.index, self._address, self._engine, self._request))
        return self._reply(await asyncio.wrap_future(self._engine.submit([self._request])[0]))

    async def streamed(self, on_piece: OnPiece) -> Reply:
        reading, sent, held = Reading(self._fields, self._tools), Piece(), ""
        reading.add(self._opening)
        # A token is decoded behind the one before it, which decides whether it starts with a space.
        start = shown = 0

        def send(output: str, reasoning: str | None) -> None:
            nonlocal sent
            piece = Piece(output[len(sent.output) :], (reasoning or "")[len(sent.reasoning) :])
            if piece != Piece():
                sent = Piece(output, reasoning or "")
                on_piece(piece)

        def on_token(ids: Sequence[int]) -> None:
            nonlocal start, shown, held
            before, text = self._chat.decode(ids[start:shown]), self._chat.decode(ids[start:])
            # A character may take several tokens.
            if len(text) > len(before) and not text.endswith("\ufffd"):
                start, shown, held = shown, len(ids), held + text[len(before) :]
                while held and not any(stop.startswith(held[: len(stop)]) for stop in self._stops):
                    reading.add(held[0])
                    held = held[1:]
                send(reading.output.rstrip(), reading.reasoning)

        # The whole text may turn out to be the arguments of a tool that was forced.
        self._request = replace(self._request, on_token=None if self._forced_tool else on_token)
        reply = await self.aresult()
        send(reply.output, reply.reasoning)
        return reply

    def _has_stop_text(self, ids: Sequence[int]) -> bool:
        tail = self._chat.decode(ids[-max(len(stop.encode()) for stop in self._stops) - 1 :])
        return any(stop in tail for stop in self._stops)

    def _reply(self, completion: Completion) -> Reply:
        text = self._chat.decode(completion.ids)
        for stop in self._stops:
            text = text.partition(stop)[0]
        finished = completion.finish_reason == "stop"
        said = read(self._opening + text, self._fields, self._tools, finished=finished)
        if said.reasoning is not None and not (said.output or said.calls or finished):
            _warn_of_thinking(self._agent)
        output, made = said.output, said.calls
        if not made and self._forced_tool and (arguments := json_object(output)) is not None:
            # Asked for structured output, a model often writes the object alone.
            named = arguments.get("name") == self._forced_tool and "arguments" in arguments
            output, made = "", [(self._forced_tool, arguments["arguments"] if named else arguments)]
        calls = tuple(
            tool_call(f"call_{digest([self._request.seed, i])[:12]}", *call) for i, call in enumerate(made)
        )
        return Reply(
            output,
            "tool_calls" if calls and finished else completion.finish_reason,
            self._settings,
            self._version,
            said.reasoning or None,
            calls,
            self._request.prompt,
            completion.ids,
            completion.logprobs,
            input_tokens=len(self._request.prompt),
            output_tokens=len(completion.ids),
            seed=self._request.seed,
        )


def _running_loop() -> asyncio.AbstractEventLoop | None:
    with suppress(RuntimeError):
        return asyncio.get_running_loop()
    return None


@cache
def _warn_of_thinking(agent: str) -> None:
    logger.warning(
        'Agent "%s" was still reasoning when it reached max_tokens, so its answer is empty. '
        "Raise max_tokens, or turn reasoning off with chat_template_kwargs: {enable_thinking: false}.",
        agent,
    )
