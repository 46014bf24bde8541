"""How one version's settings differ from another's, as text."""

from dataclasses import dataclass, fields
from typing import Any

from mapl_flow.core.versions import AgentSettings, Version


@dataclass(frozen=True)
class Difference:
    """One setting of one agent. An empty text stands for one that is not set."""

    agent: str
    setting: str
    before: str
    after: str


def differences(version: Version | None, other: Version | None) -> list[Difference]:
    """From `other` to `version`. None is base."""
    new, old = _texts(version), _texts(other)
    found = (Difference(*key, old.get(key, ""), new.get(key, "")) for key in {**new, **old})
    order = [one.name for one in fields(AgentSettings)]
    changed = (one for one in found if one.before != one.after)
    return sorted(changed, key=lambda one: (one.agent, order.index(one.setting)))


def _texts(version: Version | None) -> dict[tuple[str, str], str]:
    if not version:
        return {}
    students = {(name, "model"): own["model"] for name, own in version.agents.items() if own.get("student")}
    given = ((name, *pair) for name, own in version.settings.items() for pair in own.given.items())
    return students | {(name, key): _text(value) for name, key, value in given}


def _text(value: Any) -> str:
    return "\n\n".join(one.as_text() for one in value) if isinstance(value, tuple) else str(value)
