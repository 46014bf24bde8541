"""What a replay is asked to change."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from langchain_core.messages import AIMessage

from mapl_flow.core.records import Call


@dataclass(frozen=True)
class Changes:
    """Keys are agents' names, or whole ids of logged calls."""

    replace: Mapping[str, str | AIMessage] = field(default_factory=dict)
    resample: Collection[str] = ()

    def __bool__(self) -> bool:
        return bool(self.replace or self.resample)

    def touch(self, call: Call) -> bool:
        keys = (call.id,) if call.kind == "tool" else (call.id, call.agent)
        return any(key in self.replace or key in self.resample for key in keys)
