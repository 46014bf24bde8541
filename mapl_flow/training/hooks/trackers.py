"""Hooks that send a training's metrics to an experiment tracker, through accelerate."""

import json
import os
from collections.abc import Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from mapl_flow.core.errors import InputError, suggest
from mapl_flow.core.process.extras import require_extra
from mapl_flow.core.versions import Version
from mapl_flow.teams.hooks import Hooks

if TYPE_CHECKING:
    from mapl_flow.training.trainer import Training

# Any one of a tracker's packages will do.
_PACKAGES = {"tensorboard": ("tensorboard", "tensorboardX"), "wandb": ("wandb",), "mlflow": ("mlflow",)}


class Tracker(Hooks):
    """Send a training's settings and metrics to "tensorboard", "wandb" or "mlflow".

    `project` is by default the team's name. TensorBoard's files go under `folder`, by default beside
    the store's weights.
    """

    def __init__(
        self, name: str, *, project: str | None = None, folder: str | os.PathLike[str] | None = None
    ) -> None:
        if name not in _PACKAGES:
            raise InputError(f'There is no tracker "{name}". {suggest(name, _PACKAGES)}')
        self._name, self._project, self._folder = name, project, folder
        self._tracker: Any = None

    def on_train_start(self, training: "Training") -> None:
        # A training that failed has left its run open.
        self._finish()
        # Checked only now, as an app that serves the team need not have the package.
        if not any(map(find_spec, _PACKAGES[self._name])):
            raise InputError(f"It needs a package. Install it with: pip install {self._name}")
        require_extra("train", "A tracker", "accelerate")
        from accelerate import PartialState, tracking

        PartialState()
        project, run = self._project or training.folder.parent.name, training.folder.name
        if self._name == "tensorboard":
            folder = self._folder or training.folder.parents[2] / "tensorboard"
            tracker = tracking.TensorBoardTracker(f"{project}/{run}", folder)
        elif self._name == "wandb":
            tracker = tracking.WandBTracker(project, name=run, id=training.id, resume="allow")
        else:
            # MLflow would report its own use to its makers.
            os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
            tracker = tracking.MLflowTracker(project, run_name=run)
        tracker.start()
        self._tracker = tracker
        record = training.record
        settings = {"algorithm": record.algorithm, "parent": record.parent, **record.config}
        tracker.store_init_configuration(
            {key: v if isinstance(v, str | int | float) else json.dumps(v) for key, v in settings.items()}
        )

    def on_step(self, step: int, metrics: Mapping[str, float]) -> None:
        if self._tracker:
            self._tracker.log(dict(metrics), step=step)

    def on_train_end(self, version: Version) -> None:
        self._finish()

    def _finish(self) -> None:
        tracker, self._tracker = self._tracker, None
        if tracker:
            tracker.finish()


class TensorBoard(Tracker):
    """Write a training's metrics for TensorBoard."""

    def __init__(self, *, project: str | None = None, folder: str | None = None) -> None:
        super().__init__("tensorboard", project=project, folder=folder)


class WandB(Tracker):
    """Send a training's metrics to Weights & Biases."""

    def __init__(self, *, project: str | None = None) -> None:
        super().__init__("wandb", project=project)


class MLflow(Tracker):
    """Send a training's metrics to MLflow."""

    def __init__(self, *, project: str | None = None) -> None:
        super().__init__("mlflow", project=project)
