"""Messages and tools in OpenAI's form, from its older and looser kin, ShareGPT's and providers' own."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mapl_flow.core.records import Message
from mapl_flow.data.readers.json_values import as_text, is_missing
from mapl_flow.data.readers.skipped import BadRowError
from mapl_flow.runtime.clients.forms.any_form import plain_messages
from mapl_flow.runtime.replies import tool_call

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("function", "observation", "tool_response", "ipython"), "tool"),
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "ai", "model", "function_call"), "assistant"),
}
_OF_A_TOOL = ("name", "description", "input_schema", "strict")
_REASONING = "reasoning_content"
_BLOCKS = ("tool_use", "tool_result", "redacted_thinking", "input_image")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")


@dataclass(frozen=True)
class Said:
    """A message, and what the file says beside it. `learned` is false for a weight of 0."""

    message: Message
    learned: bool = True
    reasoning: str | None = None
    # The message as the file has it.
    given: Mapping[str, Any] = field(default_factory=dict, compare=False)

    @property
    def role(self) -> str:
        return str(self.message["role"])

    @property
    def with_reasoning(self) -> Message:
        return self.message | {_REASONING: self.reasoning} if self.reasoning else self.message


def decoded(value: Any) -> Any:
    """Tables and data sets often hold a list or an object as JSON text."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return json.loads(value)
        except ValueError:
            pass
    return value


def read_messages(listed: Any) -> list[Said]:
    """Every tool call gets an id, and every tool's result the id of the call that it answers."""
    if not isinstance(listed := decoded(listed), list):
        raise BadRowError("its messages are not a list")
    chat: list[Said] = []
    waiting: list[dict[str, Any]] = []
    for index, said in enumerate(
        _with_a_result_each(_with_calls_together(map(_read_message, _plain(listed))))
    ):
        if said.role == "assistant":
            waiting = list(said.message.get("tool_calls", ()))
            for position, made in enumerate(waiting):
                made["id"] = made["id"] or f"call_{index}_{position}"
        elif said.role == "tool" and (asked := take_answered(waiting, said.message)):
            said.message["tool_call_id"] = asked["id"]
        chat.append(said)
    return chat


def _plain(listed: list[Any]) -> list[Any]:
    items = [decoded(item) for item in listed]
    if not any(map(is_providers, items)):
        return items
    try:
        return plain_messages(items)
    except (LookupError, TypeError, ValueError, AttributeError):
        raise BadRowError("one of its items or content blocks lacks a field") from None


def is_providers(item: Any) -> bool:
    """Whether it is an item of OpenAI's Responses API, or has blocks that only a provider's own form has."""
    if not isinstance(item, dict):
        return False
    if not item.keys() & {"role", "from"}:
        return str(item.get("type")).endswith(("_call", "_call_output", "reasoning"))
    parts = item["content"] if _is_parts(item.get("content")) else ()
    return any(part["type"].endswith(_BLOCKS) or "source" in part for part in parts)


def _with_calls_together(chat: Iterable[Said]) -> list[Said]:
    """ShareGPT gives each of several calls a turn of its own, and then their results."""
    joined: list[Said] = []
    for said in chat:
        earlier = (
            joined[-1].message.get("tool_calls") if joined and joined[-1].learned == said.learned else None
        )
        if earlier and "tool_calls" in said.message and not said.message["content"]:
            earlier += said.message["tool_calls"]
        else:
            joined.append(said)
    return joined


def _with_a_result_each(chat: list[Said]) -> Iterator[Said]:
    """ShareGPT answers several tool calls with one message, which lists their results."""
    for index, said in enumerate(chat):
        calls = chat[index - 1].message.get("tool_calls", ()) if index else ()
        is_only = said.role == "tool" and all(after.role != "tool" for after in chat[index + 1 : index + 2])
        results = decoded(said.message["content"]) if is_only and "tool_call_id" not in said.message else None
        if isinstance(results, list) and len(results) == len(calls) > 1:
            yield from (_read_message({"role": "tool", "content": result}) for result in results)
        else:
            yield said


def take_answered(waiting: list[dict[str, Any]], result: Message) -> dict[str, Any] | None:
    """Remove the tool call that a result answers: the one with its id, or its name, or else the first."""
    if not waiting:
        return None
    own_id, name = result.get("tool_call_id"), result.get("name")
    asked = max(waiting, key=lambda made: (made["id"] == own_id, made["function"]["name"] == name))
    waiting.remove(asked)
    return asked


def _read_message(given: Any) -> Said:
    speaker = given.get("role") or given.get("from") if isinstance(given, dict) else None
    if not isinstance(speaker, str):
        raise BadRowError('a message has no "role" or "from"')
    if not (role := _ROLES.get(speaker.strip().lower())):
        raise BadRowError(f'a message has the unknown role "{speaker:.20}"')
    content = given.get("content", given.get("value"))
    requests = [*_listed(given.get("tool_calls")), *_listed(given.get("function_call"))]
    reasoning = given.get("reasoning_content") or given.get("reasoning") or given.get("thinking")
    if speaker == "function_call":
        content, requests = "", _listed(content)
    elif _is_parts(content):
        requests += [decoded(_held(part)) for part in content if part["type"] == "tool_call"]
        thoughts = [_held(part) for part in content if part["type"] in ("reasoning", "thinking")]
        reasoning = reasoning or "\n".join(map(str, thoughts))
        content = _content(
            [p for p in content if p["type"] not in ("tool_call", "reasoning", "thinking")], role
        )
    elif is_missing(content) or (content == [] and role != "tool"):
        content = given.get("refusal") or ""
        if not (content or requests or role == "tool"):
            raise BadRowError("a message has no content")
    if not (isinstance(content, str) or _is_parts(content)):
        if role != "tool" and isinstance(content, list | dict):
            raise BadRowError("a message's content is neither text nor a list of parts")
        content = as_text(content)

    message: Message = {"role": role, "content": content}
    message |= {key: str(given[key]) for key in ("name", "tool_call_id") if given.get(key)}
    if requests:
        message["tool_calls"] = [_tool_call(request) for request in requests]
    learned = given.get("weight", given.get("loss_weight")) not in (0, "0")
    return Said(message, learned, reasoning if reasoning and isinstance(reasoning, str) else None, given)


def _listed(value: Any) -> list[Any]:
    value = decoded(value)
    return [decoded(item) for item in value] if isinstance(value, list) else [value] if value else []


def _is_parts(content: Any) -> bool:
    parts = content if isinstance(content, list) else []
    return bool(parts) and all(isinstance(part, dict) and isinstance(part.get("type"), str) for part in parts)


def _held(part: dict[str, Any]) -> Any:
    return next((part[key] for key in ("text", "value", part["type"]) if key in part), None)


def _content(parts: list[dict[str, Any]], role: str) -> Any:
    """Parts that are all text become one text, as they do in a recorded call."""
    texts = [_held(part) if part["type"] in _TEXT_PARTS else None for part in parts]
    if all(isinstance(text, str) for text in texts):
        return "\n".join(map(str, texts))
    if role == "assistant":
        raise BadRowError("an answer has a part that is not text")
    if role == "tool":
        return as_text(parts)
    return [
        {"type": "text", "text": t} if isinstance(t, str) else p for p, t in zip(parts, texts, strict=True)
    ]


def _tool_call(request: Any) -> dict[str, Any]:
    function = request.get("function", request) if isinstance(request, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise BadRowError('a tool call is not JSON with a "name"')
    arguments: Any = next(
        (function[k] for k in ("arguments", "args", "parameters") if function.get(k) is not None), {}
    )
    if isinstance(arguments, str) and arguments.startswith('"{'):
        arguments = _encoded_once(arguments)
    return tool_call(str(request.get("id") or ""), function["name"], arguments)


def _encoded_once(arguments: str) -> str:
    try:
        return str(json.loads(arguments))
    except ValueError:
        return arguments


def read_tools(given: Any) -> tuple[dict[str, Any], ...]:
    schemas = _listed(given)
    if not all(isinstance(schema, dict) for schema in schemas):
        raise BadRowError("its tools are not a list of JSON schemas")
    return tuple(map(_tool, schemas))


def _tool(schema: dict[str, Any]) -> dict[str, Any]:
    if "input_schema" in schema:
        schema = {"parameters" if k == "input_schema" else k: v for k, v in schema.items() if k in _OF_A_TOOL}
    if "function" in schema or schema.get("type", "function") != "function":
        return schema
    return {"type": "function", "function": {key: value for key, value in schema.items() if key != "type"}}


def with_turn_reasoning(prompt: Sequence[Message]) -> tuple[Message, ...]:
    """A model is shown its own reasoning only from the steps since the user's last message."""
    turn = next((i for i in reversed(range(len(prompt))) if prompt[i]["role"] == "user"), 0)
    earlier = (
        {key: value for key, value in one.items() if key != _REASONING} if _REASONING in one else one
        for one in prompt[:turn]
    )
    return (*earlier, *prompt[turn:])


def text_of(message: Message) -> str:
    content = message["content"]
    if isinstance(content, str):
        return content
    return "\n".join(str(part.get("text", f"[{part['type']}]")) for part in content)
