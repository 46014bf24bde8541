"""What `blame` has found in a team's runs: each agent's share, and its answers beside their repairs."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from starlette.responses import Response

from mapl_flow.core.answers import answer_text
from mapl_flow.core.grouping import grouped
from mapl_flow.core.records import Call, Finding, Run, digest
from mapl_flow.data.feedback.corrections import has_stale_finding
from mapl_flow.evaluation.blaming.findings import by_agent
from mapl_flow.server.pages.differences import Texts, abridged, compare_texts
from mapl_flow.server.pages.rendering import render
from mapl_flow.server.pages.visits import RefusalError, Visit
from mapl_flow.server.pages.wording import reward_label
from mapl_flow.store import Store
from mapl_flow.store.findings import has_run, newest_examined
from mapl_flow.store.labels import scales_of
from mapl_flow.store.search import team_names

MOST_FINDINGS = 5_000
_AGENTS_WITH_EXAMPLES = 5
_UNEXPLAINED = 5
_SIZE = 50


class Basis(NamedTuple):
    """What findings must share to be counted together. With no `reward`, a judge compared the replays."""

    version: str
    reward: str | None
    expert: str | None

    @property
    def id(self) -> str:
        return digest(list(self))[:12]


@dataclass(frozen=True)
class Fault:
    """`texts` are what the call said, and its repair."""

    run: Run
    call: Call
    texts: Texts
    has_replay: bool


def is_judged(found: Finding) -> bool:
    """The rest of this reward's name differs from run to run, with the person's comment."""
    return reward_label(found.reward) == "preferred-in-both-orders"


def fault_in(run: Run, store: Store) -> Fault | None:
    found = run.blame
    if not found or not (call := next((one for one in run.calls if one.id == found.call), None)):
        return None
    said = answer_text(call) or call.error or ""
    texts = compare_texts(said, said if found.repair is None else found.repair)
    # An imported finding may name a replay that was left behind.
    has_replay = bool(found.replay and has_run(store.database, found.replay))
    return Fault(run, call, Texts(abridged(texts.before), abridged(texts.after)), has_replay)


def show(visit: Visit) -> Response:
    store, (runs, about) = visit.store, examined(visit, visit.get("team"))
    agents = by_agent(runs, {run.id: run.blame for run in runs if run.blame})
    shown = [run for own in list(agents.values())[:_AGENTS_WITH_EXAMPLES] for run in own.examples]
    faults = filter(None, (fault_in(run, store) for run in store.by_id(shown).values()))
    unexplained = _blamed_on(None, runs)
    ends = [end for own in agents.values() for end in (own.headroom, *(own.headroom_ci95 or ()))]
    least, most = min([0.0, *ends]), max([0.0, *ends])
    return render(
        "blame.html",
        **about,
        teams=team_names(store),
        total=len(runs),
        agents=agents,
        scale=(least, most if most > least else 1.0),
        examples=grouped((fault.call.agent, fault) for fault in faults),
        unexplained=len(unexplained),
        some_unexplained=store.by_id(unexplained[:_UNEXPLAINED], calls=False).values(),
    )


def show_runs(visit: Visit) -> Response:
    """Those of one agent, or else the unexplained."""
    (runs, about), agent, start = (
        examined(visit, visit.get("team")),
        visit.get("agent"),
        visit.serial("from") or 0,
    )
    ids = _blamed_on(agent, runs)
    return render(
        "blame_runs.html",
        **about,
        agent=agent,
        total=len(ids),
        runs=visit.store.by_id(ids[start : start + _SIZE], calls=False).values(),
        more=start + _SIZE if start + _SIZE < len(ids) else None,
    )


def examined(visit: Visit, team: str | None) -> tuple[list[Run], dict[str, Any]]:
    """The runs of one team and basis, by default the newest finding's, and what a page says of them."""
    database = visit.store.database
    team = team or next((run.team for run in newest_examined(database, None, 1)), None)
    runs = newest_examined(database, team, MOST_FINDINGS + 1)
    scaled = map(scales_of(visit.store, team or "").apply, runs[:MOST_FINDINGS])
    bases = grouped((_basis(r, r.blame), r) for r in scaled if r.blame and not has_stale_finding(r))
    basis = next((one for one in bases if visit.get("basis") in (None, one.id)), None)
    if bases and not basis:
        raise RefusalError(
            404, "These findings are stale, or were replaced or deleted. Choose Blame in the bar above."
        )
    limit = MOST_FINDINGS if len(runs) > MOST_FINDINGS else None
    return bases[basis] if basis else [], {"team": team, "basis": basis, "bases": bases, "limit": limit}


def _basis(run: Run, found: Finding) -> Basis:
    return Basis(run.version, None if is_judged(found) else found.reward, found.expert)


def _blamed_on(agent: str | None, runs: list[Run]) -> list[str]:
    return [run.id for run in runs if run.blame and run.blame.agent == agent]
