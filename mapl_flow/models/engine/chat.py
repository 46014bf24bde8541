"""A local model's chat template: messages to tokens, and tokens to an answer."""

import json
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from mapl_flow.core.errors import CallError, InputError
from mapl_flow.core.escapes import encodable
from mapl_flow.core.records import Message
from mapl_flow.models.engine.number_lists import NumberTokens
from mapl_flow.models.engine.requests import Example
from mapl_flow.models.engine.tool_text import with_tools_as_text
from mapl_flow.models.engine.weights.loading import from_pretrained


class ChatFormat:
    def __init__(self, name: str) -> None:
        self.name = name
        self.config = from_pretrained("AutoConfig", name)
        self.context: int = getattr(self.config.get_text_config(), "max_position_embeddings", 2**31)
        self._tokenizer = from_pretrained("AutoTokenizer", name)
        # A fast tokenizer changes its own settings while it encodes.
        self._lock = threading.Lock()
        if not self._tokenizer.chat_template:
            raise InputError(
                f'The model "local/{name}" has no chat template. Choose its instruction-tuned form, '
                "whose name usually ends in -Instruct or -it."
            )
        self._knows_tools = "tool" in str(self._tokenizer.chat_template)
        declared = [self._tokenizer.eos_token_id, getattr(self.config, "eos_token_id", None)]
        with suppress(InputError):
            declared.append(from_pretrained("GenerationConfig", name).eos_token_id)
        self.stop_ids = frozenset(
            token
            for entry in declared
            for token in (entry if isinstance(entry, list) else [entry])
            if token is not None
        )

    def encode_prompt(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] = (),
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> tuple[int, ...]:
        return self._render(messages, tools, template_kwargs, add_generation_prompt=True)

    def encode_turn(
        self,
        messages: Sequence[Message],
        answer: Message,
        tools: Sequence[Mapping[str, Any]] = (),
        template_kwargs: Mapping[str, Any] | None = None,
        *,
        finished: bool,
    ) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Prompt and completion tokens for an answer that was logged as text alone."""
        prompt = self.encode_prompt(messages, tools, template_kwargs)
        whole = self._render([*messages, answer], tools, template_kwargs, add_generation_prompt=False)
        completion, opened = whole[len(prompt) :], self.opens_reasoning(prompt)
        if whole[: len(prompt)] != prompt or (opened and "</think>" not in self.decode(completion)):
            # The template writes a past turn differently from the way that it opens a new one.
            (said,) = with_tools_as_text([_for_template(answer)], ())
            thought = f"{answer.get('reasoning_content', '').strip()}\n</think>\n\n" * opened
            text = self._encode(thought + said["content"], add_special_tokens=False)
            completion = (*text, *[token for token in whole if token in self.stop_ids][-1:])
        if "reasoning_content" in answer and not (finished or answer["content"] or "tool_calls" in answer):
            # It was cut off while it reasoned, so it never closed the tag.
            thought = self.decode(completion).partition("</think>")[0].rstrip()
            return prompt, self._encode(thought, add_special_tokens=False)
        end = next((i for i, token in enumerate(completion) if token in self.stop_ids), len(completion))
        return prompt, completion[: end + finished]

    def opens_reasoning(self, prompt: Sequence[int]) -> bool:
        return self.decode(prompt[-8:]).rstrip().endswith("<think>")

    def encode_text(self, before: str, text: str) -> Example:
        """Plain text for a scalar head, which reads `text` in the light of what is `before` it."""
        first = self._encode(before, add_special_tokens=True, split_special_tokens=True)
        second = self._encode(text, add_special_tokens=False, split_special_tokens=True)
        if len(first) + len(second) > self.context:
            raise CallError(f'it is longer than the {self.context} tokens that "local/{self.name}" reads')
        return Example(first, second)

    def count_tokens(self, text: str) -> int:
        return len(self._encode(text, add_special_tokens=False, verbose=False))

    def _encode(self, text: str, **options: bool) -> tuple[int, ...]:
        with self._lock:
            return tuple(self._tokenizer.encode(encodable(text), **options))

    @cached_property
    def numbers(self) -> NumberTokens:
        with self._lock:
            return NumberTokens(self._tokenizer.get_vocab(), self.stop_ids)

    def save_tokenizer(self, folder: Path) -> None:
        with self._lock:
            self._tokenizer.save_pretrained(folder)

    def decode(self, ids: Sequence[int]) -> str:
        with self._lock:
            return str(self._tokenizer.decode([token for token in ids if token not in self.stop_ids]))

    def _render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]],
        template_kwargs: Mapping[str, Any] | None,
        *,
        add_generation_prompt: bool,
    ) -> tuple[int, ...]:
        try:
            ready = [_for_template(message) for message in messages]
            if not self._knows_tools:
                ready = with_tools_as_text(ready, tools)
            with self._lock:
                ids = self._tokenizer.apply_chat_template(
                    ready,
                    tools=list(tools) or None,
                    add_generation_prompt=add_generation_prompt,
                    # A task that spells out "<|im_end|>" must not be able to end the turn.
                    sanitize_control_tokens=True,
                    return_dict=False,
                    **(template_kwargs or {}),
                )
        except TemplateError as error:
            raise CallError(
                f'The chat template of "local/{self.name}" refused the messages: {error}'
            ) from error
        return tuple(ids)


def _for_template(message: Message) -> Message:
    content = message.get("content") or ""
    if isinstance(content, list):
        if other := [part.get("type") for part in content if part.get("type") != "text"]:
            raise CallError(f'Local models read text only, and a message has a part of type "{other[0]}".')
        content = "".join(part["text"] for part in content)
    ready = {**message, "content": encodable(content)}
    if calls := message.get("tool_calls"):
        ready["tool_calls"] = [{**call, "function": _with_object(call["function"])} for call in calls]
    return ready


def _with_object(function: Mapping[str, Any]) -> Mapping[str, Any]:
    """Templates encode arguments as JSON themselves, so a JSON string would be encoded twice."""
    with suppress(TypeError, ValueError):
        return {**function, "arguments": json.loads(function["arguments"])}
    return function
