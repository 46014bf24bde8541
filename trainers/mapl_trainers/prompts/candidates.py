"""A candidate, as GEPA wants it: texts by name. Each agent has its instructions and its examples."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace

from mapl_flow import Team
from mapl_flow.core.versions import AgentSettings, Example

Candidate = dict[str, str]
INSTRUCTIONS, EXAMPLES = "instructions", "examples"


def component(agent: str, kind: str) -> str:
    return f"{agent}.{kind}"


def starting_candidate(agents: Iterable[str], team: Team) -> Candidate:
    texts = {}
    for agent in agents:
        own = team.settings.get(agent, AgentSettings())
        texts[component(agent, INSTRUCTIONS)] = own.instructions or ""
        texts[component(agent, EXAMPLES)] = examples_text(own.examples)
    return texts


def examples_text(examples: Sequence[Example]) -> str:
    return json.dumps(list(map(asdict, examples)), ensure_ascii=False)


def examples_of(candidate: Candidate, agent: str) -> tuple[Example, ...]:
    return tuple(map(Example.from_json, json.loads(candidate[component(agent, EXAMPLES)])))


def settings_of(candidate: Candidate, team: Team) -> Mapping[str, AgentSettings]:
    """An agent keeps the model and the sampling that it has in the team's version."""
    found = dict(team.settings)
    for agent in _agents(candidate):
        instructions = candidate[component(agent, INSTRUCTIONS)] or None
        own = found.get(agent, AgentSettings())
        found[agent] = replace(own, instructions=instructions, examples=examples_of(candidate, agent))
    return {agent: own for agent, own in found.items() if own != AgentSettings()}


def changed_agents(before: Candidate, after: Candidate) -> list[str]:
    return _agents(name for name in after if after[name] != before[name])


def _agents(components: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(name.rpartition(".")[0] for name in components))
