"""A local model's tokenizer and chat template: messages to tokens, and tokens to an answer."""

import re
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from mapl_flow.core.errors import CallError, InputError
from mapl_flow.core.escapes import encodable
from mapl_flow.core.records import LOCAL, Message
from mapl_flow.models.engine.number_lists import NumberTokens
from mapl_flow.models.engine.requests import Example
from mapl_flow.models.engine.turns import habits
from mapl_flow.models.engine.turns.template import Template, Tools, plain
from mapl_flow.models.engine.weights.loading import from_pretrained

# Enough of a prompt for the tags that it ends with, if each letter were a token.
_END_TOKENS = 48


class ChatFormat:
    def __init__(self, name: str, config: Any, tokenizer: Any, stops: Sequence[Any] = ()) -> None:
        """`stops` are token ids or lists of them, beyond those of the tokenizer and the config."""
        self.name, self.config, self._tokenizer = name, config, tokenizer
        self.context: int = getattr(config.get_text_config(), "max_position_embeddings", 2**31)
        # A fast tokenizer changes its own settings while it encodes.
        self._lock = threading.Lock()
        if not tokenizer.chat_template:
            raise InputError(
                f'The model "local/{name}" has no chat template. Choose its instruction-tuned form, '
                "whose name usually ends in -Instruct or -it."
            )
        declared: list[Any] = [tokenizer.eos_token_id, getattr(config, "eos_token_id", None), *stops]
        ids = [token for one in declared for token in (one if isinstance(one, list) else [one])]
        ids = [token for token in dict.fromkeys(ids) if token is not None]
        source, added = str(tokenizer.chat_template), tokenizer.added_tokens_decoder
        special = {token.content: i for i, token in added.items() if token.special}
        self._own = (getattr(tokenizer, "response_template", None) or {}).get("fields", {})
        spelled = tuple(filter(None, (tokenizer.decode([token]) for token in ids)))
        bare = Template(LOCAL + name, tokenizer.apply_chat_template, spelled)
        self._for_text = habits.for_text(bare, source, list(special), self._own)
        self.stop_ids: frozenset[int] = frozenset(
            [*ids, *(special[stop] for stop in self._for_text.stops[len(spelled) :])]
        )
        # The tokens that transformers keeps a message from spelling.
        controls = [
            t.content for t in added.values() if t.special or (t.content.strip() and t.content in source)
        ]
        self._controls = re.compile(
            "|".join(map(re.escape, sorted(controls, key=len, reverse=True))) or "(?!)"
        )

    @classmethod
    def load(cls, name: str) -> "ChatFormat":
        config, tokenizer = from_pretrained("AutoConfig", name), from_pretrained("AutoTokenizer", name)
        stops = []
        with suppress(InputError):
            stops.append(from_pretrained("GenerationConfig", name).eos_token_id)
        return cls(name, config, tokenizer, stops)

    @property
    def takes_parallel_calls(self) -> bool:
        return self._for_tools.parallel_calls

    def template(self, messages: Sequence[Message], tools: Tools) -> Template:
        has_tools = tools or any(one["role"] == "tool" or one.get("tool_calls") for one in messages)
        return self._for_tools if has_tools else self._for_text

    @cached_property
    def _for_tools(self) -> Template:
        return habits.for_tools(self._for_text, self._own)

    def encode_prompt(
        self,
        messages: Sequence[Message],
        tools: Tools = (),
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> tuple[int, ...]:
        template, ready = self.template(messages, tools), [plain(message) for message in messages]
        # A task that spells out "<|im_end|>" must not be able to end the turn.
        how = {"add_generation_prompt": True, "sanitize_control_tokens": True}
        with self._lock:
            return tuple(template.render(ready, tools, template_kwargs or {}, **how))

    def encode_turn(
        self,
        messages: Sequence[Message],
        answer: Message,
        tools: Tools = (),
        template_kwargs: Mapping[str, Any] | None = None,
        *,
        finished: bool,
    ) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Prompt and completion tokens for an answer that was logged as text alone."""
        from transformers.utils.chat_template_utils import encode_marked_chat, mark_control_tokens

        prompt = self.encode_prompt(messages, tools, template_kwargs)
        before, marked = self._end_of(prompt), mark_control_tokens(plain(answer), self._controls)
        template = self.template([*messages, answer], tools)
        text = encodable(template.turn(before, marked, tools, template_kwargs or {}, finished=finished))
        with self._lock:
            # Encoded alone, the text might get a space before it.
            start, whole = (encode_marked_chat(self._tokenizer, before + one) for one in ("", text))
            if whole[: len(start)] != start:
                # Marks around nothing keep it from joining the prompt's last token.
                apart = mark_control_tokens("", re.compile(""))
                whole = encode_marked_chat(self._tokenizer, before + apart + text)
        completion = tuple(whole[len(start) :])
        end = next((i for i, token in enumerate(completion) if token in self.stop_ids), len(completion))
        return prompt, completion[: end + finished]

    def opening(self, prompt: Sequence[int]) -> str:
        """The tag that the prompt leaves open, which is part of the reply to it."""
        return self._for_text.opening(self._end_of(prompt))

    def _end_of(self, prompt: Sequence[int]) -> str:
        with self._lock:
            return str(self._tokenizer.decode(list(prompt[-_END_TOKENS:])))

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
