"""What a request to /v1/responses names and does not send: an earlier reply, or an item of one."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

from mapl_flow.core.errors import MaplFlowError
from mapl_flow.core.records import MIXED, RESPONSE_ID, Call, Message, Run
from mapl_flow.core.redaction import redact_of
from mapl_flow.core.team_redaction import REDACTED
from mapl_flow.runtime.clients.forms import responses
from mapl_flow.runtime.revisions.revision import Revision
from mapl_flow.server.answering import team_reply_id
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


def with_earlier_turns(request: ResponsesRequest, served: Served) -> tuple[ChatRequest, str]:
    """They are read from the runs, as the server keeps no conversation.

    With the thread that it goes on with. A conversation that began with none has its first run's id for one.
    """
    parts = cache(partial(_parts, served.store, served.parse(request.model).team))
    items = [one for item in request.items for one in _resolved(item, parts)]
    if not (previous := request.previous_response_id):
        return request.as_chat(items), ""
    if not (found := RESPONSE_ID.fullmatch(previous)):
        raise _not_found(previous, _PREVIOUS)
    run, call = _reply(parts(found[1], _PREVIOUS), found[2], _PREVIOUS)
    return request.as_chat(items, _conversation(run, call, served)), run.thread or run.id


def _parts(store: Store, team: str, run_id: str, param: str) -> list[Run]:
    """The run, or the parts of a joined one. What waits on disk serves while the database is down."""
    try:
        parts = [store.run(run_id)]
    except UnknownRunError:
        raise _not_found(run_id, param) from None
    except MaplFlowError:
        if not (parts := [run for run in store.writer.waiting_runs(run_id) if run.calls]):
            raise
    if (parts[0].team, parts[0].origin) != (team, "live"):
        raise _not_found(run_id, param)
    if REDACTED in parts[0].tags or redact_of(parts[0].team):
        raise unsupported(param, f"That reply is stored only in redacted form. {_SEND_THEM}")
    return parts


def _resolved(item: dict[str, Any], parts: Callable[[str, str], list[Run]]) -> list[dict[str, Any]]:
    if item["type"] != "item_reference":
        return [item]
    if not (found := _ITEM_ID.fullmatch(item["id"])):
        raise _not_found(item["id"], "input")
    kind, run_id, reply_id, number = found.groups()
    run, call = _reply(parts(run_id, "input"), reply_id, "input")
    if kind == "rs":
        return [{"type": "reasoning", "encrypted_content": packed_reasoning(call) or ""}] if call else []
    if kind == "msg":
        return [{"type": "message", "role": "assistant", "content": (call or run).output}]
    if not call or int(number) >= len(call.tool_calls):
        raise _not_found(item["id"], "input")
    said = {"role": "assistant", "content": "", "tool_calls": [call.tool_calls[int(number)]]}
    return responses.request_for([said])["input"]  # type: ignore[no-any-return]


def _reply(parts: list[Run], reply_id: str, param: str) -> tuple[Run, Call | None]:
    """An agent's reply is a call. A team's is a part, until another is joined to it."""
    replies: list[tuple[Run, Call | None]] = [
        *((part, None) for part in parts if part.start and team_reply_id(part).startswith(reply_id)),
        *((part, call) for part in parts for call in part.calls if call.id.startswith(reply_id)),
    ]
    if ended := [(run, call) for run, call in replies if (call or run).status == "ok"]:
        return ended[0]
    if replies or all(part.start for part in parts):
        raise _not_found(parts[0].id, param)
    raise unsupported(param, f"A joined run does not keep each reply of a team. {_SEND_THEM}")


def _conversation(run: Run, call: Call | None, served: Served) -> list[Message]:
    lead = [{"role": "system", "content": m["content"]} for m in run.task.messages if m["role"] == "system"]
    if not call:
        turns = [m for m in run.task.messages if m["role"] != "system"]
        return [*lead, *turns, {"role": "user", "content": run.input}, _said(run.output)]
    sent, own = call.messages, served.teams[run.team].agents.get(call.agent)
    # The version that answers next adds its own examples.
    if call.version:
        version = call.version if run.version == MIXED else run.version
        settings = served.team(ModelName(run.team, version, None)).settings.get(call.agent)
        sent = Revision(version, settings).undone(sent) if settings else sent
    # A joined run's task is that of its first request alone.
    if len(run.calls) > 1:
        lead = list(_given_system(sent, own.system if own else None))
    return [*lead, *(m for m in sent if m["role"] != "system"), _said(call.output, call)]


def _given_system(sent: Sequence[Message], own: str | None) -> Iterator[Message]:
    """Without the agent's `own`, as whoever answers next adds theirs."""
    for message in sent:
        if message["role"] == "system" and (text := message["content"]) != own:
            yield {
                **message,
                "content": text.removeprefix(f"{own}\n\n") if own and isinstance(text, str) else text,
            }


def _said(text: str, call: Call | None = None) -> Message:
    more = {"tool_calls": list(call.tool_calls), **reasoning_of(call)} if call else {}
    return {"role": "assistant", "content": text, **more}


def _not_found(name: str, param: str) -> ApiError:
    code = "previous_response_not_found" if param != "input" else "item_not_found"
    return ApiError(404, f'This team has no finished reply "{name:.80}". {_SEND_THEM}', code, param=param)
