"""A LangGraph project: what its langgraph.json says of its graphs, its folders and its environment."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from typing import Any

from dotenv import dotenv_values

from mapl_flow.core.credentials import remember_within
from mapl_flow.core.errors import InputError
from mapl_flow.core.process.user_code import is_module_target, is_target, use_project
from mapl_flow.core.text.files import read_text
from mapl_flow.teams.file.parsing import LONGEST_FILE

PROJECT_FILE = "langgraph.json"
_JAVASCRIPT = re.compile(r"\.[cm]?[jt]sx?(:\w*)?$")
# Tracing would upload every replay. And a command that loads no team would not see our own settings.
_NOT_TAKEN = re.compile(r"LANG(SMITH|CHAIN)_TRACING|MAPL_FLOW_")


@dataclass(frozen=True)
class Project:
    file: Path
    # Each graph's id, and its `file:name` or `module:name`.
    graphs: Mapping[str, str]
    dependencies: list[str]
    env: str | Mapping[str, Any]

    def names(self, target: str, folder: Path) -> bool:
        """Whether one of its graphs is this one, whose path is relative to `folder`."""
        return _absolute(target, folder) in {_absolute(one, self.file.parent) for one in self.graphs.values()}

    def enter(self) -> None:
        """As LangGraph's server does before it imports a graph, but a variable that is set stays."""
        root = self.file.parent
        # A project is usually installed, which is what brings its `src` within reach.
        use_project(root / one / inner for one in (".", *self.dependencies) for inner in (".", "src"))
        variables = {
            name: value if isinstance(value, str) else json.dumps(value)
            for name, value in self._variables().items()
            if value not in (None, "") and name not in os.environ and not _NOT_TAKEN.match(name)
        }
        remember_within(variables)
        for name, value in variables.items():
            if not name or "=" in name or "\0" in name + value:
                raise InputError(f'The "env" of {self.file} has a variable that cannot be set: {name!r:.60}.')
            os.environ[name] = value

    def _variables(self) -> Mapping[str, Any]:
        if not isinstance(self.env, str):
            return self.env
        # It is seldom checked in, and the variables may be set in another way.
        file = self.file.parent / self.env
        return dotenv_values(stream=StringIO(read_text(file, LONGEST_FILE))) if file.is_file() else {}


def read_project(file: Path) -> Project:
    try:
        top = json.loads(read_text(file, LONGEST_FILE))
    except json.JSONDecodeError as error:
        raise InputError(
            f"{file}, line {error.lineno} is not valid JSON: {error.msg}. "
            "JSON has double quotes, no comments, and no comma after a last item."
        ) from None
    except RecursionError:
        raise InputError(f"{file} is nested too deeply to be read.") from None
    graphs = top.get("graphs") if isinstance(top, dict) else None
    if not graphs or not isinstance(graphs, dict):
        raise InputError(f'{file} names no graph. Add "graphs": {{"agent": "./agent.py:graph"}}.')
    dependencies, env = top.get("dependencies") or [], top.get("env") or {}
    if not isinstance(dependencies, list) or not all(isinstance(one, str) for one in dependencies):
        raise InputError(f'In {file}, "dependencies" must be a list of folders and packages, such as ["."].')
    if "\\u0000" in json.dumps([graphs, dependencies, env]):
        raise InputError(f"{file} has the character U+0000, which no path or variable can hold.")
    if not isinstance(env, str | dict):
        raise InputError(f'In {file}, "env" must be the path of a file, or a mapping of variables.')
    targets = {name: target_in(one, f'In {file}, the graph "{name}"') for name, one in graphs.items()}
    return Project(file, targets, dependencies, env)


def project_of(target: str, folder: Path) -> Project | None:
    """The one in a team file's folder, or else the nearest above that file or the graph's that names it."""
    if (folder / PROJECT_FILE).is_file():
        return read_project(folder / PROJECT_FILE)
    above_graph = Path(_absolute(target, folder)).parents if is_target(target) else ()
    for file in (one / PROJECT_FILE for one in (*above_graph, *folder.resolve().parents)):
        if file.is_file() and (project := read_project(file)).names(target, folder):
            return project
    return None


def target_in(written: Any, label: str) -> str:
    target = written.get("path") if isinstance(written, dict) else written
    if not isinstance(target, str) or not target:
        raise InputError(f'{label} must be file.py:name or package.module:name, or have that as its "path".')
    return target


def is_javascript(target: str) -> bool:
    return bool(_JAVASCRIPT.search(target))


def check_target(target: str) -> None:
    if is_javascript(target):
        raise InputError(
            f"{target} is in JavaScript or TypeScript, and only a Python graph can be replayed. "
            "To log its runs, send its OpenTelemetry traces to mapl-flow serve."
        )
    if not (is_target(target) or is_module_target(target)):
        raise InputError(f'"{target}" names no graph. Write it as file.py:name or package.module:name.')


def _absolute(target: str, folder: Path) -> str:
    file, _, name = target.rpartition(":")
    return f"{os.path.realpath(folder / file)}:{name}" if is_target(target) and "\0" not in file else target
