"""From each agent's credit to its advantage."""

from collections.abc import Mapping, Sequence

import torch

from mapl_flow import Run, group_runs
from mapl_flow.data.feedback.groups import by_task
from mapl_trainers import Episode
from mapl_trainers.objectives.losses import group_advantages

NO_CREDIT = (
    "The runs were rewarded, but no agent that can learn made a difference to that. "
    "See what each adds with: mapl-flow credit"
)


def centred(runs: Sequence[Run], credits: Mapping[str, Mapping[str, float]]) -> list[Episode]:
    """Each agent's credit, by the run's id, less its mean in the task's other runs, if it has any.

    A task on which no agent is left with an advantage is skipped.
    """
    episodes = []
    for group in by_task(run for run in runs if run.id in credits):
        advantages: dict[str, dict[str, float]] = {run.id: {} for run in group}
        for agent in dict.fromkeys(agent for run in group for agent in credits[run.id]):
            own = [run.id for run in group if agent in credits[run.id]]
            values = torch.tensor([credits[run][agent] for run in own], dtype=torch.float64)
            for run, value in zip(own, group_advantages(values) if len(own) > 1 else values, strict=True):
                advantages[run][agent] = float(value)
        if any(any(own.values()) for own in advantages.values()):
            episodes += [Episode(run, advantages[run.id]) for run in group]
    return episodes


def why_no_credit(runs: Sequence[Run]) -> str:
    """A task's only run is usable too, as credit needs no other."""
    counts = group_runs(runs)[1]
    return NO_CREDIT if counts.usable or counts.alone else counts.explain()
