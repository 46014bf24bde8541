"""What the reward predictor reads of a task and its proposals. Saved routers depend on this order."""

import math
from collections.abc import Sequence

import numpy as np

from mapl_flow.core.records import Task
from mapl_graphs.encoders import Encoder
from mapl_graphs.routers.decisions import Options
from mapl_graphs.routers.ridge import Array
from mapl_graphs.verdicts import conclusion


def few_features(agents: int, reads_proposals: bool) -> int:
    """How many features come before those that are embeddings."""
    return 1 + agents + (5 + agents**2) * reads_proposals


def features_of(
    task: Task, options: Options, agents: Sequence[str], encoder: Encoder, reads_proposals: bool
) -> Array:
    """A row for each option. A task's other columns are not read, as they may hold its answer."""
    asked, rows = encoder(task.input), []
    for name in options:
        agent = np.array([name == one for one in agents], float)
        few, many = [np.ones(1), agent], [asked, np.outer(agent, asked).ravel()]
        if reads_proposals:
            text = options[name] or ""
            said = encoder(text)
            others = {other: theirs or "" for other, theirs in options.items() if other != name}
            agrees = np.array(
                [one in others and conclusion(others[one]) == conclusion(text) for one in agents]
            )
            company = max(len(others), 1)
            likeness = sum(float(said @ encoder(theirs)) for theirs in others.values()) / company
            facts = [
                said @ asked,
                math.log1p(len(text)) / 4,
                not text.strip(),
                agrees.sum() / company,
                likeness,
            ]
            few += [np.array(facts, float), np.outer(agent, agrees).ravel() / 2]
            many += [said, said * asked * math.sqrt(encoder.width) / 2]
        rows.append(np.concatenate([*few, *many]))
    return np.stack(rows)
