"""Goes when its last importer has moved."""

from mapl_flow.evaluation.analyses import RouterEvaluation, evaluate_router  # noqa: F401
