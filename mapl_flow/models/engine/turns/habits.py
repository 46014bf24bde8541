"""What a chat template can do, found by having it write short chats and reading them back.

Neither a model's name nor its template's exact text would tell, as people edit templates.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from mapl_flow.core.errors import CallError
from mapl_flow.core.records import Message
from mapl_flow.models.engine.turns.reading import read
from mapl_flow.models.engine.turns.schemas import CONSTRAINT, known_schemas
from mapl_flow.models.engine.turns.template import QUESTION, THINK, THOUGHTS, Template, Tools

_ANSWER: Message = {"role": "assistant", "content": "zAnswerz"}
_THOUGHT = {"reasoning_content": "zThoughtz"}
_NEXT: Message = {"role": "user", "content": "zNextz"}
_RULES = [{"role": "system", "content": text} for text in ("zRulez", "zMorez")]
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOLS = [
    {"type": "function", "function": {"name": "look", "description": "zToolz", "parameters": _PARAMETERS}}
]
_CALLS = [
    {"id": f"call_{i}", "type": "function", "function": {"name": "look", "arguments": {"key": value}}}
    for i, value in enumerate(["zOnez", "zTwoz's\nz"])
]
_CALL: Message = {"role": "assistant", "content": "", "tool_calls": _CALLS[:1]}
_RESULT: Message = {"role": "tool", "tool_call_id": "call_0", "content": "zNextz"}


def for_text(template: Template, source: str, special: Sequence[str], own: Mapping[str, Any]) -> Template:
    """With its habits in a chat with no tools. `own` are the fields of the model's own response schema."""
    if not _shows(template, [QUESTION]):
        in_parts = replace(template, takes_parts=True)
        template = in_parts if _shows(in_parts, [QUESTION]) else template
    if not _shows(template, [_RULES[0], QUESTION]):
        template = replace(template, system="never")
    elif not _shows(template, [_RULES[0], QUESTION, _ANSWER, _RULES[1], _NEXT]):
        template = replace(template, system="first")
    template = _with_ending(template, special)
    template = replace(template, thought=next((tags for tags in THOUGHTS if tags[1].strip() in source), None))
    lead, found, trail = _written(template, _ANSWER).partition(_ANSWER["content"])
    lead = "" if not found or THINK[1].strip() in lead else lead
    if not template.thought:
        template = replace(template, thought=_thought_in(template, lead))
    fields = {
        "think": {"open_pattern": r"\A\s*<think>", "close": "</think>"},
        "content": {"close_pattern": f"{_mark(lead, start=True)}|{_mark(trail, start=False)}"},
    }
    if template.thought and template.thought != THINK:
        fields["reasoning_content"] = {
            "open": template.thought[0].strip(),
            "close": template.thought[1].strip(),
        }
    template = replace(template, fields=fields)
    by_its_own = _with_schema(template, own)
    return by_its_own if own and _reads(by_its_own, [_ANSWER, _ANSWER | _THOUGHT]) else template


def for_tools(template: Template, own: Mapping[str, Any]) -> Template:
    """In the model's own form if the template writes that and a schema reads it, and otherwise as text."""
    tagged, *others = known_schemas()
    # Many a model writes these, whatever its template says.
    template = replace(template, fields={**template.fields, "tagged_calls": tagged["tool_calls"]})
    forms = (replace(template, arguments=form, lists_tools=True) for form in ("object", "string"))
    native = next((one for one in forms if _shows(one, [QUESTION, _CALL, _RESULT], "zOnez")), None)
    if not native:
        return template
    ending = _ending(native, _CALL, _RESULT, "zOnez", native.stops) or native.endings[0]
    native = replace(native, endings=(native.endings[0], ending))
    if not _shows(native, [QUESTION], "zToolz"):
        native = replace(native, lists_tools=False)
    if not _shows(native, [QUESTION, _CALL | _THOUGHT | {"content": "zAnswerz"}], "zOnez", only=True):
        native = replace(native, says_it_all=False)
    both = _CALL | {"tool_calls": _CALLS}
    if "zTwoz" not in _written(native, both, _TOOLS):
        native = replace(native, parallel_calls=False)
    answers = [_CALL, _ANSWER, _CALL | _THOUGHT, *[both] * native.parallel_calls]
    texts = [_written(native, answer, _TOOLS) for answer in answers]
    candidates = (_with_schema(native, fields) for fields in (own, *others))
    return next((one for one in candidates if _reads(one, answers, _TOOLS, texts)), template)


def _with_schema(template: Template, schema: Mapping[str, Any]) -> Template:
    """A leading <think> is read in one way for all. TRL takes a thought that was cut off for the answer."""
    fields = dict(template.fields)
    for name, one in schema.items():
        if "</think>" in str(one):
            continue
        if "open" in one or "open_pattern" in one:
            fields["reasoning_content" if name == "thinking" else name] = one
        elif closing := one.get("close_pattern"):
            # Only at the end, so that an answer may quote it.
            closings = rf"{fields['content'].get('close_pattern')}|(?:{closing})(?<=\S\s*)\Z"
            fields["content"] = {"close_pattern": closings}
    return replace(template, fields=fields)


def _with_ending(template: Template, special: Sequence[str]) -> Template:
    """A model stops at the token that ends its turn, even if its config leaves that out."""
    ending = _ending(template, _ANSWER, _NEXT, "zAnswerz", template.stops)
    if not ending and (ending := _ending(template, _ANSWER, _NEXT, "zAnswerz", special)):
        template = replace(template, stops=(*template.stops, ending))
    ending = ending or "".join(template.stops[:1])
    return replace(template, endings=(ending, ending))


def _ending(template: Template, answer: Message, then: Message, word: str, tokens: Sequence[str]) -> str:
    """The first of `tokens` after `word` in an answer, or else on the way to the next message."""
    with suppress(CallError):
        for chat in ([answer], [answer, then]):
            text = template.after_question(chat, _TOOLS * bool(template.arguments), {})
            text = text.partition("zNextz")[0].partition(word)[2]
            if found := [token for token in tokens if token in text]:
                return min(found, key=text.index)
    return ""


def _thought_in(template: Template, lead: str) -> tuple[str, str] | None:
    with suppress(CallError):
        text = template.after_question([_ANSWER | _THOUGHT], (), {}).removeprefix(template.prompt((), {}))
        if (found := re.match("(.+)zThoughtz(.+)zAnswerz", text, re.DOTALL)) and found[1].strip():
            return found[1], found[2].removesuffix(lead) or found[2]
    return None


def _mark(text: str, *, start: bool) -> str:
    """A pattern for what a template writes before or after the text of an answer."""
    if not text.isspace():
        return re.escape(text).replace(r"<\|message\|>", rf"{CONSTRAINT}<\|message\|>") or "(?!)"
    return rf"\A{re.escape(text)}" if start else rf"{re.escape(text)}\Z"


def _shows(template: Template, messages: Sequence[Message], word: str = "", *, only: bool = False) -> bool:
    """Whether a prompt has `word`, and the text of each message. With `word`, the chat has tools."""
    with suppress(CallError):
        text = template.render(messages, _TOOLS * bool(word), {}, tokenize=False, add_generation_prompt=True)
        texts = [] if only else [message["content"] for message in messages]
        return all(one in text for one in [word, *texts])
    return False


def _written(template: Template, answer: Message, tools: Tools = ()) -> str:
    """As the parser would be given it: after any open tag, and up to its stop token."""
    with suppress(CallError):
        prompt = template.prompt(tools, {})
        text = template.opening(prompt) + template.turn(prompt, answer, tools, {}, finished=True)
        return min((text.partition(stop)[0] for stop in template.stops), key=len, default=text)
    return ""


def _reads(
    template: Template, answers: Sequence[Message], tools: Tools = (), texts: Sequence[str] = ()
) -> bool:
    for answer, text in zip(answers, texts or [_written(template, one) for one in answers], strict=True):
        said = read(text, template.fields, tools, finished=True)
        calls = [tuple(call["function"].values()) for call in answer.get("tool_calls", ())]
        thought = "zThoughtz" * ("zThoughtz" in text)
        if (said.output, said.reasoning or "", said.calls) != (answer["content"], thought, calls):
            return False
    return True
