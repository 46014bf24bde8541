"""`init` in a LangGraph project: a team file for each graph of its langgraph.json."""

import json
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from mapl_flow.cli.printing import command, note
from mapl_flow.core.errors import InputError
from mapl_flow.teams.drafts import Draft, draft
from mapl_flow.teams.file.project import Project, is_javascript, read_project


def drafts_for(file: Path, folder: Path) -> tuple[dict[Path, Draft], list[str]]:
    """The team files, and what is wrong with each graph that gets none."""
    project = read_project(file)
    project.enter()
    drafts, faults = {}, []
    paths = _paths(project, folder)
    for graph_id, path in paths.items():
        try:
            drafts[path] = draft(project, graph_id, folder)
        except InputError as error:
            fault = f'The graph "{graph_id}" of {file} gets no team file. {error}'
            if not is_javascript(project.graphs[graph_id]):
                faults.append(fault + _about_env(project))
            elif all(map(is_javascript, project.graphs.values())):
                faults.append(fault)
            else:
                note(fault)
    # Runs are filed by name, so two graphs cannot share one.
    uses = Counter(one.name for one in drafts.values())
    for path, one in drafts.items():
        if uses[one.name] > 1:
            drafts[path] = replace(one, name=one.id)
            note(
                f'Several graphs are named "{one.name}", so their runs would be mixed. '
                f"Compile the one of {path} with name={json.dumps(one.id)}."
            )
    return drafts, faults


def _paths(project: Project, folder: Path) -> dict[str, Path]:
    is_single = sum(not is_javascript(target) for target in project.graphs.values()) == 1
    paths, uses = {}, Counter[str]()
    for graph_id in project.graphs:
        stem = re.sub(r"[^\w-]+", "-", graph_id).strip("-")[:60] or "graph"
        # Some file systems ignore letter case.
        uses[stem.casefold()] += 1
        number = f".{uses[stem.casefold()]}" * (uses[stem.casefold()] > 1)
        paths[graph_id] = folder / ("team.yaml" if is_single else f"{stem}{number}.team.yaml")
    return paths


def _about_env(project: Project) -> str:
    if not isinstance(project.env, str) or (file := project.file.parent / project.env).is_file():
        return ""
    return f"\nIf it lacks a key: the project's variables come from {file}, which is not there."


def say_next_steps(path: Path, first: Draft) -> None:
    name = json.dumps(first.name, ensure_ascii=False)
    note("\n1. Record the app. Add this where it starts, or in the graph's module:")
    note("     import mapl_flow\n     mapl_flow.record().start()")
    note(f"   Under LangGraph's server, the runs are then filed as {name}, the team's name.")
    if first.name == first.id:
        note(f"   If your own code invokes the graph, compile it with name={name}.")
    note(f"2. Rate some runs, or give {path} a reward." + " Declare its tools there." * bool(first.tools))
    note(f"3. Find the agent at fault: {command('blame', path)}")
