"""A request to /v1/responses, as the chat request that asks the same."""

import base64
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import from_json

from mapl_flow.core.messages import REASONING, signed_reasoning
from mapl_flow.core.records import Call, Message
from mapl_flow.runtime.clients.forms import responses
from mapl_flow.server.chat_request import (
    FEW,
    ChatRequest,
    Effort,
    Function,
    Image,
    Named,
    Part,
    Tokens,
    Verbosity,
    without_others,
)
from mapl_flow.server.refusals import invalid
from mapl_flow.server.wire import to_json

_UNSUPPORTED = dict.fromkeys(("background", "conversation", "prompt", "top_logprobs", "moderation"))
_IGNORED = ("include", "truncation", "max_tool_calls", "stream_options", "context_management")
_NEEDS = {
    "message": ("role", "content"),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
    "item_reference": ("id",),
    "reasoning": (),
}
_SAME = {"model", "fields", "stream", "temperature", "top_p", "parallel_tool_calls"}


class InputContent(Part):
    type: Literal["input_text", "output_text", "input_image"]
    text: str | None = None
    image_url: str | None = None

    @model_validator(mode="after")
    def _has_its_own(self) -> Self:
        if self.type == "input_image":
            Image.inline(self.image_url or "")
        elif self.text is None:
            raise ValueError('A part of this type needs "text"')
        return self


_Content = Annotated[list[InputContent], FEW] | str | None


class InputItem(Part):
    type: Literal["message", "function_call", "function_call_output", "item_reference", "reasoning"] = (
        "message"
    )
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: _Content = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: _Content = None
    encrypted_content: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_summary(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("type") == "reasoning":
            return {"type": "reasoning", "encrypted_content": given.get("encrypted_content")}
        return given

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        for name in _NEEDS[self.type]:
            if getattr(self, name) is None:
                raise ValueError(f'It needs "{name}"')
        return self


class FunctionTool(Function):
    type: Literal["function"]

    @model_validator(mode="before")
    @classmethod
    def _is_a_function(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("type") != "function":
            raise ValueError('This server has no tools of its own. Give only those of the type "function"')
        return given


class FunctionChoice(Named):
    type: Literal["function"]


class TextFormat(Part):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    json_schema: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool | None = None


class TextOptions(Part):
    format: TextFormat | None = None
    verbosity: Verbosity = None


class ReasoningOptions(Part):
    effort: Effort = None


class ResponsesRequest(Part):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    model: str
    """team, team/agent, team@v2 or team@v2/agent."""
    input: list[InputItem] = Field(max_length=10_000, fail_fast=True)
    """Or the user's message as text."""
    instructions: str | None = None
    previous_response_id: str | None = Field(default=None, max_length=200)
    fields: dict[str, str] | None = Field(default=None, max_length=1000)
    """Values for the columns that a team's prompts name."""
    stream: bool | None = None
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    max_output_tokens: Tokens = None
    reasoning: ReasoningOptions | None = None
    text: TextOptions | None = None
    tools: Annotated[list[FunctionTool], Field(max_length=128, fail_fast=True)] | None = None
    tool_choice: FunctionChoice | Literal["none", "auto", "required"] | None = None
    parallel_tool_calls: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_others(cls, given: Any) -> Any:
        return without_others(given, _UNSUPPORTED, _IGNORED)

    @field_validator("input", mode="before", json_schema_input_type=list[InputItem] | str)
    @classmethod
    def _as_items(cls, given: Any) -> Any:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    @property
    def items(self) -> list[dict[str, Any]]:
        return [item.model_dump(exclude_none=True) for item in self.input]

    def as_chat(self, items: list[dict[str, Any]], earlier: Sequence[Message] = ()) -> ChatRequest:
        """`items` are its own, with no references left. `earlier` is the conversation before them."""
        own = self.model_dump(exclude_none=True, by_alias=True, exclude={"input", "tools"})
        said = [item for item in items if item["type"] != "reasoning"]
        asked, choice = responses.question({**own, "input": said}), self.tool_choice
        thoughts = _thoughts(items)
        for message in asked["messages"]:
            for made in message.get("tool_calls", ()):
                message |= thoughts.get(made["id"], {})
        if any(message["role"] in ("system", "developer") for message in asked["messages"]):
            earlier = [message for message in earlier if message["role"] != "system"]
        lead = 1 if self.instructions else 0
        chat = {
            **{key: asked.get(key) for key in (*_SAME, "max_tokens", "reasoning_effort", "response_format")},
            "messages": [*asked["messages"][:lead], *earlier, *asked["messages"][lead:]],
            "verbosity": self.text and self.text.verbosity,
            "tools": [_nested(tool) for tool in self.tools or ()] or None,
            "tool_choice": _nested(choice) if isinstance(choice, FunctionChoice) else choice,
        }
        try:
            return ChatRequest.model_validate(chat)
        except ValidationError as error:
            raise invalid([{**one, "loc": ("body", "input")} for one in error.errors()]) from None


def packed_reasoning(call: Call) -> str | None:
    """What a provider wants back with its tool calls, for a reasoning item's `encrypted_content`."""
    own = reasoning_of(call)
    return base64.b64encode(to_json({call.tool_calls[0]["id"]: own})).decode() if own else None


def reasoning_of(call: Call) -> Message:
    text = {"reasoning_content": call.reasoning} if call.reasoning else {}
    return text | signed_reasoning(call) if call.tool_calls else {}


def _thoughts(items: list[dict[str, Any]]) -> dict[str, Message]:
    """By the id of a tool call. What another server has encrypted is left out."""
    found = {}
    for item in items:
        with suppress(KeyError, ValueError, AttributeError):
            for made, own in from_json(base64.b64decode(item["encrypted_content"])).items():
                found[made] = {key: own[key] for key in own.keys() & {*REASONING}}
    return found


def _nested(tool: FunctionTool | FunctionChoice) -> dict[str, Any]:
    return {"type": "function", "function": tool.model_dump(exclude_none=True, exclude={"type"})}
