"""What a request to /v1/responses names and does not send: an earlier reply, or an item of one."""

import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from mapl_flow.core.errors import MaplFlowError
from mapl_flow.core.records import RESPONSE_ID, Call, Message, Run
from mapl_flow.core.redaction import redact_of
from mapl_flow.core.team_redaction import REDACTED
from mapl_flow.runtime.clients.forms import responses
from mapl_flow.runtime.revisions.revision import Revision
from mapl_flow.server.chat_request import ChatRequest, unsupported
from mapl_flow.server.responses_request import ResponsesRequest, packed_reasoning, reasoning_of
from mapl_flow.server.served import ModelName, Served
from mapl_flow.server.wire import ApiError
from mapl_flow.store import Store
from mapl_flow.store.run_rows import UnknownRunError

_PREVIOUS = "previous_response_id"
_ITEM_ID = re.compile(r"(msg|fc|rs)_([0-9a-f]{32})_([0-9a-f]{12})_([0-9]{1,4})")
_SEND_THEM = 'Send the earlier turns in "input".'


def refers_back(request: ResponsesRequest) -> bool:
    return bool(request.previous_response_id) or any(item.type == "item_reference" for item in request.input)


def with_earlier_turns(request: ResponsesRequest, served: Served) -> ChatRequest:
    """They are read from the runs, as the server keeps no conversation."""
    parts = cache(partial(_parts, served.store))
    items = [one for item in request.items for one in _resolved(item, parts)]
    if not (previous := request.previous_response_id):
        return request.as_chat(items)
    if not (found := RESPONSE_ID.fullmatch(previous)):
        raise _not_found(previous, _PREVIOUS)
    return request.as_chat(items, _conversation(parts(found[1], _PREVIOUS), found[2], served))


def _parts(store: Store, run_id: str, param: str) -> list[Run]:
    """The run, or the parts of a joined one. What waits on disk serves while the database is down."""
    try:
        parts = [store.run(run_id)]
    except UnknownRunError:
        raise _not_found(run_id, param) from None
    except MaplFlowError:
        if not (parts := [run for run in store.writer.waiting_runs(run_id) if run.calls]):
            raise
    if REDACTED in parts[0].tags or redact_of(parts[0].team):
        raise unsupported(param, f"That reply is stored only in redacted form. {_SEND_THEM}")
    return parts


def _resolved(item: dict[str, Any], parts: Callable[[str, str], list[Run]]) -> list[dict[str, Any]]:
    if item["type"] != "item_reference":
        return [item]
    if not (found := _ITEM_ID.fullmatch(item["id"])):
        raise _not_found(item["id"], "input")
    kind, run_id, call_id, number = found.groups()
    run, *_ = own = parts(run_id, "input")
    call = _call_in(own, call_id)
    if kind == "rs":
        return [{"type": "reasoning", "encrypted_content": packed_reasoning(call) or ""}] if call else []
    if kind == "msg" and (call or run.start):
        return [{"type": "message", "role": "assistant", "content": call.output if call else run.output}]
    if not call or int(number) >= len(call.tool_calls):
        raise _not_found(item["id"], "input")
    said = {"role": "assistant", "content": "", "tool_calls": [call.tool_calls[int(number)]]}
    return responses.request_for([said])["input"]  # type: ignore[no-any-return]


def _call_in(parts: list[Run], start: str) -> Call | None:
    """Only a reply of one agent is a call."""
    return next((call for part in parts for call in part.calls if call.id.startswith(start)), None)


def _conversation(parts: list[Run], call_id: str, served: Served) -> list[Message]:
    run, call = parts[0], _call_in(parts, call_id)
    if (call or run).status != "ok":
        raise _not_found(run.id, _PREVIOUS)
    lead = [{"role": "system", "content": m["content"]} for m in run.task.messages if m["role"] == "system"]
    if not call:
        if not run.start or len(parts) > 1:
            raise unsupported(_PREVIOUS, f"A joined run does not keep each reply of a team. {_SEND_THEM}")
        turns = [m for m in run.task.messages if m["role"] != "system"]
        return [*lead, *turns, {"role": "user", "content": run.input}, _said(run.output)]
    sent = call.messages
    # The version that answers next adds its own examples.
    if call.version and run.team in served.teams:
        settings = served.team(ModelName(run.team, run.version, None)).settings.get(call.agent)
        sent = Revision(run.version, settings).undone(sent) if settings else sent
    turns = [m for m in sent if m["role"] != "system"]
    return [
        *(lead if len({c.agent for part in parts for c in part.calls}) == 1 else ()),
        *turns,
        _said(call.output, call),
    ]


def _said(text: str, call: Call | None = None) -> Message:
    more = {"tool_calls": list(call.tool_calls), **reasoning_of(call)} if call else {}
    return {"role": "assistant", "content": text, **more}


def _not_found(name: str, param: str) -> ApiError:
    code = "previous_response_not_found" if param != "input" else "item_not_found"
    return ApiError(404, f'There is no finished reply "{name:.80}". {_SEND_THEM}', code, param=param)
