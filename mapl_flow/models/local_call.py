"""One call of an agent to a local model: from messages to a request, and from a completion to a reply."""

import asyncio
import json
import logging
import re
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
from mapl_flow.models.model_errors import TooLongError
from mapl_flow.models.streams import OnPiece, Splitter
from mapl_flow.runtime.job_scope import JobScope
from mapl_flow.runtime.replies import (
    NUMBER_LIST,
    Reply,
    forced_tool,
    json_object,
    sampling_settings,
    split_reasoning,
    tool_call,
)

logger = logging.getLogger(__name__)

DEFAULTS = {"temperature": 1.0, "max_tokens": 256}
_TOOL_CALL = re.compile(r"\s*<tool_call>(.*?)</tool_call>", re.DOTALL)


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
        splitter = Splitter(on_piece, [*self._stops, *["<tool_call>"] * bool(self._tools)])
        splitter.add("<think>" * self._opens_reasoning())
        # A token is decoded behind the one before it, which decides whether it starts with a space.
        start = shown = 0

        def on_token(ids: Sequence[int]) -> None:
            nonlocal start, shown
            before, text = self._chat.decode(ids[start:shown]), self._chat.decode(ids[start:])
            # A character may take several tokens.
            if len(text) > len(before) and not text.endswith("\ufffd"):
                start, shown = shown, len(ids)
                splitter.add(text[len(before) :])

        # The whole text may turn out to be the arguments of a tool that was forced.
        self._request = replace(self._request, on_token=None if self._forced_tool else on_token)
        reply = await self.aresult()
        splitter.finish(reply)
        return reply

    def _opens_reasoning(self) -> bool:
        # A constrained reply cannot close the tag, and is the answer.
        return self._chat.opens_reasoning(self._request.prompt) and not self._request.allowed

    def _has_stop_text(self, ids: Sequence[int]) -> bool:
        tail = self._chat.decode(ids[-max(len(stop.encode()) for stop in self._stops) - 1 :])
        return any(stop in tail for stop in self._stops)

    def _reply(self, completion: Completion) -> Reply:
        text = self._chat.decode(completion.ids)
        for stop in self._stops:
            text = text.partition(stop)[0]
        reasoning, output = split_reasoning("<think>" * self._opens_reasoning() + text)
        if reasoning is not None and not output and completion.finish_reason == "length":
            _warn_of_thinking(self._agent)
        output, calls = self._take_tool_calls(output) if self._tools else (output, ())
        return Reply(
            output,
            "tool_calls" if calls and completion.finish_reason == "stop" else completion.finish_reason,
            self._settings,
            self._version,
            reasoning or None,
            calls,
            self._request.prompt,
            completion.ids,
            completion.logprobs,
            input_tokens=len(self._request.prompt),
            output_tokens=len(completion.ids),
            seed=self._request.seed,
        )

    def _take_tool_calls(self, text: str) -> tuple[str, tuple[dict[str, Any], ...]]:
        calls: list[dict[str, Any]] = []

        def add(name: str, arguments: Any) -> None:
            calls.append(tool_call(f"call_{digest([self._request.seed, len(calls)])[:12]}", name, arguments))

        def take(match: re.Match[str]) -> str:
            with suppress(ValueError, KeyError, TypeError):
                call = json.loads(match[1])
                add(str(call["name"]), call.get("arguments", {}))
                return ""
            return match[0]

        rest = _TOOL_CALL.sub(take, text)
        if not calls and self._forced_tool and (arguments := json_object(text)) is not None:
            # Asked for structured output, a model often writes the object alone.
            named = arguments.get("name") == self._forced_tool and "arguments" in arguments
            add(self._forced_tool, arguments["arguments"] if named else arguments)
            rest = ""
        return rest, tuple(calls)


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
