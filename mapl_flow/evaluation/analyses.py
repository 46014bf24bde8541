"""`evaluate_router` and `report`: their arguments and results. The structures' package does the work."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from typing import Any

from mapl_flow.core.stats import Interval
from mapl_flow.core.versions import LATEST, Version
from mapl_flow.evaluation.compare import Comparison
from mapl_flow.store import StoreLike, as_store
from mapl_flow.teams.team import Team, with_reward


@dataclass(frozen=True)
class Report:
    """`measures` are by a team's label. `page` is HTML."""

    comparison: Comparison
    measures: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    page: str | None = None


@dataclass(frozen=True)
class Estimate:
    mean: float
    ci95: Interval | None


@dataclass(frozen=True)
class RouterEvaluation:
    """`mean` and `ci95` are the doubly robust estimate, and `difference` is that less `logged`.

    `estimates` has all four kinds. `seen` counts runs whose task the router was trained on.
    The costs are those of the chosen agent's answer, in dollars for one run, if only that agent answers.
    """

    router: str
    reward: str
    n: int
    seen: int
    effective_n: float
    mean: float
    ci95: Interval | None
    estimates: Mapping[str, Estimate]
    logged: Estimate
    difference: Estimate
    cost: float | None
    logged_cost: float | None


def load_analysis(name: str) -> Any:
    return entry_points(group="mapl_flow.analyses")[name].load()


def evaluate_router(
    team: Team,
    router: Version | str | Callable[..., Any] = LATEST,
    *,
    store: StoreLike = None,
    logged_by: str | None = None,
    reward_source: str | None = None,
    encoder: str | None = None,
    choice: str = "router",
    progress: bool = True,
) -> RouterEvaluation:
    """Estimate a router's reward from the team's live and imported runs. No agent is called.

    `router` is a version, "uniform", an agent that is always chosen, or a function as `routing` takes.
    `logged_by` keeps the runs of one version. `choice` is the name that a graph of your own gave `choose`.
    """
    estimate: Callable[..., RouterEvaluation] = load_analysis("eval-router")
    team = with_reward(team, None)
    return estimate(team, router, as_store(store), logged_by, reward_source, encoder, choice, progress)
