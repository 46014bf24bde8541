"""A hook that ends a training once a metric has stopped improving."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from statistics import fmean
from typing import TYPE_CHECKING, Literal

from mapl_flow.core.errors import InputError, finite, suggest
from mapl_flow.teams.hooks import Hooks, check_count

if TYPE_CHECKING:
    from mapl_flow.training.trainer import Training

logger = logging.getLogger(__name__)


class EarlyStopping(Hooks):
    """End a training once its reward, or else its loss, has not improved for `patience` steps.

    One step's batch is noisy, so the mean of the last `window` steps is watched. The version has the
    weights of the last step. `best` is by default "min" for a loss and "max" for any other metric.
    """

    def __init__(
        self,
        metric: str | None = None,
        *,
        patience: int = 5,
        window: int = 3,
        min_delta: float = 0.0,
        best: Literal["min", "max"] | None = None,
    ) -> None:
        if best not in (None, "min", "max"):
            raise InputError(f'best must be "min" or "max", and not {best!r:.60}.')
        self._metric, self._best = metric, best
        self._patience, self._window = check_count("patience", patience), check_count("window", window)
        self._min_delta = finite(min_delta, "min_delta")

    def on_train_start(self, training: "Training") -> None:
        self._training = training
        self._values: dict[str, list[float]] = defaultdict(list)
        self._warned = False

    def on_step(self, step: int, metrics: Mapping[str, float]) -> None:
        wanted = self._metric or ("reward" if "reward" in metrics or "reward" in self._values else "loss")
        # A trainer that takes its agents in turn has a metric for each, such as "loss/billing".
        names = [wanted] if wanted in metrics else [n for n in metrics if n.startswith(f"{wanted}/")]
        if not names and not self._values and not self._warned:
            self._warned = True
            logger.warning('Early stopping finds no metric "%s". %s', wanted, suggest(wanted, metrics))
        for name in names:
            lower = self._best == "min" if self._best else "loss" in name
            self._values[name].append(-metrics[name] if lower else metrics[name])
        if names and all(self._steps_since_best(self._values[name]) >= self._patience for name in names):
            self._training.stop(f"{names[0]} has not improved for {self._patience} steps")

    def _steps_since_best(self, values: list[float]) -> int:
        best, since = float("-inf"), 0
        for end in range(self._window, len(values) + 1):
            mean = fmean(values[end - self._window : end])
            best, since = (mean, 0) if mean > best + self._min_delta else (best, since + 1)
        return since
