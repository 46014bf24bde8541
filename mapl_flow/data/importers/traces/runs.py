"""The run that the spans of one trace make."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from mapl_flow.core.lineage import with_quoted_parents
from mapl_flow.core.records import PARTIAL_PROMPTS, Call, Feedback, Run, Source, Status, digest, plain_id
from mapl_flow.data.importers.traces.agents import name_agents
from mapl_flow.data.importers.traces.calls import calls_of
from mapl_flow.data.importers.traces.conventions import meaningful
from mapl_flow.data.importers.traces.ends import around, output_of, task_of
from mapl_flow.data.importers.traces.readings import Exchange
from mapl_flow.data.importers.traces.scores import scores_of
from mapl_flow.data.importers.traces.spans import MALFORMED_SPAN, Span, moment
from mapl_flow.data.importers.traces.tree import NOT_CAPTURED, Node, tree_of
from mapl_flow.data.readers.skipped import Skipped

NO_MODEL_CALL = "trace with no model call"
# For a trace that names no team: a name, or what gives one from the trace's id.
DefaultTeam = str | Callable[[str], str]


def run_id_of(trace: str, team: str) -> str:
    return digest(["trace", team, trace])


def read_trace(
    spans: Sequence[Span], team: str | None, default_team: DefaultTeam, labelled_by: Source | None = None
) -> list[Run | Skipped]:
    """What was left out of a trace, and then its run if it has one. The spans may be in any order.

    `labelled_by` is the source of the scores that do not say theirs.
    """
    place = f"{min(spans, key=lambda span: (span.start, span.id)).place}, trace {spans[0].trace}"
    top = tree_of(spans)
    try:
        return list(_read(top, place, team, default_team, labelled_by))
    except RecursionError:
        return [Skipped(place, "trace that is nested too deeply")]
    finally:
        # A cycle would keep the trace's texts until the garbage collector came by.
        for node in top.below():
            node.parent = None


def _read(
    top: Node, place: str, team: str | None, default_team: DefaultTeam, labelled_by: Source | None
) -> Iterator[Run | Skipped]:
    nodes = top.below()[1:]
    models = [node for node in nodes if node.is_call and node.reading.kind == "model"]
    problems = [node.problem for node in nodes if node.problem]
    for node in nodes:
        if node.problem and (models or node.problem == MALFORMED_SPAN):
            yield Skipped(f"{node.span.place}, span {node.span.id}", node.problem)
    if not models:
        causes = sorted(
            set(problems) - {MALFORMED_SPAN}, key=lambda one: (one == NOT_CAPTURED, "captured" in one, one)
        )
        yield Skipped(place, f"trace with {causes[0]}" if causes else NO_MODEL_CALL)
        return

    team = team or _team_of(models[0], nodes)
    team = team or (default_team if isinstance(default_team, str) else default_team(top.span.trace))
    run_id = run_id_of(top.span.trace, team)
    name_agents(top)
    calls = calls_of(top, run_id, team)
    models = [node for node, call in calls.items() if call.kind == "model"]
    outer = around(top, models)
    # An agent that a tool runs answers its caller, and not the user.
    own = [node for node in models if not any(one.reading.kind == "tool" for one in node.ancestors())]
    last = max(
        reversed(own or models), key=lambda node: calls[node].started_at.timestamp() + calls[node].latency
    )
    status, error = _status([*outer, last])
    task = task_of(outer, calls[models[0]], calls[last], list(calls.values()))
    scores = list(
        scores_of([node.span for node in nodes], _scored_agents(nodes, calls, outer), place, labelled_by)
    )
    yield from (score for score in scores if isinstance(score, Skipped))

    tags = [tag for node in nodes for tag in node.reading.tags]
    is_partial = any(_lacks_start(node.exchange) for node in models) or _lacks_results(list(calls.values()))
    tags += ["missing-spans"] * bool(problems) + [PARTIAL_PROMPTS] * is_partial
    timed = [node.span for node in {*outer, *calls} if node.span.start] or [last.span]
    start = min(span.start for span in timed)
    yield Run(
        run_id,
        team,
        task,
        origin="imported",
        status=status,
        error=error,
        output=output_of(outer) or (calls[last].output if status == "ok" else ""),
        outputs={
            call.agent: call.output for call in calls.values() if call.kind == "model" and call.status == "ok"
        },
        calls=with_quoted_parents(list(calls.values()), task),
        feedback=tuple(sorted((s for s in scores if isinstance(s, Feedback)), key=lambda s: s.created_at)),
        thread=next(filter(None, (node.reading.thread for node in [*outer, *nodes])), None),
        tags=tuple(dict.fromkeys(tags)),
        started_at=moment(start),
        latency=(max(span.end for span in timed) - start) / 1e9,
        app_run_ids=tuple(re.findall("^[0-9a-f]{32}$", plain_id(top.span.trace))),
    )


def _team_of(first_call: Node, nodes: Sequence[Node]) -> str | None:
    """The service that called the model, since a trace may start at a gateway that many teams share."""
    names = [first_call.span.service, *(node.reading.workflow for node in nodes)]
    return next(filter(None, map(meaningful, names)), None)


def _status(nodes: Sequence[Node]) -> tuple[Status, str | None]:
    """LangGraph raises to pause a run and to hand over to a parent graph, and instruments log both."""
    errors = [node.span.error for node in nodes if node.span.error and "ParentCommand" not in node.span.error]
    if any("GraphInterrupt" in error for error in errors):
        return "interrupted", None
    return ("failed", errors[0]) if errors else ("ok", None)


def _scored_agents(
    nodes: Sequence[Node], calls: Mapping[Node, Call], outer: Sequence[Node]
) -> dict[str, str | None]:
    """A span with no agent of its own stands for the one agent within it, if there is just one."""
    within: dict[Node, set[str]] = {}
    agents: dict[str, str | None] = {}
    for node in reversed(nodes):
        inner = {agent for child in node.children for agent in within[child]}
        within[node] = {calls[node].agent} if node in calls else inner
        only = next(iter(within[node])) if len(within[node]) == 1 and node not in outer else None
        agent = calls[node].agent if node in calls else node.agent or only
        agents[node.span.id] = agent if node.span.parent else None
    return agents


def _lacks_start(exchange: Exchange) -> bool:
    """Where a provider keeps the conversation, a request has only what is new."""
    roles = {message["role"] for message in exchange.messages}
    return bool(exchange.is_partial or ("tool" in roles and (exchange.is_transcript or "user" not in roles)))


def _lacks_results(calls: Sequence[Call]) -> bool:
    """Some instruments log only the user's message, so that a prompt is the same after a tool as before."""
    by_id = {call.id: call for call in calls}
    return any(
        by_id[asker].messages == call.messages
        for call in calls
        for parent in call.parents
        if call.kind == "model" and by_id[parent].kind == "tool"
        for asker in by_id[parent].parents
    )
