"""What a trainer gives the loop for one batch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from mapl_flow.core.errors import InputError, MaplFlowError
from mapl_flow.core.records import Run
from mapl_flow.data.feedback.groups import group_runs
from mapl_flow.training.trainer import Training
from mapl_trainers.loop.lengths import lengths

Metrics = Mapping[str, float]


@dataclass(frozen=True)
class Step:
    """Each of `updates` adds gradients and returns metrics with a "loss". The optimizers step after each.

    `runs` are those that it learns from, and `sampled` the fresh ones whose rewards are to be reported.
    With no update, `idle` says why. `broken` is for a batch in which no run could be scored. The loop
    works both out from `sampled`.
    """

    updates: Sequence[Callable[[], Metrics]]
    runs: Sequence[Run]
    sampled: Sequence[Run] = ()
    metrics: Metrics = field(default_factory=dict)
    idle: str = ""
    broken: bool = False


class NotFinite(MaplFlowError):
    """The weights may have diverged, so they must not replace the last checkpoint."""

    def __init__(self, what: str, step: int) -> None:
        super().__init__(
            f"{what} is not finite at step {step}, so the training stopped. "
            "Lower the learning rate, and check the size of the rewards."
        )


def nothing_to_learn(training: Training, what: str, why: str) -> InputError:
    team, algorithm = training.team.name, training.record.algorithm
    return InputError(f'Team "{team}" has no {what} that {algorithm} can learn from. {why}')


def with_rewards(step: Step) -> Step:
    """With the metrics of the runs that it sampled, and why it may have nothing to learn from them."""
    if not step.sampled:
        return step
    counts, scores = group_runs(step.sampled)[1], mean_scores(step.sampled)
    lost = {"failed": counts.failed, "unrewarded": counts.unrewarded, "tied": counts.tied}
    metrics = {**scores, **lengths(step.sampled), **lost, **step.metrics}
    return replace(
        step, metrics=metrics, idle=step.idle or counts.explain(), broken=step.broken or not scores
    )


def mean_scores(runs: Sequence[Run]) -> dict[str, float]:
    scores = [
        {"reward": run.reward, **{f"reward/{k}": v for k, v in run.metrics.items()}}
        for run in runs
        if run.reward is not None
    ]
    names = dict.fromkeys(name for score in scores for name in score)
    return {name: fmean(score[name] for score in scores if name in score) for name in names}
