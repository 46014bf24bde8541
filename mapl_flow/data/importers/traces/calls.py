"""The calls of a trace, each after the calls that led to it."""

import heapq
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from typing import Any

from mapl_flow.core.messages import plain_ending
from mapl_flow.core.records import Call, digest
from mapl_flow.data.importers.chat_messages import with_turn_reasoning
from mapl_flow.data.importers.traces.attributes import decoded
from mapl_flow.data.importers.traces.call_ids import with_call_ids
from mapl_flow.data.importers.traces.messages import result_text, text_in
from mapl_flow.data.importers.traces.spans import moment
from mapl_flow.data.importers.traces.tool_calls import arguments_of
from mapl_flow.data.importers.traces.tree import Node
from mapl_flow.runtime.replies import split_reasoning, tool_call

Ids = tuple[str, ...]

# Vertex AI logs the number of a reason.
_FINISH_REASONS = {
    **dict.fromkeys(("end_turn", "stop_sequence", "completed", "complete", "eos", "eos_token", "1"), "stop"),
    "2": "length",
    **dict.fromkeys(("tool_call", "tool_use", "function_call"), "tool_calls"),
}


@dataclass(frozen=True, eq=False)
class _Request:
    """A tool call that a model asked for."""

    asker: Call
    made: dict[str, Any]


def calls_of(top: Node, run_id: str, team: str) -> dict[Node, Call]:
    """In the order in which they started, and parents first even if two machines' clocks disagree."""
    walk = _Walk(top, run_id, team)
    walk.visit(top, ())
    starts: dict[str, int] = {}
    for node, call in walk.calls.items():
        starts[call.id] = max([node.span.start, *(starts[parent] for parent in call.parents)])
    ordered: dict[Node, Call] = {}
    seen: Counter[str] = Counter()
    for node, call in sorted(walk.calls.items(), key=lambda pair: starts[pair[1].id]):
        site = f"{call.agent}#0/{call.tool}#" if call.kind == "tool" else f"{call.agent}#0:"
        ordered[node] = replace(call, address=f"{site}{seen[site]}")
        seen[site] += 1
    return ordered


class _Walk:
    """A branch follows the branches beside it that had ended when it began, and no others."""

    def __init__(self, top: Node, run_id: str, team: str) -> None:
        self.calls: dict[Node, Call] = {}
        self._run_id, self._team = run_id, team
        self._asked: dict[str, dict[str, Any]] = {}
        self._unanswered: dict[str, list[_Request]] = defaultdict(list)
        # When the last call within each node ended. A wrapper's own end may come much later.
        self._ends: dict[Node, int] = {}
        for node in reversed(top.below()):
            ends = [self._ends[child] for child in node.children if child in self._ends]
            if ends or node.is_call:
                self._ends[node] = max(ends + [node.span.end] * node.is_call)

    def visit(self, node: Node, entry: Ids) -> Ids:
        """`entry` is the calls that lead into the node. Returns those that lead out of it."""
        if not node.is_call:
            return self._branches(node, entry)
        is_tool = node.reading.kind == "tool"
        call = self.calls[node] = self._tool_call(node, entry) if is_tool else self._model_call(node, entry)
        passed = [one for one in entry if one not in call.parents]
        inner = self._branches(node, (call.id,))
        return tuple(dict.fromkeys([*passed, *[call.id] * is_tool, *inner]))

    def _branches(self, node: Node, entry: Ids) -> Ids:
        tips = dict.fromkeys(entry)
        running: list[tuple[int, int, Ids, Ids]] = []

        def finish(until: float) -> None:
            while running and running[0][0] <= until:
                _, _, before, after = heapq.heappop(running)
                for one in set(before) - set(after):
                    tips.pop(one, None)
                tips.update(dict.fromkeys(one for one in after if one not in before))

        for index, child in enumerate(child for child in node.children if child in self._ends):
            finish(child.span.start)
            before = tuple(tips)
            heapq.heappush(running, (self._ends[child], index, before, self.visit(child, before)))
        finish(float("inf"))
        return tuple(tips)

    def _started(self, node: Node, parents: Ids) -> Call:
        span = node.span
        return Call(
            digest([self._run_id, span.id]),
            node.agent or self._team,
            "",
            parents=parents,
            status="failed" if span.error else "ok",
            error=span.error,
            started_at=moment(span.start),
            latency=(span.end - span.start) / 1e9,
        )

    def _model_call(self, node: Node, entry: Ids) -> Call:
        exchange = node.exchange
        *messages, answer = with_call_ids(
            [*exchange.messages, exchange.answer or {"role": "assistant", "content": ""}], self._asked
        )
        reasoning, output = split_reasoning(text_in(answer))
        requests = tuple(answer.get("tool_calls", ()))
        call = replace(
            self._started(node, entry),
            messages=with_turn_reasoning(messages),
            tools=exchange.tools,
            settings=exchange.settings,
            model=exchange.model,
            output=output,
            reasoning=answer.get("reasoning_content") or reasoning,
            tool_calls=requests,
            finish_reason=_finish_reason(exchange.finish_reason, bool(requests)),
            input_tokens=exchange.input_tokens,
            output_tokens=exchange.output_tokens,
            cost=exchange.cost,
            latency=_model_time(node) / 1e9,
        )
        for made in requests:
            self._asked[made["id"]] = made
            self._unanswered[made["function"]["name"]].append(_Request(call, made))
        return call

    def _tool_call(self, node: Node, entry: Ids) -> Call:
        reading, call = node.reading, self._started(node, entry)
        name = reading.tool or node.span.name or "tool"
        if reading.target:
            name = f"transfer_to_{reading.target.lower().replace(' ', '_')}"
        made = tool_call(reading.tool_call_id, name, arguments_of(reading.input))
        if request := self._request_for(call, made):
            self._unanswered[name].remove(request)
            logged = isinstance(decoded(made["function"]["arguments"]), dict) and reading.input is not None
            made = made | {"id": request.made["id"]} if logged else request.made
            call = replace(call, agent=request.asker.agent, parents=(request.asker.id,))
        return replace(call, kind="tool", tool_calls=(made,), output=result_text(reading.output))

    def _request_for(self, call: Call, made: dict[str, Any]) -> _Request | None:
        """Many tool spans have no call id, and some servers give every call the same one."""
        arguments = decoded(made["function"]["arguments"])

        def fit(request: _Request) -> tuple[Any, ...]:
            return (
                request.made["id"] == made["id"],
                request.asker.id in call.parents,
                decoded(request.made["function"]["arguments"]) == arguments,
                request.asker.agent == call.agent,
                request.asker.started_at,
            )

        waiting = self._unanswered[made["function"]["name"]]
        return max(
            (one for one in waiting if one.asker.started_at <= call.started_at or fit(one)[0]),
            key=fit,
            default=None,
        )


def _model_time(node: Node) -> int:
    """ADK keeps a call's span open while the tools that it asked for run."""
    later = [inner.span.start for inner in node.below()[1:] if inner.reading.kind in ("tool", "agent")]
    return max(min([node.span.end, *later]) - node.span.start, 0)


def _finish_reason(given: str | None, has_requests: bool) -> str | None:
    reason = given and given.lower().rpartition(".")[2].replace("-", "_")
    reason = _FINISH_REASONS.get(reason or "") or plain_ending(reason)
    return "tool_calls" if has_requests and reason in (None, "stop") else reason
