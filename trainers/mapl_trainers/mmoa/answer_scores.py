"""The team's reward for single answers, kept so that a resumed training does not pay for it again."""

import json
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import replace

from mapl_flow import Run, Training
from mapl_flow.core.records import digest
from mapl_flow.rewards import Reward, reward_name, score
from mapl_flow.rewards.old_names import old_name
from mapl_flow.training.trainer import COLLECTED


class AnswerScores:
    """They are a file of the training. In the store they would pass for ratings of whole runs or agents."""

    def __init__(self, training: Training, reward: Reward, aggregator: str) -> None:
        self._reward, self._name, self._aggregator = reward, reward_name(reward), aggregator
        self._old_name = old_name(reward)
        self._file, self._mark = training.folder / "(scores)", training.folder / COLLECTED
        self._has_runs = training.tasks is not None
        self._lock = threading.Lock()
        self.errors: Counter[str] = Counter()
        self._known: dict[str, float | None] = {}
        for line in self._file.read_text(encoding="ascii").split("\n") if self._file.exists() else ():
            with suppress(ValueError):
                self._known |= json.loads(line)

    def of(self, run: Run, text: str) -> float | None:
        """As if the text were the team's answer. A reward that failed is tried again after a resume."""
        key = digest([self._name, run.id, text])
        if (old := digest([self._old_name, run.id, text])) in self._known and key not in self._known:
            return self._known[old]
        if key not in self._known:
            outputs = {**run.outputs, self._aggregator: text}
            given = score(self._reward, replace(run, output=text, outputs=outputs, feedback=()))
            with self._lock:
                self._known[key] = given.value
                if given.error:
                    self.errors[given.error] += 1
                else:
                    self._keep(key, given.value)
        return self._known[key]

    def discard(self) -> None:
        self._file.unlink(missing_ok=True)
        if not self._has_runs:
            self._mark.unlink(missing_ok=True)

    def _keep(self, key: str, value: float | None) -> None:
        self._mark.touch()
        with self._file.open("a", encoding="ascii") as file:
            # The line break comes first, as a kill may have cut the last line short.
            file.write("\n" + json.dumps({key: value}))
