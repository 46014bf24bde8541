"""A call that is really made, but not quite as the app made it: with other text, or of another model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from langchain_core.outputs import ChatResult
from langchain_core.utils.function_calling import convert_to_openai_tool

from mapl_flow.core.records import LOCAL, Call
from mapl_flow.runtime.logged_dates import retold
from mapl_flow.runtime.replies import (
    ReplyGeneration,
    forced_tool,
    from_generation,
    json_object,
    response_format,
)


@dataclass(frozen=True)
class Detour:
    """`retell` is for each text of the prompt. `model` answers in place of the app's own."""

    call: Call
    retell: Callable[[str], str] = str
    model: BaseChatModel | None = None
    sampling: Mapping[str, Any] = field(default_factory=dict)

    def told(self, messages: Sequence[BaseMessage]) -> list[BaseMessage]:
        return [one.model_copy(update={"content": retold(one.content, self.retell)}) for one in messages]

    def ask(self, messages: Sequence[BaseMessage], options: Mapping[str, Any]) -> ChatResult:
        """`options` are those that the app's own model was given, with `stop` and `run_manager`."""
        assert self.model
        result = self.model._generate(self.told(messages), **self._options(options))  # noqa: SLF001
        return self._as_expected(result, options)

    async def aask(self, messages: Sequence[BaseMessage], options: Mapping[str, Any]) -> ChatResult:
        assert self.model
        result = await self.model._agenerate(self.told(messages), **self._options(options))  # noqa: SLF001
        return self._as_expected(result, options)

    def chunks(self, messages: Sequence[BaseMessage], options: Mapping[str, Any], *, is_async: bool) -> Any:
        assert self.model
        stream = self.model._astream if is_async else self.model._stream  # noqa: SLF001
        return stream(self.told(messages), **self._options(options))

    def _options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """What shapes the answer goes along. The app's sampling does not, as another model may refuse it."""
        assert self.model
        settings = self.call.settings
        tools = [tool for tool in self.call.tools if not is_providers_own(tool)]
        own = options_for(self.model, tools, settings, given)
        own["run_manager"] = given.get("run_manager")
        if model_name(self.model).startswith(LOCAL) and not getattr(self.model, "max_tokens", None):
            own["max_tokens"] = settings.get("max_tokens") or settings.get("max_completion_tokens")
        return {key: value for key, value in {**own, **self.sampling}.items() if value is not None}

    def _as_expected(self, result: ChatResult, given: Mapping[str, Any]) -> ChatResult:
        assert self.model
        first = result.generations[0]
        reply = from_generation(first)
        is_shaped = response_format(given) or response_format(self.call.settings)
        if is_shaped and (value := json_object(reply.output)) is not None:
            first.message.additional_kwargs["parsed"] = value
        reply = replace(reply, model=reply.model or model_name(self.model))
        return ChatResult(generations=[ReplyGeneration(message=first.message, reply=reply)])


def options_for(
    model: BaseChatModel, tools: Sequence[Any], settings: Mapping[str, Any], given: Mapping[str, Any]
) -> dict[str, Any]:
    """A request's stops, tools and form of answer, from any library's words into those of `model`."""
    own = {"stop": given.get("stop") or settings.get("stop")}
    choice = settings.get("tool_choice")
    if isinstance(choice, Mapping) and choice.get("type") == "allowed_tools":
        allowed = choice.get("allowed_tools", choice)
        names = set(map(_name, allowed["tools"]))
        tools, choice = [tool for tool in tools if _name(tool) in names], allowed.get("mode")
    if tools:
        kind = choice.get("type") if isinstance(choice, Mapping) else choice
        choice = forced_tool(tools, choice) or {"any": "any", "required": "any", "none": "none"}.get(
            str(kind)
        )
        schemas = [convert_to_openai_tool(tool) for tool in tools if not is_providers_own(tool)]
        own |= getattr(model.bind_tools(schemas, tool_choice=choice), "kwargs", {})
        own["tools"] = [*(own.get("tools") or ()), *filter(is_providers_own, tools)]
    if form := response_format(given) or response_format(settings):
        own["response_format"] = form
    return own


def _name(tool: Mapping[str, Any]) -> Any:
    return tool.get("function", tool).get("name")


def is_providers_own(tool: Any) -> bool:
    """Such as a web search. It has no schema, so as a function it would do nothing."""
    is_typed = isinstance(tool, Mapping) and tool.get("type") not in (None, "function", "object")
    return is_typed and "input_schema" not in tool


def model_name(model: BaseChatModel) -> str:
    names = (getattr(model, key, None) for key in ("model", "model_name", "model_id"))
    return next((name for name in names if name and isinstance(name, str)), type(model).__name__)
