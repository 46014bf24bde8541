"""A version: what one training or one edit changed in a team, and what it was made from."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from mapl_flow.core.records import BASE, now

LATEST = "latest"
LIVE = "live"
# The kinds of artifact that are listed under an agent's name.
OF_AN_AGENT = ("adapter", "weights")
# The `algorithm` of a version that no trainer made.
BY_HAND = "by hand"
# A run that tries an example or is given a logged start has the tag "quotes:SOURCE".
# It is deleted with that source.
QUOTES = "quotes:"


@dataclass(frozen=True)
class Artifact:
    """A folder that a trainer wrote. An `adapter` is a PEFT folder and `weights` a whole model.

    Both are listed under their agent's name.
    """

    kind: str
    path: Path

    def __fspath__(self) -> str:
        return str(self.path)


@dataclass(frozen=True)
class Example:
    """A request, and the answer that an agent should give to it. `tool_calls` are in OpenAI's form."""

    input: str
    output: str
    tool_calls: tuple[dict[str, Any], ...] = ()
    # The id of the logged run that it quotes, or else of the task. Deleting that takes the example away.
    source: str | None = field(default=None, compare=False, repr=False)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Example":
        return cls(**{**stored, "tool_calls": tuple(stored["tool_calls"])})

    def as_text(self) -> str:
        made = (one["function"] for one in self.tool_calls)
        calls = [f"(Call the tool {one['name']} with {one['arguments']})" for one in made]
        answer = "\n".join(filter(None, [self.output, *calls]))
        return f"Request: {self.input}\nGood answer: {answer}"


@dataclass(frozen=True)
class AgentSettings:
    """What a version changes in each call of one agent. What is None stays as the app has it."""

    instructions: str | None = None
    examples: tuple[Example, ...] = ()
    model: str | None = None
    temperature: float | None = None
    max_tokens: int | None = None

    def __bool__(self) -> bool:
        return bool(self.given)

    @property
    def given(self) -> dict[str, Any]:
        """Those that are set."""
        return {key: value for key, value in vars(self).items() if value not in (None, (), "")}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "AgentSettings":
        return cls(**{**stored, "examples": tuple(map(Example.from_json, stored["examples"]))})


@dataclass(frozen=True)
class Version:
    team: str
    name: str
    algorithm: str
    steps: int
    artifacts: Mapping[str, Artifact]
    # How each `Agent` was declared at the time, by name. Its model and chat_template_kwargs bind its adapter.
    # A "student" has taken over the role from the model that the team declares.
    agents: Mapping[str, Mapping[str, Any]] = field(repr=False)
    config: Mapping[str, Any] = field(repr=False)
    training: str = field(repr=False)
    parent: str = BASE
    # The structure that its agents were trained in, if that is not the team's own.
    structure: str | None = field(default=None, repr=False)
    reward: str | None = field(default=None, repr=False)
    runs: tuple[str, ...] = field(default=(), repr=False)
    # Hashes of the inputs that it or an ancestor trained on, so that an evaluation can notice them.
    inputs: tuple[str, ...] = field(default=(), repr=False)
    created_at: datetime = field(default_factory=now, repr=False)
    # By the name that an agent's calls are recorded under. It holds those that it inherits too.
    settings: Mapping[str, AgentSettings] = field(default_factory=dict, repr=False)

    def __str__(self) -> str:
        return self.name

    @property
    def examples(self) -> list[Example]:
        return [one for own in self.settings.values() for one in own.examples]

    def without(self, examples: Collection[Example]) -> "Version":
        left = {
            agent: replace(own, examples=tuple(one for one in own.examples if one not in examples))
            for agent, own in self.settings.items()
        }
        return replace(self, settings={agent: own for agent, own in left.items() if own})
