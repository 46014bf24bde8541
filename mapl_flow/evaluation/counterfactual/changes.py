"""What a replay is asked to change, and what an agent that is left out says instead."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage

from mapl_flow.core.errors import InputError
from mapl_flow.core.records import Call

EMPTY, RESAMPLE = "empty", "resample"


@dataclass(frozen=True)
class Changes:
    """Keys are agents' names, or whole ids of logged calls."""

    replace: Mapping[str, str | AIMessage] = field(default_factory=dict)
    resample: Collection[str] = ()
    # By an agent's name, the model that gives its fresh answers.
    experts: Mapping[str, BaseChatModel] = field(default_factory=dict)

    def touch(self, call: Call) -> bool:
        keys = (call.id,) if call.kind == "tool" else (call.id, call.agent)
        return any(key in self.replace or key in self.resample for key in keys)


def baseline_of(agent: str, given: Any) -> str:
    text = given.get(agent, EMPTY) if isinstance(given, Mapping) else given
    if not isinstance(text, str):
        raise InputError(f'A baseline must be "empty", "resample" or a text, and not {text!r:.60}.')
    if text not in (EMPTY, RESAMPLE) and (near := get_close_matches(text, (EMPTY, RESAMPLE), 1, 0.75)):
        raise InputError(f'The baseline "{text}" would be said as it is. Did you mean "{near[0]}"?')
    return text


def changes_for(baselines: Mapping[str, str]) -> Changes:
    """What leaves these agents out, each by its baseline."""
    texts = {agent: "" if text == EMPTY else text for agent, text in baselines.items() if text != RESAMPLE}
    return Changes(texts, baselines.keys() - texts.keys())
