"""A reward model that a training saved, as any team's reward."""

import json
import threading
from pathlib import Path
from typing import TYPE_CHECKING

from mapl_flow.core.errors import InputError
from mapl_flow.core.lineage import in_causal_order, text_of
from mapl_flow.core.records import Call, Run, Task, digest
from mapl_flow.core.text.files import read_text
from mapl_flow.models.engine import chat_format, engine_for
from mapl_flow.models.engine.requests import Example

if TYPE_CHECKING:
    from mapl_flow.models.engine.heads import Scorer

MANIFEST = "reward_model.json"
FORMAT = 1


class RewardModel:
    """Its values have no natural zero or unit. Only their differences within a task were trained."""

    __name__ = "reward_model"

    def __init__(self, folder: Path) -> None:
        try:
            manifest = json.loads(read_text(folder / MANIFEST))
            self._model, written = str(manifest["model"]), manifest["format"]
        except (InputError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{folder} is not a reward model. Give the reward_model folder of a version."
            ) from error
        if written != FORMAT:
            raise InputError(
                f"The reward model {folder} was written by a newer mapl-flow. Upgrade to use it."
            )
        # Tells it from other reward models, in the name that its values are stored under.
        self.args = (digest(manifest),)
        self._folder, self._lock = folder, threading.Lock()
        self._scorer: Scorer | None = None

    def check(self, *_: object) -> None:
        chat_format(self._model)

    def __call__(self, task: Task, run: Run) -> float:
        from mapl_flow.models.engine.heads import Scorer

        with self._lock:
            self._scorer = self._scorer or Scorer.load(engine_for(self._model), self._folder)
        return self._scorer.values([joint_history(run, self._model)])[0]


def joint_history(run: Run, model: str) -> Example:
    """What the team was asked, and then all that it said and did. Raises CallError if that is too long.

    A task's other columns are read only where a prompt shows them, as they may hold the answer.
    """
    calls = [call for call in in_causal_order(run.calls) if call.status != "abandoned"]
    first = (text_of(call.messages[-1:]) for call in calls if call.kind == "model" and not call.parents)
    prompts = dict.fromkeys(
        text.replace(run.input, "...") for text in first if run.input and text != run.input
    )
    asked = "\n\n".join(filter(None, [text_of(run.task.messages), *prompts, f"Task: {run.input}"]))
    said = "".join(f"\n\n{_line(call)}" for call in calls) or f"\n\n{run.output}"
    return chat_format(model).encode_text(asked, said)


def _line(call: Call) -> str:
    asked = [
        f"{c['function']['name']}({c['function']['arguments']})" for c in call.tool_calls if not call.tool
    ]
    return f"{call.tool or call.agent}: {' '.join(filter(None, [call.output, *asked]))}"
