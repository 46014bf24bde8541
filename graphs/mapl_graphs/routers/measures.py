"""How well a router did on some decisions."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, islice
from statistics import fmean

import numpy as np
from scipy.special import entr

from mapl_flow.core.failures import floored
from mapl_flow.core.records import Run
from mapl_flow.jobs.scores import score_all
from mapl_flow.rewards import Reward
from mapl_flow.teams.team import Team
from mapl_graphs.routers.decisions import Decided, Decision, choice_in, decided_in


def best_rewards(reward: Reward, decided: Decided) -> list[float | None]:
    """For each run, the reward of its best proposal. None if any is missing. They are not stored."""
    others = [_unchosen(*pair) for pair in decided]
    scores = iter(score_all(reward, list(chain(*others)), None))
    best: list[float | None] = []
    for (_, decision), own in zip(decided, others, strict=True):
        values = [given.value for given in islice(scores, len(own)) if given.value is not None]
        best.append(
            max([decision.reward, *values]) if decision.has_proposals and len(values) == len(own) else None
        )
    return best


def _unchosen(run: Run, decision: Decision) -> list[Run]:
    """The run as it would have been with each of the other proposals."""
    choice, runs = choice_in(run), []
    for name, text in decision.options.items():
        if decision.has_proposals and name != decision.chosen:
            calls = tuple(replace(call, output=name) if call is choice else call for call in run.calls)
            runs.append(replace(run, output=text or "", calls=calls, feedback=()))
    return runs


def routing_measures(
    decisions: Sequence[Decision], best: Sequence[float | None] | None, category: str
) -> dict[str, float]:
    """What cannot be measured is left out. `category` is the column of a task that says its kind."""
    if not decisions:
        return {}
    found = {"accuracy": fmean(one.reward for one in decisions)}
    known = [(top, one.reward) for top, one in zip(best or (), decisions, strict=False) if top is not None]
    if known:
        found |= {"oracle": fmean(top for top, _ in known), "regret": fmean(top - got for top, got in known)}
    if errors := [(one.values[one.index] - one.reward) ** 2 for one in decisions if one.values]:
        found["brier"] = fmean(errors)

    agents = list(dict.fromkeys(name for one in decisions for name in one.options))
    of_task = [str(one.task.fields.get(category)) for one in decisions]
    kinds = {kind: row for row, kind in enumerate(dict.fromkeys(of_task))}
    joint = np.zeros((len(kinds), len(agents)))
    for one, kind in zip(decisions, of_task, strict=True):
        joint[kinds[kind], [agents.index(name) for name in one.options]] += one.probabilities
    joint /= joint.sum()
    shares = joint.sum(axis=0)
    of_agents, of_kinds = float(entr(shares).sum()), float(entr(joint.sum(axis=1)).sum())
    found["entropy"] = max(of_agents, 0.0)
    if len(kinds) > 1:
        mutual, most = max(of_agents + of_kinds - float(entr(joint).sum()), 0.0), min(of_agents, of_kinds)
        found["specialization"] = mutual / most if most > 1e-12 else 0.0
    return found | {f"share/{name}": float(share) for name, share in zip(agents, shares, strict=True)}


def routing_row(team: Team, runs: Sequence[Run], category: str) -> dict[str, float]:
    """For evaluation runs. The team's reward also scores each proposal that was not chosen."""
    assert team.reward
    decided = decided_in(floored(runs))
    return routing_measures([one for _, one in decided], best_rewards(team.reward, decided), category)
