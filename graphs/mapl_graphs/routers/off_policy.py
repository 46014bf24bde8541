"""`evaluate_router`: what another router would have scored on a team's logged traffic."""

import inspect
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from mapl_flow.core.errors import InputError, accepts, describe
from mapl_flow.core.process.threads import run_on_loop
from mapl_flow.core.process.user_code import is_target, load_target
from mapl_flow.core.progress import ProgressBar
from mapl_flow.core.records import BASE, digest
from mapl_flow.core.sources import choose_source
from mapl_flow.core.versions import LATEST, Version
from mapl_flow.evaluation.analyses import RouterEvaluation
from mapl_flow.store import Store
from mapl_flow.teams.team import Team
from mapl_graphs.encoders import WORDS
from mapl_graphs.layouts import ROUTER, Routing
from mapl_graphs.routers.decisions import Decision, counts_of, logged_decisions, mean_costs
from mapl_graphs.routers.estimators import effective_size, estimates, importance_weights
from mapl_graphs.routers.learned import LearnedRouter
from mapl_graphs.routers.ridge import Array
from mapl_graphs.routing import among

logger = logging.getLogger(__name__)

UNIFORM = "uniform"
# With fewer, an interval is far too narrow as often as not.
_LEAST_EFFECTIVE = 10


@dataclass(frozen=True)
class _Target:
    name: str
    probabilities: Callable[[Decision], Any]
    learned: LearnedRouter | None = None
    trained_on: frozenset[str] = frozenset()


def evaluate_router(
    team: Team,
    router: Version | str | Callable[..., Any],
    store: Store,
    logged_by: str | None,
    reward_source: str | None,
    encoder: str | None,
    choice: str,
    progress: bool,
) -> RouterEvaluation:
    if logged_by == LATEST or (logged_by and not any(store.runs(team=team.name, version=logged_by, limit=1))):
        logged_by = str(store.version(team.name, logged_by) or BASE)
    filters: dict[str, Any] = {"team": team.name, "origin": ("live", "imported"), "version": logged_by}
    source = choose_source(list(store.runs(**filters, calls=False)), reward_source)
    decided, lost = logged_decisions(store.runs(**filters), source, choice)
    decisions = [decision for _, decision in decided]
    agents = tuple(dict.fromkeys(name for one in decisions for name in one.options))
    if isinstance(team.layout, Routing):
        agents = team.layout.candidates
        decisions = [
            one for one in decisions if {*one.options, *one.failed} >= set(agents) >= one.options.keys()
        ]
    target = _target(team, router, agents, store) if decisions else None
    if target and (learned := target.learned):
        decisions = [one for one in decisions if learned.can_read(one)]
    lost["chose among other agents or had no proposals"] = len(decided) - len(decisions)
    if not (target and decisions):
        of = f" of {logged_by}" if logged_by else ""
        found = (
            f" Of its runs, {counts_of(lost)}." if +lost else f" It has no live run{of}: use mapl-flow run."
        )
        raise InputError(
            f'Team "{team.name}" has no run with a reward and the probabilities of a choice named "{choice}".'
            f'{found} The structure "routing" logs them, as does choose(options, probabilities, name=...).'
        )
    if +lost:
        logger.warning(
            "%d runs are used. Of the others, %s. If that depends on who was chosen, the estimate is biased.",
            *(len(decisions), counts_of(lost)),
        )

    chances = [np.asarray(target.probabilities(one), float) for one in decisions]
    effective = _check_overlap(target.name, decisions, chances)
    reads = all(one.has_proposals for one in decisions)
    predictor = LearnedRouter(agents, reads, encoder or (target.learned.encoder if target.learned else WORDS))
    with ProgressBar("Reading decisions", len(decisions), show=progress) as bar:
        predictor = predictor.fitted(decisions, bar.advance)
    predicted = [predictor.values(one.task, one.options, unseen=True) for one in decisions]
    found_by = dict(estimates(decisions, chances, predicted))
    logged, difference, best = found_by.pop("logged"), found_by.pop("difference"), found_by["doubly_robust"]
    seen = sum(digest(one.task.input) in target.trained_on for one in decisions)
    costs = _cost(decisions, chances), _cost(decisions, [np.array(one.probabilities) for one in decisions])
    return RouterEvaluation(
        target.name,
        source,
        len(decisions),
        seen,
        effective,
        best.mean,
        best.ci95,
        found_by,
        logged,
        difference,
        *costs,
    )


def _target(team: Team, router: Any, agents: Sequence[str], store: Store) -> _Target:
    if isinstance(router, str) and router in agents:
        return _Target(router, lambda one: _of_options(one, agents, {router: 1}))
    if router == UNIFORM:
        return _Target(UNIFORM, lambda one: [1 / len(one.options)] * len(one.options))
    if callable(router) or is_target(router):
        return _of_function(router if callable(router) else load_target(router), agents)
    routers = [
        v.name for v in store.versions(team.name) if any(a.kind == ROUTER for a in v.artifacts.values())
    ]
    known = isinstance(router, Version) or router in (*routers, LATEST, BASE)
    trained = team.with_version(router, store) if known else None
    if not (trained and trained.version and isinstance(learned := trained.learned, LearnedRouter)):
        raise InputError(
            f'There is no learned router in "{router}". Give a version that cofi trained '
            f"({', '.join(routers) or 'none yet'}), {UNIFORM}, an agent ({', '.join(agents)}) "
            "or file.py:function."
        )
    inputs = frozenset(trained.version.inputs)

    def route(one: Decision) -> Array:
        return learned.route(one.task, one.options, unseen=digest(one.task.input) in inputs)

    return _Target(trained.version.name, route, learned, inputs)


def _of_function(function: Any, agents: Sequence[str]) -> _Target:
    if not (callable(function) and accepts(function, 2)):
        raise InputError("A router must take two arguments: def router(task, options)")

    def route(one: Decision) -> list[float]:
        try:
            given = function(one.task, dict(one.options))
            given = run_on_loop("routers", given).result() if inspect.iscoroutine(given) else given
        except Exception as error:
            raise InputError(
                f"The router failed on the task {one.task.input!r:.60}: {describe(error)}"
            ) from error
        return _of_options(one, agents, given)

    return _Target(getattr(function, "__name__", ROUTER), route)


def _of_options(one: Decision, agents: Sequence[str], given: Any) -> list[float]:
    """A failed proposer's probability is shared out. Naming one that was not offered is an error."""
    offered = [name for name in agents if name in (*one.options, *one.failed)] if one.failed else one.options
    return among(list(one.options), list(offered), given)


def _check_overlap(name: str, decisions: Sequence[Decision], chances: Sequence[Array]) -> float:
    """Returns the effective number of runs."""
    blind = Counter(
        one.version
        for one, own in zip(decisions, chances, strict=True)
        if (own[np.array(one.probabilities) == 0] > 0).any()
    )
    if blind:
        others = [
            version for version in dict.fromkeys(one.version for one in decisions) if version not in blind
        ]
        fix = f"Use --logged-by {others[0]}, or give" if others else "Give"
        raise InputError(
            f'In {blind.total()} of {len(decisions)} runs, "{name}" would choose an agent that the logged '
            f"router never could, so the logs cannot say how it would do. {fix} the team the option "
            '"explore", such as 0.1, and record more runs.'
        )
    if (effective := effective_size(importance_weights(decisions, chances))) < _LEAST_EFFECTIVE:
        raise InputError(
            f'The {len(decisions)} runs so seldom chose as "{name}" would that they count as {effective:.1f}.'
            f' An estimate needs {_LEAST_EFFECTIVE}. Record more runs, or raise the option "explore".'
        )
    return effective


def _cost(decisions: Sequence[Decision], chances: Sequence[Array]) -> float | None:
    prices = mean_costs(decisions)
    each = [
        [(p, prices.get(name)) for p, name in zip(own, d.options, strict=True) if p]
        for d, own in zip(decisions, chances, strict=True)
    ]
    if any(one.has_proposals for one in decisions) or any(price is None for own in each for _, price in own):
        return None
    return fmean(sum(p * (price or 0) for p, price in own) for own in each) or None
