"""Teams of LLM agents that learn from their own runs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mapl_flow import log_records

if TYPE_CHECKING:
    from mapl_flow.agent import Agent
    from mapl_flow.caps import CapError, cap
    from mapl_flow.choices import choose
    from mapl_flow.cluster import on_ray
    from mapl_flow.counterfactual.crediting import Credit, credit
    from mapl_flow.counterfactual.replaying import replay
    from mapl_flow.counterfactual.rules import CallGraph
    from mapl_flow.errors import InputError, MaplFlowError
    from mapl_flow.evaluation import Evaluation, evaluate
    from mapl_flow.formats.exporting import export_logs, to_dataset
    from mapl_flow.formats.importing import import_logs
    from mapl_flow.formats.version_folders import export_version
    from mapl_flow.hooks import Hooks
    from mapl_flow.hooks.auto_train import AutoTrain
    from mapl_flow.hooks.early_stopping import EarlyStopping
    from mapl_flow.hooks.trackers import Tracker
    from mapl_flow.promotion import promote, rollback
    from mapl_flow.recording import record
    from mapl_flow.records import Call, Correction, Feedback, Preference, Run, Score, Task
    from mapl_flow.rewards import checked_by
    from mapl_flow.rewards.judge import Judge
    from mapl_flow.routers.off_policy import RouterEvaluation, evaluate_router
    from mapl_flow.sandbox import is_live
    from mapl_flow.store import Store
    from mapl_flow.store.deleting import Deletion, delete_runs
    from mapl_flow.tasks import read_tasks
    from mapl_flow.team import Team
    from mapl_flow.team_file import load_team
    from mapl_flow.trainer import Trainer, Training
    from mapl_flow.training import train
    from mapl_flow.versions import Artifact, Version

__all__ = [
    "Agent",
    "Artifact",
    "AutoTrain",
    "Call",
    "CallGraph",
    "CapError",
    "Correction",
    "Credit",
    "Deletion",
    "EarlyStopping",
    "Evaluation",
    "Feedback",
    "Hooks",
    "InputError",
    "Judge",
    "MaplFlowError",
    "Preference",
    "RouterEvaluation",
    "Run",
    "Score",
    "Store",
    "Task",
    "Team",
    "Tracker",
    "Trainer",
    "Training",
    "Version",
    "cap",
    "checked_by",
    "choose",
    "credit",
    "delete_runs",
    "evaluate",
    "evaluate_router",
    "export_logs",
    "export_version",
    "import_logs",
    "is_live",
    "load_team",
    "on_ray",
    "promote",
    "read_tasks",
    "record",
    "replay",
    "rollback",
    "to_dataset",
    "train",
]

# Each is imported on first use, so that a command that only reads the store does not wait for LangGraph.
_MODULES = {
    "agent": ("Agent",),
    "caps": ("CapError", "cap"),
    "choices": ("choose",),
    "cluster": ("on_ray",),
    "counterfactual.crediting": ("Credit", "credit"),
    "counterfactual.replaying": ("replay",),
    "counterfactual.rules": ("CallGraph",),
    "errors": ("InputError", "MaplFlowError"),
    "evaluation": ("Evaluation", "evaluate"),
    "formats.exporting": ("export_logs", "to_dataset"),
    "formats.importing": ("import_logs",),
    "formats.version_folders": ("export_version",),
    "hooks": ("Hooks",),
    "hooks.auto_train": ("AutoTrain",),
    "hooks.early_stopping": ("EarlyStopping",),
    "hooks.trackers": ("Tracker",),
    "promotion": ("promote", "rollback"),
    "recording": ("record",),
    "records": ("Call", "Correction", "Feedback", "Preference", "Run", "Score", "Task"),
    "rewards": ("checked_by",),
    "rewards.judge": ("Judge",),
    "routers.off_policy": ("RouterEvaluation", "evaluate_router"),
    "sandbox": ("is_live",),
    "store": ("Store",),
    "store.deleting": ("Deletion", "delete_runs"),
    "tasks": ("read_tasks",),
    "team": ("Team",),
    "team_file": ("load_team",),
    "trainer": ("Trainer", "Training"),
    "training": ("train",),
    "versions": ("Artifact", "Version"),
}

log_records.clean_records(lambda name: name.partition(".")[0] in log_records.OWN_LOGGERS)


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"mapl_flow.{module}"), name)
    raise AttributeError(f"module 'mapl_flow' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
