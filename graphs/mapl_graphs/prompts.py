"""An agent's prompt: its own template, and what its role adds to that."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from mapl_flow.core.records import Task, spelled
from mapl_flow.core.text.templates import fill, placeholders
from mapl_flow.models.agent import Agent

logger = logging.getLogger(__name__)

COMBINE = "Combine the answers above into one best answer. Some may be wrong. Reply with that answer alone."


@dataclass(frozen=True)
class Briefing:
    """What a structure tells an agent at one node."""

    # Answers that follow the template, unless it places them itself.
    sees: Sequence[str] = ()
    # What to do with them. It is added only if some answer is.
    instruction: str = ""
    # Always added, where the structure has to read the reply.
    reply_format: str = ""
    # Answers that only the template can place. Each is empty until its agent has answered.
    may_name: Sequence[str] = ()
    # Whether a template that places some of `sees` is still given the rest.
    adds_the_rest: bool = True
    # Shown beside an answer's label.
    weights: Mapping[str, float] = field(default_factory=dict)

    def prompt(self, agent: Agent, task: Task, answers: Mapping[str, str]) -> str:
        def listed(names: Sequence[str]) -> str:
            labels = {name: "Your answer" if name == agent.name else f"Answer from {name}" for name in names}
            for name in labels.keys() & self.weights.keys():
                labels[name] += f" (weight {self.weights[name]:.2f})"
            return "\n\n".join(f"{label}:\n{answers.get(name, '')}" for name, label in labels.items())

        shown = {name: answers.get(name, "") for name in (*self.sees, *self.may_name)}
        if shown:
            shown["previous"] = listed(self.sees)
        text = fill(agent.prompt, {**task.fields, **shown, "input": task.input}, agent.name)

        known = {**task.fields, **shown}.keys()
        placed = (shown.keys() - {"input"}) & {spelled(name, known) for name in placeholders(agent.prompt)}
        done = "previous" in placed or (placed and not self.adds_the_rest)
        rest = [] if done else [name for name in self.sees if name not in placed]
        added = [listed(rest), self.instruction if rest else "", self.reply_format]
        return "\n\n".join([text, *filter(None, added)])


def warn_if_blind(agent: Agent) -> None:
    if not placeholders(agent.prompt):
        logger.warning('Agent "%s" is never shown the task. Put {input} in its prompt.', agent.name)
