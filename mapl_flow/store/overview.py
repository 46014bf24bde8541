"""A team's newest runs in outline, with what its agents' calls took and what made its runs fail."""

from dataclasses import dataclass

from sqlalchemy import ColumnElement, Connection, func, select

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
    """Calls that are alike in how they are priced are added up in the database."""
    flags = (_calls.cost.is_(None), _calls.input_tokens.is_(None), _calls.completion_ids.is_not(None))
    alike = (_calls.agent, _calls.model, _calls.status, *flags)
    sums = (_calls.latency, _calls.cost, _calls.input_tokens, _calls.output_tokens)
    query = select(*alike, func.count(), *(func.coalesce(func.sum(column), 0) for column in sums))
    query = query.where(_calls.run == _runs.id, _calls.kind == "model", *of_runs).group_by(*alike)
    parts = []
    for row in connection.execute(query):
        agent, model, status, lacks_cost, lacks_tokens, is_local, count, seconds, cost, sent, made = row
        if lacks_cost and not (is_local or lacks_tokens):
            usual = Call("", agent, "", model=model, input_tokens=sent // count, output_tokens=made // count)
            size = sent // count + made // count
            cost = (each := cost_of(usual)) and each * (sent + made) / size
        elif lacks_cost and not is_local and status == "ok":
            cost = None
        failed = count * (status == "failed")
        parts.append((agent, (count, failed, seconds, sent + made, cost or 0, count * (cost is None))))
    found = {}
    for agent, own in grouped(parts).items():
        calls, failed, seconds, tokens, cost, unpriced = map(sum, zip(*own, strict=True))
        found[agent] = AgentCalls(calls, failed, seconds / calls, tokens, cost, unpriced)
    return dict(sorted(found.items(), key=lambda item: (-item[1].cost, item[0])))
