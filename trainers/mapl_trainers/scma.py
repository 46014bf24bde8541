"""SCMA (arXiv 2601.21919): one model learns to reason briefly, by cutting up and rating its own reasoning."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import ClassVar, Literal

from pydantic import Field

from mapl_flow import Artifact, Group, InputError, Run, Task, Training
from mapl_flow.data.feedback.groups import by_task
from mapl_flow.models.engine import chat_format
from mapl_graphs.layouts import Roles
from mapl_graphs.reasoners.chain import (
    LEAST,
    MOST,
    Chain,
    chain_in,
    reasoner_tokens,
    usable_replies,
)
from mapl_graphs.reasoners.roles import in_three_roles, reasoner_of
from mapl_trainers import Batch, PolicySettings, Step, policy_step, run_loop
from mapl_trainers.loop.batches import check_can_sample
from mapl_trainers.loop.steps import Metrics
from mapl_trainers.objectives.policy_gradient import shared_episodes

logger = logging.getLogger(__name__)

# A scorer has collapsed if this share of its latest ratings are the same.
_COLLAPSED, _LATEST_RATINGS = 0.9, 50


def waste(lengths: Sequence[int], importance: Sequence[int]) -> int:
    """W: each chunk's tokens, weighted by how far its importance is below the highest."""
    return sum((MOST - rating) * tokens for tokens, rating in zip(lengths, importance, strict=True))


def penalized(
    rewards: Sequence[float], wastes: Sequence[float], alpha: float, correct_at: float
) -> list[float]:
    """`R_acc - alpha * f` for a task's runs. A wrong run gets the whole penalty, so giving up never pays."""
    runs = list(zip(rewards, wastes, strict=True))
    most = max((own for reward, own in runs if reward >= correct_at), default=0) or 1
    return [reward - alpha * (own / most if reward >= correct_at else 1) for reward, own in runs]


class SCMA(PolicySettings):
    """Shorter reasoning: a penalty on the tokens that the model itself rates as unimportant."""

    learns_from: ClassVar = "tasks"

    normalize: bool = True
    """Divide advantages by the group's standard deviation. Without, a small alpha is lost in the noise."""
    penalty: Literal["importance", "flat", "none"] = "importance"
    """flat counts every token alike, and none is plain GRPO. Neither calls the segmenter or the scorer."""
    alpha: float = Field(default=0.1, ge=0)
    """The largest penalty, in units of reward."""
    frozen_scorer: bool = False
    """The segmenter and the scorer are the base model, and are not trained."""
    correct_at: float = 1.0
    """A run is correct if its reward is at least this."""

    def fit(self, training: Training) -> Mapping[str, Artifact]:
        if training.tasks is None:
            raise InputError("scma samples and rates fresh reasoning, so it needs --tasks.")
        reasoner = reasoner_of(training.team)
        if not reasoner.trainable:
            raise InputError(
                f'The reasoner "{reasoner.name}" needs a model that starts with local/, not frozen.'
            )
        training.require_reward()
        training.say_no_labels_used()
        if self.penalty == "importance":
            team = in_three_roles(training.team, frozen=self.frozen_scorer)
            team.check(training.tasks)
        else:
            team = in_three_roles(training.team, frozen=True, alone=True)
        agents = [agent for agent in team.agents.values() if agent.trainable]
        check_can_sample(agents)
        roles, count_tokens = team.layout, chat_format(reasoner.model).count_tokens
        watch = _Watch(learns=isinstance(roles, Roles) and team.agents[roles.scorer].trainable)

        def make_step(batch: Batch[Task]) -> Step:
            runs = batch.sample(team=team)
            rewarded = [run for run in runs if run.reward is not None]
            ended = [run for run in rewarded if run.status == "ok"]
            chains = {run.id: chain_in(run, roles) for run in ended if isinstance(roles, Roles)}
            lengths = {run.id: reasoner_tokens(run, reasoner.name) for run in ended}
            wastes = {
                run: waste(list(map(count_tokens, c.chunks)), c.importance) for run, c in chains.items()
            }
            groups = [self._group(own, wastes or lengths) for own in by_task(rewarded)]
            untied = [group for group in groups if len(set(group.rewards)) > 1]
            episodes = shared_episodes(untied, batch.learners, normalize=self.normalize)
            watch.correct |= any((run.reward or 0) >= self.correct_at for run in rewarded)
            metrics = {"tokens": fmean(lengths.values())} if lengths else {}
            metrics["tied"] = sum(len(g.runs) for g in groups if len(g.runs) > 1 and len(set(g.rewards)) == 1)
            watch.warn_of_form(_LATEST_RATINGS)
            metrics |= watch.rated(list(chains.values()), batch.number)
            return replace(policy_step(self, batch.learners, episodes, runs), metrics=metrics)

        artifacts = run_loop(training, self, training.tasks, make_step, agents=agents)
        if self.penalty != "none" and not watch.correct:
            logger.warning(
                "No run's reward reached %g, so length never counted. See --correct-at.", self.correct_at
            )
        watch.warn_of_form(1)
        training.structure = "single"
        return {reasoner.name: artifacts[reasoner.name]}

    def _group(self, runs: Sequence[Run], wastes: Mapping[str, int]) -> Group:
        most = max(wastes.get(run.id, 0) for run in runs)
        rewards, own = [run.reward or 0.0 for run in runs], [wastes.get(run.id, most) for run in runs]
        alpha = 0 if self.penalty == "none" else self.alpha
        return Group(tuple(runs), tuple(penalized(rewards, own, alpha, self.correct_at)))


class _Watch:
    """The reward pays the scorer for rating everything 5, after which there is no penalty."""

    def __init__(self, *, learns: bool) -> None:
        self.correct = self._warned = False
        self._advice = "--frozen-scorer, or " * learns + "a stronger model as the scorer"
        self._ratings: list[int] = []
        self._unusable: set[str] = set()
        self._usable: dict[str, list[bool]] = {"segmenter": [], "scorer": []}

    def rated(self, chains: Sequence[Chain], step: int) -> Metrics:
        metrics = {}
        for role, own in usable_replies(chains).items():
            self._usable[role] += own
            metrics[f"usable/{role}"] = fmean(own)
        ratings = [rating for chain in chains if chain.scorer_usable for rating in chain.importance]
        metrics |= {
            f"ratings/{r}": ratings.count(r) / len(ratings) for r in range(LEAST, MOST + 1) if ratings
        }
        self._ratings = (self._ratings + ratings)[-max(_LATEST_RATINGS, len(ratings)) :]
        if len(self._ratings) >= _LATEST_RATINGS and not self._warned:
            ((rating, count),) = Counter(self._ratings).most_common(1)
            if count >= _COLLAPSED * len(self._ratings):
                self._warned = True
                effect = "there is next to no penalty" if rating == MOST else "the penalty is a flat one"
                logger.warning(
                    "The scorer has collapsed at step %d: %d of its last %d ratings are %d, so %s. Try %s.",
                    *(step, count, len(self._ratings), rating, effect, self._advice),
                )
        return metrics

    def warn_of_form(self, least: int) -> None:
        """Once for each role, when it has given at least this many replies."""
        for role, own in self._usable.items():
            if len(own) >= least and fmean(own) < 0.5 and role not in self._unusable:
                self._unusable.add(role)
                logger.warning(
                    "Only %d of the %s's %d replies were usable, so the penalty is mostly a flat one. If its "
                    'calls did not fail, use a stronger model, or a local one with "constrain: true".',
                    *(sum(own), role, len(own)),
                )
