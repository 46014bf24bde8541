"""Response schemas: the data that tells transformers' parser how a family of models marks its tool calls."""

from collections.abc import Iterator, Mapping
from typing import Any

_NAME = r"(?P<name>[\w.-]+)"
_VERBATIM = {"name": "text", "args": {"strip": False}}


def _calls(opening: str, closing: str, content: str = "json", **arguments: Any) -> dict[str, Any]:
    return {
        "open_pattern": opening,
        "close_pattern": closing,
        "content": content,
        "content_args": arguments,
        "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
    }


def _tags(opening: str, closing: str, tag: str, **more: Any) -> dict[str, Any]:
    return _calls(opening, closing, "xml-inline", **{"tag_pattern": tag, "value_parser": _VERBATIM, **more})


_PARAMETERS = {
    "content_args": {
        "tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
        "value_parser": _VERBATIM,
    }
}
_KEYS_AND_VALUES = {
    "content_args": {
        "tag_pattern": r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
        "value_parser": _VERBATIM,
    }
}
_PYTHON_LIST = {
    "open_pattern": r"<\|tool_call_start\|>",
    "close_pattern": r"<\|tool_call_end\|>",
    "content": "python-call-list",
    "content_args": {},
    "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}},
    "transform_each": True,
}
_UNESCAPED_LIST = _tags(
    rf"(?:<\|tool_call_start\|>\[|, (?<=<\|tool_call_start\|>.*\), )){_NAME}\(",
    r"\)(?:\]<\|tool_call_end\|>|(?=, [\w.-]+\())",
    r"""(?P<key>[\w.-]+)=(?:(?P<kind>['"])(?P<value>.*?)(?P=kind)|(?=(?P<kind>True|False)?)(?P<value>.*?))"""
    r"(?=, [\w.-]+=|\Z)",
    value_parser={"name": "json", "args": {"string_delims": [["'", "'"]], "allow_non_json": True}},
    value_parser_by={
        "group": "kind",
        "parsers": {"'": _VERBATIM, '"': _VERBATIM, "True": {"name": "bool"}, "False": {"name": "bool"}},
    },
)

# Changes to the tool calls of TRL's schemas.
_AMENDED: dict[str, Mapping[str, Any]] = {
    # It is tried beside every other, so it must leave their calls alone.
    "qwen3_template": {"open_pattern": r"<tool_call>(?=\s*\{)"},
    # These would strip an argument of its indentation and its last newline.
    **dict.fromkeys(("qwen3_5_template", "nemotron_3_template"), _PARAMETERS),
    **dict.fromkeys(("glm4moe_template", "laguna_template"), _KEYS_AND_VALUES),
    # These would take ", print(x)" in an answer for a call, and misread a string with an apostrophe.
    "lfm2_2_5_v3_template": _PYTHON_LIST,
    "lfm2_2_5_template": _UNESCAPED_LIST,
    # A tool's name may have a hyphen.
    "gemma4_template": {"open_pattern": rf"<\|tool_call>call:{_NAME}"},
    # These models also write their calls in other ways than their templates do.
    "llama3_template": {
        "open_pattern": rf'\A\s*(?:<\|python_tag\|>)?\{{(?:"type":\s*"function",\s*)?"name":\s*"{_NAME}",'
        r'\s*"parameters":',
        "close_pattern": r"\}\s*(?:<\|eo[tm]_id\|>)?\Z",
    },
    "gptoss_template": {"open_pattern": rf"to=functions\.{_NAME}.*?<\|message\|>"},
}
# gpt-oss may name its answer's format, and may say something before a call.
CONSTRAINT = r"(?: ?<\|constrain\|>\w+)?"
_TEXTS = {
    "gptoss_template": {
        "content": {
            "open_pattern": rf"<\|channel\|>(?:final{CONSTRAINT}|commentary)<\|message\|>",
            "close": "<|end|>",
        }
    }
}

# The families that TRL has no schema for.
_MISTRAL = _calls(rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\]", r"(?=\[TOOL_CALLS\])")
_OLMO = _tags(
    rf"(?:<function_calls>|\n(?<=<function_calls>.*\)\n)){_NAME}\(",
    r"\)(?:</function_calls>|(?=\n[\w.-]+\())",
    r'(?P<key>[\w.-]+)=(?P<value>"(?:[^"\\]|\\.)*"|[\[{](?:[^\[\]{}"]|(?=["\[{])(?&value))*+[\]}]|[^,]+)',
    value_parser={"name": "json"},
)
_DEEPSEEK_4 = _tags(
    rf'(?:<｜DSML｜ ?\w*calls>\s*)?<｜DSML｜ ?invoke name="{_NAME}">',  # noqa: RUF001
    r"</｜DSML｜ ?invoke>\s*(?:</｜DSML｜ ?\w*calls>)?",  # noqa: RUF001
    r'name="(?P<key>[^"]+)" string="(?P<string>\w+)">(?P<value>.*?)</｜DSML｜ ?parameter>',  # noqa: RUF001
    value_parser_by={"group": "string", "parsers": {"false": {"name": "json"}}},
)
_MUSE = _tags(
    r"(?:<\|eom\|><\|start\|>assistant)? to=[\w.-]+<\|message\|><atem:function_calls>\s*"
    rf'<atem:invoke name="{_NAME}">',
    r"</atem:invoke>\s*</atem:function_calls>",
    r'<atem:parameter name="(?P<key>[^"]+)">(?P<value>.*?)</atem:parameter>',
)
_MUSE_TEXT = {"open_pattern": r"to=(?:user|commentary)<\|message\|>", "close": "<|eom|>"}
_INKLING = _calls(
    r"(?:<\|message_model\|>|\A|(?<=<\|message_model\|>))[\w.-]+<\|content_invoke_tool_json\|>",
    r"<\|end_message\|>",
) | {"transform": {"type": "function", "function": {"name": "{content.name}", "arguments": "{content.args}"}}}


def known_schemas() -> Iterator[Mapping[str, Any]]:
    """The fields of each. The first reads <tool_call> JSON."""
    from trl import chat_template_utils

    found = vars(chat_template_utils)
    for name in dict.fromkeys([*_AMENDED, *found]):
        fields = found[name].get("fields", {}) if isinstance(found.get(name), dict) else {}
        if "tool_calls" in fields:
            calls = {**fields["tool_calls"], **_AMENDED.get(name, {})}
            yield {**fields, **_TEXTS.get(name, {}), "tool_calls": calls}
    yield from ({"tool_calls": calls} for calls in (_MISTRAL, _OLMO, _DEEPSEEK_4, _INKLING))
    yield {"tool_calls": _MUSE, "content": _MUSE_TEXT}
