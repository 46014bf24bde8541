"""What an agent learns from the run that it is called in.

Scopes ride along as callback handlers, which LangChain hands to every model call below a graph,
through subgraphs, threads and coroutines. They handle no event.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler

from mapl_flow.records import BASE

if TYPE_CHECKING:
    from mapl_flow.engine.gate import Gate
    from mapl_flow.engine.lora import Adapter

# Keys of LangChain's run metadata, for the recorder.
TEAM_KEY = "mapl_flow_team"
VERSION_KEY = "mapl_flow_version"
AGENT_KEY = "mapl_flow_agent"


@dataclass(frozen=True)
class Weights:
    """What a version gives one agent: an adapter, saved or being trained, and the format that it learned."""

    version: str = BASE
    adapter: "Path | Adapter | None" = None
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)


class _Scope(BaseCallbackHandler):
    run_inline = True
    ignore_llm = ignore_chat_model = ignore_chain = ignore_agent = True


@dataclass(eq=False)
class VersionScope(_Scope):
    """Set by a team when a run starts, so that the whole run uses one version."""

    weights: Mapping[tuple[str, str], Weights]  # by agent name and model
    # Where teams are nested, the outermost that lists an agent decides. Handlers come in no fixed order.
    order: int = field(default_factory=count().__next__)


@dataclass(eq=False)
class RolloutScope(_Scope):
    """Set on each run of a job over many tasks."""

    index: int
    seed: int
    gate: "Gate"
    address_of: Callable[[UUID], str]
    # Runs for training are sampled without top-p and top-k, so that what is sampled is what is scored.
    for_training: bool
