"""A learned router: it predicts each agent's reward, and prefers the highest."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from scipy.special import softmax

from mapl_flow.core.records import Task
from mapl_graphs.encoders import encoder_for
from mapl_graphs.routers.decisions import Decision, Options
from mapl_graphs.routers.features import features_of, few_features
from mapl_graphs.routers.ridge import FOLDS, Array, fit_ridge, fold_of

_SETTINGS, _WEIGHTS = "router.json", "weights.npy"
_MOST_COUNTED = 100
_READING = ("agents", "reads_proposals", "encoder")


@dataclass(frozen=True, eq=False)
class LearnedRouter:
    """With no `weights` it predicts 0 for all. `tau` and `epsilon` are above 0 only while it is trained."""

    agents: tuple[str, ...]
    reads_proposals: bool
    encoder: str
    # Taken off an agent's predicted reward when choosing: for its cost, say.
    handicaps: Mapping[str, float] = field(default_factory=dict)
    weights: Array | None = None  # as `fit_ridge` gives them
    tau: float = 0.0
    epsilon: float = 0.0

    def prepare(self) -> None:
        encoder_for(self.encoder)

    def values(self, task: Task, options: Options, *, unseen: bool = False) -> Array:
        """Each option's predicted reward. `unseen` takes the weights that were fitted without this task."""
        if self.weights is None:
            return np.zeros(len(options))
        values: Array = self._features(task, options) @ self.weights[fold_of(task) if unseen else FOLDS]
        return values

    def probabilities(self, options: Options, values: Array) -> Array:
        """`(1 - epsilon) softmax(values / tau) + epsilon / K`. At a `tau` of 0 the largest take all."""
        net = values - [self.handicaps.get(name, 0.0) for name in options]
        best = net >= net.max() - 1e-12
        chances: Array = softmax(net / self.tau) if self.tau else best / best.sum()
        return (1 - self.epsilon) * chances + self.epsilon / len(options)

    def route(self, task: Task, options: Options, *, unseen: bool = False) -> Array:
        return self.probabilities(options, self.values(task, options, unseen=unseen))

    def fitted(self, decisions: Sequence[Decision], on_read: Callable[[], None] = lambda: None) -> Self:
        """Fitted to the chosen agents' rewards. Weights that it has are corrected, and not forgotten."""
        if not decisions:
            return self
        rows = []
        for one in decisions:
            rows.append(self._features(one.task, one.options)[one.index].astype(np.float32))
            on_read()
        features = np.array(rows, float)
        start = np.zeros((FOLDS + 1, features.shape[1])) if self.weights is None else self.weights
        unexplained = np.array([one.reward for one in decisions]) - start @ features.T
        folds = np.array([fold_of(one.task) for one in decisions])
        few = few_features(len(self.agents), self.reads_proposals)
        # Or an agent that the logged router gave the easy tasks would look like the best one.
        counts = np.array([min(1 / one.probabilities[one.index], _MOST_COUNTED) for one in decisions])
        return replace(self, weights=start + fit_ridge(features, unexplained, folds, few, counts))

    def can_read(self, decision: Decision) -> bool:
        return decision.options.keys() <= set(self.agents) and decision.has_proposals >= self.reads_proposals

    def reads_as(self, other: "LearnedRouter") -> bool:
        """Whether their weights mean the same."""
        return all(getattr(self, key) == getattr(other, key) for key in _READING)

    def save(self, folder: Path) -> None:
        assert self.weights is not None
        folder.mkdir(exist_ok=True)
        kept = {key: getattr(self, key) for key in (*_READING, "handicaps")}
        (folder / _SETTINGS).write_text(json.dumps({"format": 1, **kept}, indent=1), encoding="utf-8")
        np.save(folder / _WEIGHTS, self.weights)

    @classmethod
    def load(cls, folder: Path, kept: Mapping[str, Any]) -> Self:
        weights = np.load(folder / _WEIGHTS, allow_pickle=False)
        return cls(
            tuple(kept["agents"]), kept["reads_proposals"], kept["encoder"], kept["handicaps"], weights
        )

    def _features(self, task: Task, options: Options) -> Array:
        return features_of(task, options, self.agents, encoder_for(self.encoder), self.reads_proposals)
