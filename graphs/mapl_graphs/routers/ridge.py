"""Ridge regression that is cross-fitted: each task can be predicted by weights that never saw it."""

import numpy as np
from numpy.typing import NDArray

from mapl_flow.core.records import Task, derive_seed

Array = NDArray[np.float64]

FOLDS = 5
_PENALTY_OF_FEW = np.array([0.3])
# The last leaves the embeddings out.
_PENALTIES_OF_MANY = np.array([0.1, 0.3, 1, 3, 10, 30, 100, np.inf])


def fold_of(task: Task) -> int:
    return derive_seed("fold", task.input) % FOLDS


def fit_ridge(features: Array, targets: Array, folds: NDArray[np.int64], few: int, counts: Array) -> Array:
    """Weights of shape (FOLDS + 1, features), the first feature being 1. Row f leaves fold f out.

    The last row is fitted to all. `targets` has a row for each too, and `counts` says how much an example
    weighs. The `few` features that come first are fitted on their own, or the penalty that thousands of
    others need would erase them. The others fit what is left, with the penalty that predicts the left-out
    folds best.
    """
    paths, errors = [], np.zeros(len(_PENALTIES_OF_MANY))
    for fold, own in enumerate(targets):
        seen = folds != fold
        paths.append(_two_stages(features[seen], own[seen], few, counts[seen]))
        errors += counts[~seen] @ (features[~seen] @ paths[-1] - own[~seen, None]) ** 2
    best = len(errors) - 1 - errors[::-1].argmin()
    return np.stack([path[:, best] for path in paths])


def _two_stages(features: Array, targets: Array, few: int, counts: Array) -> Array:
    weights = np.zeros((features.shape[1], len(_PENALTIES_OF_MANY)))
    if not len(targets):
        return weights
    means, mean = counts @ features / counts.sum(), counts @ targets / counts.sum()
    scale = np.sqrt(counts / counts.mean())
    centred, rest = (features - means) * scale[:, None], (targets - mean) * scale
    weights[:few] = _ridge(centred[:, :few], rest, _PENALTY_OF_FEW)
    rest = rest - centred[:, :few] @ weights[:few, 0]
    weights[few:] = _ridge(centred[:, few:], rest, _PENALTIES_OF_MANY)
    weights[0] = mean - means[1:] @ weights[1:]
    return weights


def _ridge(x: Array, y: Array, penalties: Array) -> Array:
    """A column of weights for each penalty, from one decomposition of the smaller Gram matrix."""
    wide = len(x) < x.shape[1]
    spectrum, basis = np.linalg.eigh(x @ x.T if wide else x.T @ x)
    solved: Array = basis @ ((basis.T @ (y if wide else x.T @ y))[:, None] / (spectrum[:, None] + penalties))
    return x.T @ solved if wide else solved
