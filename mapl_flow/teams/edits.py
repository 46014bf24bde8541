"""Telling whether a team has been edited since it made some runs, and how."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from langchain_core.utils.function_calling import convert_to_openai_tool

from mapl_flow.core.lineage import text_of
from mapl_flow.core.process.fingerprints import fingerprint
from mapl_flow.core.process.object_settings import PLUMBING, files_read_by
from mapl_flow.core.process.outside_reads import file_hash
from mapl_flow.core.records import LOCAL, Call, Run, digest
from mapl_flow.core.redaction import Cleaner
from mapl_flow.models.agent import Agent
from mapl_flow.runtime.effects.reach import within_reach
from mapl_flow.runtime.replies import sampling_settings
from mapl_flow.teams.team import Team

# Starts an entry that only helps to word an edit. A file that is renamed changes those, and is no edit.
_DETAIL = "~"
_SAMPLE_BYTES = 2**16
_MOST_NAMED = 5


def team_fingerprint(team: Team, *, training: bool = False, may_import: bool = True) -> list[str]:
    """An entry for each thing that shapes the team's answers: its hash, a space, and what it is called."""
    structure, given = team.structure
    options = dict(given)
    # A structure may take agents as roles, which then are none of the team's.
    agents = {agent.name: agent for agent in options.pop("agents", ())} | dict(team.agents)
    parts: dict[str, Any] = {"the list of agents": tuple(agents)}
    for name, agent in agents.items():
        own = _settings(agent) | ({"frozen": agent.frozen, "adapter": agent.adapter} if training else {})
        parts |= {f'"{key}" of agent "{name}"': value for key, value in own.items()}
    if structure:
        parts |= {"the structure": structure, **{f'the option "{key}"': one for key, one in options.items()}}
    else:
        parts |= {"the graph": team.plain, '"input"': team.input, '"output"': team.output}
        parts |= {"the graph's factory": team.factory.make} if team.factory else {}
    entries = []
    for label, value in parts.items():
        known = partial(_as_agent, team)
        found = fingerprint(value, ignored=PLUMBING, known=known, outside=True, may_import=may_import)
        entries.append(f"{found.hash[:12]} {label}")
        entries += [f"{_DETAIL}{own[:12]} {part}" for part, own in found.parts.items()]
    return list(dict.fromkeys(entries))


def team_hash(team: Team) -> str:
    """It changes with any edit. It runs none of the app's code, which a job must guard."""
    entries = team_fingerprint(team, may_import=False)
    # A resume goes on with what a deep agent has noted, but earlier scores are of another app.
    noted = (found for one in within_reach([team.plain]) for found in files_read_by(one, "Memory"))
    entries += {name + file_hash(file) for name, file in noted}
    return digest(sorted(entry for entry in entries if not entry.startswith(_DETAIL)))


def edits_since(before: Sequence[str], now: Sequence[str]) -> list[str]:
    """What differs between two fingerprints."""
    differing = [entry for entry in (*now, *before) if (entry in before) != (entry in now)]
    edits = [_label(entry) for entry in differing if not entry.startswith(_DETAIL)]
    in_both = set(map(_label, before)) & set(map(_label, now))
    details = [_label(entry) for entry in differing if entry.startswith(_DETAIL) and _label(entry) in in_both]
    return list(dict.fromkeys([*edits, *details])) if edits else []


def edits_shown_by(run: Run, team: Team) -> list[str]:
    """For a run of release 0.1, which kept no fingerprint: what its calls prove to have been edited."""
    # Any other graph may send an agent what it likes.
    is_plain = bool(team.structure[0]) and not team.layout and team.roles == list(team.agents)
    calls = {call.agent: call for call in reversed(run.calls) if call.kind == "model" and call.status == "ok"}
    edits = ["the list of agents"] if is_plain and calls.keys() - team.agents.keys() else []
    for name in calls.keys() & team.agents.keys():
        agent, call = team.agents[name], calls[name]
        keys = ["model"] if call.model and _short(call.model) != _short(agent.model) else []
        keys += _unlike(agent, call, run) if is_plain else []
        edits += [f'"{key}" of agent "{name}"' for key in keys]
    return sorted(edits)


def listed(edits: Sequence[str]) -> str:
    more = len(edits) - _MOST_NAMED
    return ", ".join(edits[:_MOST_NAMED]) + f" and {more} more" * (more > 0)


def _label(entry: str) -> str:
    return entry.partition(" ")[2]


def _as_agent(team: Team, value: Any) -> Any:
    """The team's own agents have entries of their own."""
    if not issubclass(type(value), Agent):
        return None
    own = team.agents.get(value.name)
    return value.name if own and _settings(own.declared) == _settings(value) else _settings(value)


def _settings(agent: Agent) -> dict[str, Any]:
    settings: dict[str, Any] = {"model": _model(agent.model), "system": agent.system, "prompt": agent.prompt}
    settings |= agent.call_settings(None, {})
    if agent.tools:
        settings["tools"] = digest(settings["tools"]), tuple(agent.tools)
    return {key: value for key, value in settings.items() if value is not None and key not in PLUMBING}


def _model(model: str) -> str:
    """A model in a folder is known by its files, wherever they are. Of large ones, the ends are read."""
    folder = Path(model.removeprefix(LOCAL)).expanduser()
    if not (model.startswith(LOCAL) and folder.is_dir()):
        return model
    files = []
    for path in sorted(folder.iterdir()):
        if path.suffix in (".safetensors", ".bin", ".json", ".jinja"):
            with suppress(OSError), path.open("rb") as file:
                start, size = file.read(_SAMPLE_BYTES), path.stat().st_size
                file.seek(max(size - _SAMPLE_BYTES, 0))
                files.append([path.name, size, start.hex(), file.read().hex()])
    return digest(files)


def _short(model: str) -> str:
    """A local model's folder may have been moved."""
    return Path(model).name if model.startswith(LOCAL) else model


def _unlike(agent: Agent, call: Call, run: Run) -> Iterator[str]:
    clean = Cleaner().of(run.team).text
    system = [message for message in call.messages[:1] if message["role"] == "system"]
    if not run.task.messages and text_of(system) != clean(agent.system or ""):
        yield "system"
    asked = text_of(call.messages[-1:])
    wording = [piece for piece in re.split(r"\{[^{}]*\}|[{}]", clean(agent.prompt)) if piece]
    # No structure puts anything before an agent's own prompt.
    opening = run.input if agent.prompt.startswith("{input}") else ""
    if not (asked.startswith(opening) and all(piece in asked for piece in wording)):
        yield "prompt"
    now = sampling_settings(agent.call_settings(None, {}))
    # A local model's calls also list the defaults that it filled in.
    for key in now.keys() | (() if agent.is_local else sampling_settings(call.settings).keys()):
        if key != "seed" and digest(now.get(key)) != digest(call.settings.get(key)):
            yield key
    if digest(call.tools) != digest([convert_to_openai_tool(tool) for tool in agent.tools]):
        yield "tools"
