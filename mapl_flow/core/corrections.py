"""Making a correction: what the answer should have been, and which call of the run it is for."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, get_args

from mapl_flow.core.answers import answers_in
from mapl_flow.core.errors import InputError, suggest
from mapl_flow.core.records import Call, Correction, Labeller, Run, digest
from mapl_flow.core.redaction import Cleaner

ToolCalls = tuple[dict[str, Any], ...]

_FORM = '{"function": {"name": "refund", "arguments": {"order": 105}}}'


class UnchangedError(InputError):
    """A correction is the answer that was given."""


def correction_of(
    run: Run,
    answer: Any,
    *,
    agent: str | None = None,
    call: str | None = None,
    source: Labeller = "person",
    name: str | None = None,
) -> Correction:
    """`answer` is text, an `AIMessage`, or a message in OpenAI's form."""
    given = unplaced_correction(answer, agent=agent, call=call, source=source, name=name)
    text, made = given.text, given.tool_calls
    wrong = _named_call(run, call, agent) if call is not None else _agents_call(run, agent, made)
    offered = [own for tool in wrong.tools if (own := tool.get("function", tool).get("name"))]
    if offered and (unknown := next((tool for tool in _tools(made) if tool not in offered), None)):
        raise InputError(f'The call {wrong.address} had no tool "{unknown}". {suggest(unknown, offered)}')
    if _content(text, made) == _content(wrong.output, wrong.tool_calls):
        raise UnchangedError(f'That is what "{wrong.agent}" answered. To approve it, give it a reward.')
    correction = Correction(wrong.id, wrong.agent, text, name, tool_calls=made, source=source)
    return Cleaner().label(correction, run.team)


def unplaced_correction(
    answer: Any, *, agent: str | None, call: str | None, source: Labeller, name: str | None
) -> Correction:
    """Before it has met its run. Its `call` and `agent` are as they were given, or empty."""
    if source not in get_args(Labeller):
        raise InputError(f'A correction\'s source is "person" or "model", and not {source!r:.60}.')
    if not (call is None or (isinstance(call, str) and call)):
        raise InputError(f"A call is named by its id or its address, and not by {call!r:.60}.")
    text, made = _parts(answer)
    return Correction(call or "", agent or "", text, name, tool_calls=made, source=source)


def typed_answer(text: str | None, tool_calls: str | None) -> Any:
    """From a flag, a form or a table, where tool calls are JSON: one, a list, or a message that has them."""
    if not (tool_calls and tool_calls.strip()):
        return text or ""
    try:
        made = json.loads(tool_calls)
    except (ValueError, RecursionError):
        raise InputError(f"The tool calls are not JSON. Write each as: {_FORM}") from None
    message = made if isinstance(made, dict) and "tool_calls" in made else {"tool_calls": made}
    return message | {"content": text} if text else message


def _parts(answer: Any) -> tuple[str, ToolCalls]:
    text, made = answer, None
    if isinstance(answer, Mapping):
        text, made = answer.get("content") or "", answer.get("tool_calls")
    elif getattr(answer, "type", None) in ("ai", "AIMessageChunk"):
        text, made = str(answer.text), [*answer.tool_calls, *answer.invalid_tool_calls]
    if not isinstance(text, str) or not (text.strip() or made):
        raise InputError(f"A correction is the answer as it should have been, and not {answer!r:.60}.")
    listed = made if isinstance(made, list | tuple) else [made] if made else []
    return text, tuple(_tool_call(one, index) for index, one in enumerate(listed))


def _tool_call(given: Any, index: int) -> dict[str, Any]:
    """In OpenAI's form, from that or LangChain's."""
    function = given.get("function", given) if isinstance(given, Mapping) else None
    try:
        name = function["name"]  # type: ignore[index]
        arguments = function["args" if "args" in function else "arguments"]  # type: ignore[index, operator]
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False, default=str)
    except (TypeError, LookupError, ValueError, RecursionError):
        name = arguments = None
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise InputError(f"A tool call has a name and an object of arguments, as in {_FORM}: {given!r:.80}")
    # From its content, so that the same correction is not imported twice.
    own = str(given.get("id") or f"call_{digest([name, text, index])[:24]}")
    return {"id": own, "type": "function", "function": {"name": name, "arguments": text}}


def _tools(made: Sequence[dict[str, Any]]) -> list[str]:
    return [one["function"]["name"] for one in made]


def _content(text: str, made: Sequence[dict[str, Any]]) -> Any:
    """Without ids, the spacing and order of JSON, or the kind of line end, which forms and tables change."""
    try:
        arguments = [digest(json.loads(one["function"]["arguments"])) for one in made]
        return re.sub(r"\r\n?", "\n", text), _tools(made), arguments
    except (TypeError, ValueError):
        return None


def _named_call(run: Run, named: str, agent: str | None) -> Call:
    found = [call for call in run.calls if call.address == named]
    # A node that starts again leaves an abandoned call at the same address.
    found = [call for call in found if call.status == "ok"][-1:] or found[-1:]
    found = found or [call for call in run.calls if call.id.startswith(named.lower())]
    if len(found) > 1:
        raise InputError(f'Several calls of run {run.id[:8]} start with "{named}". Give more of the id.')
    if not found:
        addresses = [call.address for call in answers_in(run)]
        raise InputError(f'Run {run.id[:8]} has no call "{named}". {suggest(named, addresses)}')
    call = found[0]
    if call.kind != "model":
        raise InputError(
            f"The call {call.address} is a {call.kind}'s. Only a model's answer can be corrected."
        )
    if call.status != "ok":
        raise InputError(f"The call {call.address} is {call.status}, so it has no answer to correct.")
    if agent not in (None, call.agent, call.address):
        raise InputError(f'The call {call.address} was made by "{call.agent}", and not by "{agent}".')
    return call


def _agents_call(run: Run, agent: str | None, made: ToolCalls) -> Call:
    """For text, its last answer. For a tool call, the one that called that tool, or else any tool."""
    agents = list(dict.fromkeys(call.agent for call in answers_in(run)))
    if not agents:
        raise InputError(f"No agent answered in run {run.id[:8]}, so there is nothing to correct.")
    if agent is None and len(agents) > 1:
        raise InputError(f"Say whose answer this corrects, with --agent: {', '.join(agents)}.")
    if agent is not None and agent not in agents:
        if any(call.address == agent for call in run.calls):
            return _named_call(run, agent, None)
        raise InputError(f'There is no agent "{agent}". {suggest(str(agent), agents)}')
    own = answers_in(run, agent)
    calling = [call for call in own if made and call.tool_calls]
    likely = [call for call in calling if set(_tools(made)) & set(_tools(call.tool_calls))] or calling
    if len(likely) > 1:
        addresses = ", ".join(call.address for call in likely)
        raise InputError(f"Say which call this corrects, with --call: {addresses}.")
    return (likely or own)[-1]
