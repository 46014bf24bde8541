"""Which runs can train a gate, and by what: a score for each answer, or the team's reward."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from mapl_flow import InputError, Run, Training
from mapl_flow.core.failures import floored
from mapl_flow.core.process.threads import as_each_ends
from mapl_flow.core.sources import choose_source, reward_from
from mapl_flow.data.feedback.groups import content_order, is_teams_work
from mapl_flow.rewards import REWARDS_AT_ONCE
from mapl_graphs.gate import Gate
from mapl_graphs.layouts import Layers
from mapl_graphs.routers.ridge import FOLDS, fit_ridge, fold_of
from mapl_trainers.mmoa.answer_scores import AnswerScores
from mapl_trainers.mmoa.examples import Lessons, answers_by_layer, explored_draws, lesson_of

logger = logging.getLogger(__name__)

FEWEST = 20

Scores = list[dict[str, float]]


@dataclass(frozen=True)
class Signal:
    """`runs` are the rows of `lessons`, without their calls."""

    runs: Sequence[Run]
    lessons: Lessons
    by_scores: bool


def check_skips(layout: Layers) -> None:
    if layout.count < 3 or layout.active == len(layout.proposers):
        raise InputError(
            "The gate skips no agent here, so the team's reward cannot train it. Add --score-answers, "
            'or give the team 3 or more "layers" and fewer "active" agents.'
        )


def read_signal(
    training: Training,
    logged: Sequence[Run],
    gate: Gate,
    layout: Layers,
    source: str | None,
    scorer: AnswerScores | None,
) -> Signal:
    """By `scorer` on each answer, else by rewards that name agents, else by the team's reward.

    Of the last two, it takes whichever more runs have.
    """
    ended = [run for run in logged if run.status == "ok"]
    rated = sum(len({f.agent for f in run.feedback if f.value is not None} - {None}) > 1 for run in ended)
    by_scores = bool(scorer) or rated >= max(sum(run.reward is not None for run in ended), 1)
    source = "" if scorer else choose_source(ended, source, of_agents=by_scores)
    if not by_scores:
        check_skips(layout)
        own = floored([run for run in logged if is_teams_work(run)], source)
        ended = [run for run in own if run.status == "ok" or run.feedback]

    rows: list[tuple[Run, Lessons]] = []
    with training.progress("Reading runs", len(ended)) as bar:
        for run, scores in _scored(training.with_calls(ended), layout, source if by_scores else None, scorer):
            bar.advance()
            rewarded = reward_from(run, source) is not None and explored_draws(run, layout)
            if any(len(layer) > 1 for layer in scores) if by_scores else rewarded:
                rows.append((replace(run, calls=()), lesson_of(run, gate, layout, scores)))
    lack = (
        "scores for two answers of a layer" if by_scores else "a reward, or draws in which the gate explored"
    )
    if scorer and scorer.errors:
        lack += f" (the reward failed: {scorer.errors.most_common(1)[0][0]})"
    if len(rows) < FEWEST:
        raise InputError(
            f'Team "{training.team.name}" has {len(rows)} runs that can train a gate, which needs {FEWEST}.'
            f" Of the others, {len(logged) - len(ended)} failed and {len(ended) - len(rows)} lack {lack}. "
            'Get more with mapl-flow run or --tasks, and the option "explore: true" if it has a gate already.'
        )
    if len(rows) < len(ended):
        logger.warning(
            "%d of %d runs are left out, as they lack %s.", len(ended) - len(rows), len(ended), lack
        )
    rated = sum(bool(run.ratings) for run in logged)
    training.say_labels_used(sum(bool(run.ratings) for run, _ in rows) * (source == "person"), rated, "run")
    rows.sort(key=lambda row: content_order(row[0]))
    runs, lessons = [run for run, _ in rows], Lessons.joined([lesson for _, lesson in rows])
    if by_scores and not (lessons.scores.unsqueeze(-1) > lessons.scores.unsqueeze(-2)).any():
        raise InputError(
            f"In all {len(runs)} runs the answers of each layer tie, so there is nothing to learn from. "
            "Use a reward that tells them apart."
        )
    return Signal(runs, lessons if by_scores else _with_advantages(lessons, runs, source), by_scores)


def _scored(
    runs: Iterable[Run], layout: Layers, source: str | None, scorer: AnswerScores | None
) -> Iterator[tuple[Run, Scores]]:
    def scored(run: Run) -> tuple[Run, Scores]:
        def of_answer(agent: str, text: str) -> float | None:
            return scorer.of(run, text) if scorer else reward_from(run, source or "", agent)

        history = [] if source is None else answers_by_layer(run, layout)
        given = [{agent: of_answer(agent, text) for agent, text in answers.items()} for answers in history]
        return run, [{agent: value for agent, value in layer.items() if value is not None} for layer in given]

    if not scorer:
        return map(scored, runs)
    return (done for _, done in as_each_ends((partial(scored, run) for run in runs), REWARDS_AT_ONCE))


def _with_advantages(lessons: Lessons, runs: Sequence[Run], source: str) -> Lessons:
    """`R - b`, where b is predicted from the task alone, by weights that were fitted without it."""
    rewards = np.array([reward_from(run, source) for run in runs], float)
    if (rewards == rewards[0]).all():
        raise InputError(
            f"All {len(runs)} runs have the reward {rewards[0]:g}, so there is nothing to learn from. "
            "Use a reward that tells them apart."
        )
    features = np.column_stack([np.ones(len(runs)), lessons.tasks.numpy()])
    folds = np.array([fold_of(run.task) for run in runs])
    weights = fit_ridge(features, np.tile(rewards, (FOLDS + 1, 1)), folds, 1, np.ones(len(runs)))
    return replace(
        lessons, advantages=torch.tensor(rewards - (features * weights[folds]).sum(axis=1)).float()
    )
