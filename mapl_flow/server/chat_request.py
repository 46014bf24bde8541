"""A chat request, as far as it is taken. Nothing that is not declared here reaches a model."""

import re
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from mapl_flow.core.messages import REASONING
from mapl_flow.core.records import Message
from mapl_flow.models.agent import Agent
from mapl_flow.server.wire import ApiError

_INLINE_IMAGE = re.compile(r"data:image/[\w.+-]+;base64,[A-Za-z0-9+/=\s]+", re.ASCII)
_SETTINGS = {"temperature", "top_p", "top_k", "stop", "seed", "tools", "tool_choice"}
_NOT_LOCAL = {"frequency_penalty", "presence_penalty", "response_format", "reasoning_effort", "verbosity"}
# OpenAI has these and this server does not. Each may be sent with a value that asks for nothing.
_UNSUPPORTED: dict[str, Any] = {
    **dict.fromkeys(("logprobs", "top_logprobs", "logit_bias", "audio", "prediction", "functions")),
    "n": 1,
    "modalities": ["text"],
    "function_call": "none",
    "web_search_options": None,
}
# A request is read on the event loop, where a long list of faults would hold up all others.
FEW = Field(max_length=1000, fail_fast=True)
_IGNORED = (
    *("user", "metadata", "store", "service_tier", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
)


class Part(BaseModel):
    """Other keys are dropped. Clients send a reply back with all that it came with."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class Image(Part):
    url: str
    detail: Literal["auto", "low", "high"] | None = None

    @field_validator("url")
    @classmethod
    def inline(cls, url: str) -> str:
        # For some providers, litellm would download any other.
        if not _INLINE_IMAGE.fullmatch(url):
            raise ValueError("This server fetches no image. Send it as a data: URL, in base64")
        return url


class Content(Part):
    type: Literal["text", "image_url"]
    text: str | None = None
    image_url: Image | None = None

    @model_validator(mode="after")
    def _has_its_own(self) -> Self:
        if getattr(self, self.type) is None:
            raise ValueError(f'A part of this type needs "{self.type}"')
        return self


class Arguments(Part):
    name: str
    arguments: str


class ToolCall(Part):
    id: str
    type: Literal["function"] = "function"
    function: Arguments


class Thought(Part):
    """Reasoning that a provider has signed or encrypted, and wants back in a tool loop."""

    type: str = Field(pattern=r"^(thinking|redacted_thinking|reasoning(\.\w+)?)$")
    id: str | None = None
    index: int | None = None
    format: str | None = None
    thinking: str | None = None
    text: str | None = None
    summary: list[dict[str, str]] | str | None = None
    signature: str | None = None
    data: str | None = None
    encrypted_content: str | None = None


class ChatMessage(Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[Content], FEW] | str | None = None
    name: str | None = None
    tool_calls: Annotated[list[ToolCall], FEW] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    thinking_blocks: Annotated[list[Thought], FEW] | None = None
    reasoning_items: Annotated[list[Thought], FEW] | None = None
    reasoning_details: Annotated[list[Thought], FEW] | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError('It needs "content"')
        if (self.role == "tool") != (self.tool_call_id is not None):
            raise ValueError('A tool\'s message has a "tool_call_id", and no other does')
        if self.tool_calls and self.role != "assistant":
            raise ValueError("Only the assistant calls tools")
        return self

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "\n".join(part.text for part in self.content if part.text)
        return self.content or ""

    @property
    def has_image(self) -> bool:
        return isinstance(self.content, list) and any(part.type != "text" for part in self.content)

    @property
    def reasoning(self) -> Message:
        """Only a step of a tool loop needs it."""
        return self.model_dump(include={*REASONING}, exclude_none=True) if self.tool_calls else {}

    def plain(self) -> Message:
        """Chat templates know "system" and not "developer"."""
        own = self.model_dump(exclude={*REASONING}, exclude_none=True)
        role = "system" if self.role == "developer" else self.role
        said = {**own, "role": role, "content": own["content"] if self.has_image else self.text}
        return {key: value for key, value in said.items() if value != []}


class Named(Part):
    name: str = Field(min_length=1)


class Function(Named):
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Part):
    type: Literal["function"]
    function: Function


class ToolChoice(Part):
    type: Literal["function"]
    function: Named


class ResponseFormat(Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] | None = None


class StreamOptions(Part):
    include_usage: bool | None = None


_Penalty = Annotated[float | None, Field(ge=-2, le=2)]
Tokens = Annotated[int | None, Field(ge=1, lt=2**31)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None
Verbosity = Literal["low", "medium", "high"] | None
_Stop = Annotated[str, Field(max_length=200)]


class ChatRequest(Part):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    model: str
    """team, team/agent, team@v2 or team@v2/agent."""
    messages: list[ChatMessage] = Field(min_length=1, max_length=10_000, fail_fast=True)
    fields: dict[str, str] | None = Field(default=None, max_length=1000)
    """Values for the columns that a team's prompts name."""
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: Tokens = None
    max_tokens: Tokens = None
    max_completion_tokens: Tokens = None
    stop: Annotated[list[_Stop], Field(max_length=16)] | _Stop | None = None
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**63)
    frequency_penalty: _Penalty = None
    presence_penalty: _Penalty = None
    reasoning_effort: Effort = None
    verbosity: Verbosity = None
    response_format: ResponseFormat | None = None
    tools: Annotated[list[Tool], Field(max_length=128, fail_fast=True)] | None = None
    tool_choice: ToolChoice | Literal["none", "auto", "required"] | None = None
    parallel_tool_calls: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_others(cls, given: Any) -> Any:
        return without_others(given, _UNSUPPORTED)

    def settings_for(self, agent: Agent) -> dict[str, Any]:
        """What takes the place of the agent's own settings. None removes one."""
        given = {k: v for k, v in self.model_dump(exclude={"messages"}, exclude_none=True).items() if v != []}
        settings = {key: given[key] for key in _SETTINGS & given.keys()}
        others = {k: given[k] for k in _NOT_LOCAL & given.keys() if given[k] not in (0, {"type": "text"})}
        if most := self.max_completion_tokens or self.max_tokens:
            settings |= {"max_tokens": most, "max_completion_tokens": None}
        if self.tools:
            settings.setdefault("tool_choice", None)
        elif not agent.tools:
            settings.pop("tool_choice", None)
        if not agent.is_local:
            parallel = {"parallel_tool_calls": self.parallel_tool_calls} if self.tools else {}
            return settings | others | parallel
        for name in sorted(others):
            raise unsupported(name, f'Agent "{agent.name}" is a local model, which has no "{name}".')
        # Dividing by a smaller one overflows, which would fail every request in the batch.
        if settings.get("temperature", 1) < 1e-4:
            settings["temperature"] = 0
        return settings | ({"tools": None} if self.tool_choice == "none" else {})


def without_others(given: Any, refused: Mapping[str, Any], ignored: Collection[str] = ()) -> Any:
    if not isinstance(given, dict):
        return given
    for name, harmless in refused.items():
        if given.get(name) and given[name] != harmless:
            raise unsupported(name, f'This server does not support "{name}". Leave it out.')
    others = {*refused, *ignored, *_IGNORED}
    return {key: value for key, value in given.items() if key not in others}


def unsupported(param: str, message: str) -> ApiError:
    return ApiError(400, message, "unsupported_parameter", param=param)
