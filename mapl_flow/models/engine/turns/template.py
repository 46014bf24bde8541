"""A chat template and its habits: messages as it takes them, and an answer as its model writes it."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from jinja2 import TemplateError

from mapl_flow.core.errors import CallError
from mapl_flow.core.escapes import encodable
from mapl_flow.core.records import Message
from mapl_flow.models.engine.turns.tool_text import as_json, with_calls_as_text, with_tools_listed

Tools = Sequence[Mapping[str, Any]]
Options = Mapping[str, Any]

QUESTION: Message = {"role": "user", "content": "zQuestionz"}
# What stands before and after a thought.
THINK = ("<think>\n", "\n</think>\n\n")
# The ones that a prompt may end with.
THOUGHTS = (THINK, ("<|channel>thought\n", "\n<channel|>"), ("[THINK]", "[/THINK]"))
# The template is given these in their place, as many would cut an answer that quotes a tag.
_REASONING, _TEXT = "zThoughtzHerez", "zTextzHerez"


class UnwritableError(CallError):
    """The template has no way to write this, so every call of its kind fails."""


@dataclass(frozen=True)
class Template:
    """`habits.py` finds the right values. The defaults change the messages least."""

    name: str
    apply: Callable[..., Any]
    # The stop tokens, as text.
    stops: tuple[str, ...]
    takes_parts: bool = False
    system: Literal["anywhere", "first", "never"] = "anywhere"
    # None if the model does not reason.
    thought: tuple[str, str] | None = None
    # How it takes a call's arguments. With None, calls and their results are written as text.
    arguments: Literal["object", "string"] | None = None
    lists_tools: bool = False
    parallel_calls: bool = True
    # Whether one message can have reasoning, text and a call.
    says_it_all: bool = True
    # The stop tokens that follow an answer and a call, for a template that leaves them to the next message.
    endings: tuple[str, str] = ("", "")
    # The fields of the response schema.
    fields: Mapping[str, Any] = field(default_factory=dict)

    def render(self, messages: Sequence[Message], tools: Tools, options: Options, **how: Any) -> Any:
        """`messages` are `plain`. `how` is for `apply_chat_template`."""
        ready = list(messages) if self.arguments else with_calls_as_text(messages)
        if tools and ready and not self.lists_tools:
            ready, tools = with_tools_listed(ready, tools, say_how=not self.arguments), ()
        ready = [self._ready(message) for message in self._with_system(ready)]
        try:
            return self.apply(ready, tools=list(tools) or None, return_dict=False, **{**options, **how})
        except (TemplateError, TypeError) as error:
            raise CallError(f'The chat template of "{self.name}" refused the messages: {error}') from error

    def turn(self, prompt: str, answer: Message, tools: Tools, options: Options, *, finished: bool) -> str:
        """What the model writes after `prompt`, of which the end is enough. Text may follow its stop token.

        The whole chat cannot tell: many templates write a past turn otherwise than they open a new one.
        """
        content, calls = answer["content"], answer.get("tool_calls", [])
        reasoning, is_cut = answer.get("reasoning_content", "").strip(), not (finished or calls)
        if is_cut and not (content or reasoning):
            return ""
        said: Message = {"role": "assistant", "content": content} | ({"tool_calls": calls} if calls else {})
        if content.strip() or is_cut:
            said["content"] = content.replace(content.strip(), _TEXT, 1)
        _, opened, closed = self._prefill(prompt)
        if closed:
            text, start = self._body(said, tools, options), opened + closed
            text = text.removeprefix(start) if text.startswith(start) else self._without_thought(text)
        elif opened:
            tag = opened.rstrip()
            text = self._with_thought(said, tools, options, opened).lstrip().removeprefix(tag)
            text = text.removeprefix(opened.removeprefix(tag))
        elif reasoning and self.thought and options.get("enable_thinking", True):
            text = self._with_thought(said, tools, options)
        else:
            text = self._body(said, tools, options)
        if is_cut:
            text = "".join(text.rpartition(_TEXT if content else _REASONING)[:2])
        filled = {_REASONING: reasoning, _TEXT: content.strip()}
        return re.sub("|".join(filled), lambda at: filled[at[0]], text) + self.endings[bool(calls)] * finished

    def opening(self, prompt: str) -> str:
        """The tag that `prompt` leaves open, so that the model starts within its reasoning."""
        _, opened, closed = self._prefill(prompt)
        return "" if closed else opened

    def prompt(self, tools: Tools, options: Options) -> str:
        """The end of a prompt."""
        return self.after_question([], tools, options, add_generation_prompt=True)

    def after_question(self, messages: Sequence[Message], tools: Tools, options: Options, **how: Any) -> str:
        text: str = self.render([QUESTION, *messages], tools, options, tokenize=False, **how)
        return text.partition(QUESTION["content"])[2]

    def _with_thought(self, answer: Message, tools: Tools, options: Options, opened: str = "") -> str:
        text = self._body({**answer, "reasoning_content": _REASONING}, tools, options)
        if _REASONING in text:
            return text
        # It writes no reasoning in a past turn.
        opening, closing = self.thought or THINK
        return (opened or opening) + _REASONING + closing + self._without_thought(text)

    def _body(self, answer: Message, tools: Tools, options: Options) -> str:
        header, *_ = self._prefill(self.prompt(tools, options))
        text = self.after_question([answer], tools, options)
        if not text.startswith(header.rstrip()):
            raise UnwritableError(
                f'The chat template of "{self.name}" starts a past answer otherwise than a new one, '
                "so what its model would write is not known."
            )
        return text.removeprefix(header if text.startswith(header) else header.rstrip())

    def _tags(self) -> str:
        opening, closing = (
            re.escape(tag.strip()) for tag in (self.thought if self.thought in THOUGHTS else THINK)
        )
        return rf"({opening}\s*)?({closing}\s*)?"

    def _prefill(self, prompt: str) -> tuple[str, str, str]:
        """A prompt without the tags of reasoning at its end, and the opening and the closing one."""
        return re.fullmatch(f"(.*?){self._tags()}", prompt, re.DOTALL).groups("")  # type: ignore[union-attr, return-value]

    def _without_thought(self, text: str) -> str:
        empty = re.match(rf"\s*{self._tags()}", text)
        return text[empty.end() :] if empty and empty[0].strip() else text

    def _with_system(self, messages: Sequence[Message]) -> list[Message]:
        """An instruction that the template has no place for is joined to its neighbour, or is the user's."""
        ready: list[Message] = []
        moved = False
        for message in messages:
            role, joins, last = message["role"], moved, ready[-1]["role"] if ready else None
            moved = role == "system" and self.system != "anywhere"
            if moved and (self.system == "never" or last not in (None, "system")):
                role = "user"
            if (moved or joins) and role == last:
                ready[-1] = {**ready[-1], "content": f"{ready[-1]['content']}\n\n{message['content']}"}
            else:
                ready.append({**message, "role": role})
        return ready

    def _ready(self, message: Message) -> Message:
        calls, reasoning = message.get("tool_calls", ()), message.get("reasoning_content")
        if len(calls) > 1 and not self.parallel_calls:
            raise UnwritableError(
                f'The chat template of "{self.name}" has room for one tool call in an answer, '
                f"and an answer has {len(calls)}."
            )
        if reasoning:
            # Templates differ in what they call it.
            message |= dict.fromkeys(("thinking", "reasoning"), reasoning)
        if calls and reasoning and not self.says_it_all:
            message["content"] = ""
        if calls and self.arguments == "string":
            message["tool_calls"] = [_with_arguments(call, as_json) for call in calls]
        if self.takes_parts:
            message["content"] = [{"type": "text", "text": message["content"]}]
        return message


def plain(message: Message) -> Message:
    """With its text as one string, a role that models know, and the arguments of its calls as objects."""
    content = message.get("content") or ""
    if isinstance(content, list):
        if other := [part.get("type") for part in content if part.get("type") != "text"]:
            raise CallError(f'Local models read text only, and a message has a part of type "{other[0]}".')
        content = "".join(part["text"] for part in content)
    ready = {key: value for key, value in message.items() if value} | {"content": encodable(content)}
    if message["role"] == "developer":
        ready["role"] = "system"
    if reasoning := message.get("reasoning_content"):
        ready["reasoning_content"] = encodable(reasoning)
    if calls := message.get("tool_calls"):
        ready["tool_calls"] = [_with_arguments(call, _as_object) for call in calls]
    return ready


def _with_arguments(call: Mapping[str, Any], change: Callable[[Any], Any]) -> dict[str, Any]:
    return {**call, "function": {**call["function"], "arguments": change(call["function"].get("arguments"))}}


def _as_object(arguments: Any) -> Any:
    """Templates encode arguments as JSON themselves, so a JSON string would be encoded twice."""
    with suppress(TypeError, ValueError):
        return json.loads(arguments or "{}")
    return arguments
