"""Tool calls and tools' schemas in OpenAI's form, from any provider's."""

import ast
import json
from typing import Any

from mapl_flow.data.importers.traces.attributes import (
    UnreadableError,
    call_label,
    decoded,
    first,
    label,
    literal,
    mapping,
    python_value,
    sequence,
)
from mapl_flow.runtime.replies import tool_call

_PARAMETERS = ("parameters", "parameters_json_schema", "parametersJsonSchema", "input_schema", "inputSchema")
_GEMINI_TYPES = ("OBJECT", "ARRAY", "STRING", "NUMBER", "INTEGER", "BOOLEAN", "NULL")


def call_of(value: Any) -> dict[str, Any]:
    raw = mapping(value)
    raw = mapping(raw.get("tool_call", raw))
    function = mapping(raw.get("function", raw))
    if not (name := label(first(function, "name", "toolName"))):
        raise UnreadableError("have a tool call with no name")
    arguments = arguments_of(first(function, "arguments", "args", "input"))
    return tool_call(call_label(first(raw, "call_id", "id", "toolUseId", "toolCallId")), name, arguments)


def arguments_of(value: Any) -> Any:
    """An object, or the text of one encoded once. Text that is no object is what the model wrote."""
    if not isinstance(value, str):
        return {} if value is None else value
    try:
        inner = json.loads(value)
    except ValueError:
        return literal(value)
    return arguments_of(inner) if isinstance(inner, str) and isinstance(decoded(inner), dict) else value


def call_in_repr(text: str) -> dict[str, Any] | None:
    """An instrument for OpenAI's agents logs each tool call as a text part that holds its `repr`."""
    tree = python_value(text) if text.startswith("ResponseFunctionToolCall(") else None
    if not isinstance(tree, ast.Call):
        return None
    return call_of(
        {word.arg: word.value.value for word in tree.keywords if isinstance(word.value, ast.Constant)}
    )


def tools_of(value: Any) -> tuple[dict[str, Any], ...]:
    tools: list[dict[str, Any]] = []
    for raw in map(mapping, sequence(value)):
        declared = first(raw, "function_declarations", "functionDeclarations")
        tools += map(_tool, [raw] if declared is None else map(mapping, sequence(declared)))
    return tuple(tools)


def _tool(raw: dict[str, Any]) -> dict[str, Any]:
    function = mapping(first(raw, "function", "toolSpec") or raw)
    if not (name := label(function.get("name"))):
        # A provider's own tool, such as its web search.
        return raw
    schema = mapping(first(function, *_PARAMETERS))
    fields = {
        "name": name,
        "description": function.get("description"),
        "parameters": _with_json_types(schema.get("json", schema)) or {"type": "object", "properties": {}},
        "strict": function.get("strict"),
    }
    return {
        "type": "function",
        "function": {key: value for key, value in fields.items() if value is not None},
    }


def _with_json_types(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_with_json_types(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: value.lower() if key == "type" and value in _GEMINI_TYPES else _with_json_types(value)
        for key, value in schema.items()
    }
