"""A trace's spans as a tree, in which each call is one node and knows its agent."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, takewhile
from typing import Any

from mapl_flow.data.importers.traces import genai
from mapl_flow.data.importers.traces.attributes import MALFORMED, loose_mapping
from mapl_flow.data.importers.traces.conventions import exchange_of, reading_of
from mapl_flow.data.importers.traces.messages import text_in
from mapl_flow.data.importers.traces.readings import Exchange, Reading, merged
from mapl_flow.data.importers.traces.spans import MALFORMED_SPAN, Span
from mapl_flow.data.readers.json_values import as_text

NOT_CAPTURED = "model calls whose messages were not captured"
_NO_PROMPT = "model calls whose prompts were not captured"
_NO_ANSWER = "model calls whose answers were not captured"
# Exports round their times to milliseconds.
_SLACK = 10**6


@dataclass(eq=False)
class Node:
    span: Span
    reading: Reading
    parent: "Node | None" = None
    children: list["Node"] = field(default_factory=list)
    exchange: Exchange = field(default_factory=Exchange)
    # The spans within it that describe the same call, innermost first.
    repeats: list[Span] = field(default_factory=list)
    # Why it is left out, if it is.
    problem: str | None = None
    agent: str | None = None

    @property
    def is_call(self) -> bool:
        return self.reading.kind in ("model", "tool") and not self.problem

    def ancestors(self) -> Iterator["Node"]:
        node = self.parent
        while node:
            yield node
            node = node.parent

    def below(self) -> list["Node"]:
        """Itself and all that is within it, parents first and siblings as they started."""
        found, waiting = [], [self]
        while waiting:
            found.append(waiting.pop())
            waiting += reversed(found[-1].children)
        return found

    def adopt(self, child: "Node") -> None:
        if child.parent:
            child.parent.children.remove(child)
        child.parent = self
        self.children.append(child)


def tree_of(spans: Sequence[Span]) -> Node:
    """The top stands for the trace, and holds each span whose parent is missing."""
    top = Node(Span(spans[0].place, spans[0].trace, ""), Reading())
    nodes = {span.id: _node(span) for span in sorted(_distinct(spans), key=_order)}
    for node in nodes.values():
        parent = nodes.get(node.span.parent or "", top)
        circular = parent is node or (bool(node.children) and node in parent.ancestors())
        (top if circular else parent).adopt(node)
    for node in reversed(top.below()):
        if node.reading.kind == "model":
            _read_model_call(node)
        elif node.reading.kind == "tool":
            _join_tool_spans(node)
    models = sorted(
        (node for node in top.below() if node.reading.kind == "model"), key=lambda n: _order(n.span)
    )
    _join_halves(models)
    _join_twins([node for node in models if node.is_call])
    _move_agents_into_tools(top)
    for node in top.below():
        node.children.sort(key=lambda child: _order(child.span))
    return top


def _order(span: Span) -> tuple[int, int, str]:
    return span.start, span.end, span.id


def _distinct(spans: Sequence[Span]) -> list[Span]:
    """An exporter that retries sends a span again, and one may be sent before its end as well."""
    kept: dict[str, Span] = {}
    for span in spans:
        if other := kept.get(span.id):
            span = max(span, other, key=lambda one: (one.end, replace(one, place="").to_json()))
        kept[span.id] = span
    return list(kept.values())


def _node(span: Span) -> Node:
    try:
        return Node(span, reading_of(span), problem=MALFORMED_SPAN if span.malformed else None)
    except MALFORMED:
        return Node(span, Reading(), problem=MALFORMED_SPAN)


def _nearest(node: Node) -> list[Node]:
    """The calls and agents within a node that have no other between it and them."""
    found, waiting = [], list(node.children)
    while waiting:
        inner = waiting.pop(0)
        if inner.reading.kind:
            found.append(inner)
        else:
            waiting += inner.children
    return found


def _read_model_call(node: Node) -> None:
    """A framework, its client and the provider's SDK may each have a span. The innermost saw the request."""
    own, fault = exchange_of([node.span])
    inner = [one for one in _nearest(node) if one.reading.kind == "model" and not _differ(own, one.exchange)]
    readable = [one for one in inner if not one.problem]
    if len(readable) > 1 or (len(inner) > 1 and not own.messages):
        # It wraps several calls, or several attempts at one.
        node.reading = replace(node.reading, kind=None)
        return
    for one in readable or inner:
        node.repeats += [*one.repeats, one.span]
        node.reading = merged(Reading, [node.reading, one.reading])
    for one in inner:
        one.reading, one.problem = replace(one.reading, kind=None), None
    node.exchange, fault = exchange_of([*node.repeats, node.span]) if inner else (own, fault)
    if not node.exchange.answer and (error := next((s.error for s in node.repeats if s.error), None)):
        node.span = replace(node.span, error=node.span.error or error)
    has_prompt, has_end = bool(node.exchange.messages), bool(node.exchange.answer or node.span.error)
    if not (has_prompt and has_end):
        missing = _NO_ANSWER if has_prompt else _NO_PROMPT if node.exchange.answer else NOT_CAPTURED
        node.problem = f"model calls whose messages {fault}" if fault else missing
    elif not node.exchange.tools:
        _inherit_tools(node)


def _join_halves(models: Sequence[Node]) -> None:
    """One instrument logs a call's start and its end apart. With two calls under way, nothing tells whose."""
    waiting: list[Node] = []
    ends = 0
    for node in models:
        if node.problem == _NO_ANSWER:
            waiting.append(node)
        elif waiting and node.problem not in (None, NOT_CAPTURED):
            if len(waiting) == 1 and node.problem == _NO_PROMPT:
                (start,) = waiting
                start.exchange, start.problem = merged(Exchange, [start.exchange, node.exchange]), None
                start.span = replace(start.span, end=min(start.span.end, node.span.start) or node.span.end)
                node.reading, node.problem = replace(node.reading, kind=None), None
            ends += 1
            if ends == len(waiting):
                waiting, ends = [], 0


def _join_twins(calls: Sequence[Node]) -> None:
    """Two instruments that do not know of each other log one call side by side, each under its own name."""
    for index, outer in enumerate(calls):
        names = {outer.span.name}
        for inner in takewhile(lambda one: one.span.start < outer.span.end, islice(calls, index + 1, None)):  # noqa: B023
            if outer.is_call and inner.is_call and inner.span.name not in names and _are_twins(outer, inner):
                names.add(inner.span.name)
                outer.exchange = merged(Exchange, [inner.exchange, outer.exchange])
                outer.reading = merged(Reading, [outer.reading, inner.reading])
                inner.reading = replace(inner.reading, kind=None)


def _are_twins(outer: Node, inner: Node) -> bool:
    """Agents in parallel, or two models, may be asked the same and answer alike."""
    shorter, longer = sorted((one.exchange.model or "" for one in (outer, inner)), key=len)
    if shorter not in longer or all(
        one.reading.agent or "ls_provider" in one.reading.metadata for one in (outer, inner)
    ):
        return False
    within = inner.span.end <= outer.span.end + _SLACK or inner.span.start <= outer.span.start + _SLACK
    return within and _said(outer.exchange) == _said(inner.exchange)


def _said(exchange: Exchange) -> list[Any]:
    messages = (*exchange.messages, *filter(None, [exchange.answer]))
    return [
        (text_in(one), [made["function"]["name"] for made in one.get("tool_calls", ())]) for one in messages
    ]


def _differ(outer: Exchange, inner: Exchange) -> bool:
    """A callback may ask another model, such as a guard, within the span of a call."""
    if not (outer.answer and inner.answer and outer.messages and inner.messages):
        return False
    pairs = [(outer.answer, inner.answer), (outer.messages[-1], inner.messages[-1])]
    texts = [sorted((text_in(one).strip(), text_in(other).strip()), key=len) for one, other in pairs]
    same_answer = texts[0][0] in texts[0][1] and (bool(texts[0][0]) or not texts[0][1])
    return not same_answer and texts[1][0] != texts[1][1]


def _inherit_tools(node: Node) -> None:
    """The convention lets an agent's span list the tools once for all of its calls."""
    outer = next((one for one in node.ancestors() if one.reading.kind), None)
    if outer and outer.reading.kind == "agent":
        try:
            node.exchange = replace(node.exchange, tools=genai.tools(outer.span))
        except MALFORMED:
            outer.problem = MALFORMED_SPAN


def _join_tool_spans(node: Node) -> None:
    inner = _nearest(node)
    if len(inner) == 1 and inner[0].reading.kind == "tool":
        (one,) = inner
        same_name = (one.reading.tool or one.span.name) == (node.reading.tool or node.span.name)
        if same_name and len({one.reading.tool_call_id, node.reading.tool_call_id} - {None}) < 2:
            node.reading = merged(Reading, [node.reading, one.reading])
            one.reading = Reading()


def _move_agents_into_tools(top: Node) -> None:
    """One instrument puts an agent that a tool ran beside its caller. Its times and texts give it away."""
    nodes = top.below()
    tools = [node for node in nodes if node.reading.kind == "tool"]
    for agent in (node for node in nodes if tools and node.reading.kind == "agent"):
        around = [t for t in tools if t.span.start <= agent.span.start and agent.span.end <= t.span.end]
        if not around or any(one.reading.kind == "tool" for one in agent.ancestors()):
            continue
        within = agent.below()
        calls = [node.exchange for node in within if node.is_call and node.reading.kind == "model"]
        for tool in reversed(around if calls else ()):
            asked = text_in(calls[0].messages[-1]) in loose_mapping(tool.reading.input).values()
            answered = calls[-1].answer and text_in(calls[-1].answer) == as_text(tool.reading.output) != ""
            if (asked or answered) and tool not in within:
                tool.adopt(agent)
                break
