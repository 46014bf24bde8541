"""A team's newest runs in outline, with what its agents' calls took and what made its runs fail."""

from dataclasses import dataclass

from sqlalchemy import ColumnElement, Connection, case, func, select

from mapl_flow.core.costs import cost_of
from mapl_flow.core.grouping import grouped
from mapl_flow.core.records import Call, Run
from mapl_flow.store import Store, tables
from mapl_flow.store.search import outlines

MOST_RUNS = 5_000
_ERRORS = 5
_runs, _calls = tables.runs.c, tables.calls.c


@dataclass(frozen=True)
class AgentCalls:
    """Of its model calls. `latency` is a call's mean, and `cost` leaves out the `unpriced` ones."""

    calls: int
    failed: int
    latency: float
    tokens: int
    cost: float
    unpriced: int


@dataclass(frozen=True)
class Overview:
    """`runs` are oldest first. `errors` has the commonest, each with its count."""

    runs: list[Run]
    agents: dict[str, AgentCalls]
    errors: list[tuple[str, int]]


def overview(store: Store, team: str) -> Overview:
    """A training's runs, evaluations and replays say nothing of how the team serves, and are left out."""
    own = [_runs.team == team, _runs.origin.in_(("live", "imported", "rollout"))]
    own.append(func.coalesce(_runs.training, "") == "")
    store.writer.flush()
    with store.database.transaction() as connection:
        serials = select(_runs.serial).where(*own).order_by(_runs.serial.desc())
        own.append(_runs.serial >= (connection.scalar(serials.offset(MOST_RUNS - 1).limit(1)) or 0))
        errors = select(_runs.error, func.count()).where(*own, _runs.status == "failed").group_by(_runs.error)
        commonest = connection.execute(errors.order_by(func.count().desc(), _runs.error).limit(_ERRORS))
        counted = [(error or "", count) for error, count in commonest]
        runs = sorted(outlines(connection, own), key=lambda run: run.started_at)
        return Overview(runs, _agents(connection, own), counted)


def _agents(connection: Connection, of_runs: list[ColumnElement[bool]]) -> dict[str, AgentCalls]:
    """A call that came with no cost is priced by its reply, which says how many of its tokens were cached."""
    is_local = _calls.completion_ids.is_not(None)
    reply = case((_calls.cost.is_(None) & ~is_local, _calls.raw))
    columns = (_calls.agent, _calls.model, _calls.status, _calls.latency, _calls.cost)
    query = select(*columns, _calls.input_tokens, _calls.output_tokens, is_local, reply)
    query = query.where(_calls.run == _runs.id, _calls.kind == "model", *of_runs)
    parts = []
    for agent, model, status, seconds, cost, sent, made, local, raw in connection.execute(query):
        if cost is None and not local:
            cost = cost_of(Call("", agent, "", model=model, input_tokens=sent, output_tokens=made, _raw=raw))
        is_unpriced = cost is None and not local and (status == "ok" or sent is not None)
        tokens = (sent or 0) + (made or 0)
        parts.append((agent, (1, status == "failed", seconds or 0, tokens, cost or 0, is_unpriced)))
    found = {}
    for agent, own in grouped(parts).items():
        calls, failed, seconds, tokens, cost, unpriced = map(sum, zip(*own, strict=True))
        found[agent] = AgentCalls(calls, failed, seconds / calls, tokens, cost, unpriced)
    return dict(sorted(found.items(), key=lambda item: (-item[1].cost, item[0])))
