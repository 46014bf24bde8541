"""What an agent that is left out of a replay says instead."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from mapl_flow.core.errors import InputError
from mapl_flow.evaluation.counterfactual.changes import Changes

EMPTY, RESAMPLE = "empty", "resample"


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
