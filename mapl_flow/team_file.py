"""Team files: YAML in, a `Team` out, and the line of whatever is wrong."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import yaml

from mapl_flow.agent import Agent
from mapl_flow.engine import LOCAL
from mapl_flow.errors import InputError, SettingError, suggest
from mapl_flow.plugins import load_hook, load_plugin, load_reward, plugin_names
from mapl_flow.store import StoreLike
from mapl_flow.team import Team
from mapl_flow.text_files import read_text
from mapl_flow.versions import Version

_TEAM_KEYS = ("name", "structure", "agents", "reward", "options", "hooks")


def load_team(
    path: str | PathLike[str], *, version: Version | str | None = None, store: StoreLike = None
) -> Team:
    """The team that a file describes, at a version. Paths in the file are relative to it."""
    team = _TeamFile(Path(path)).team()
    return team if version is None else team.with_version(version, store)


class _Section(dict[str, Any]):
    """A mapping that knows the line of each key."""

    def __init__(self) -> None:
        self.lines: dict[str, int] = {}


class _Loader(yaml.SafeLoader):
    def construct_section(self, node: yaml.MappingNode) -> _Section:
        written: set[str] = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(problem="a key must be plain text", problem_mark=key.start_mark)
            if key.value in written:
                raise yaml.MarkedYAMLError(
                    problem=f'"{key.value}" is given twice', problem_mark=key.start_mark, note="Keep one."
                )
            written.add(key.value)
        self.flatten_mapping(node)
        section = _Section()
        # Keys are taken as written: an agent named `no` is not False.
        for key, value in node.value:
            section[key.value] = self.construct_object(value, deep=True)
            section.lines[key.value] = key.start_mark.line + 1
        return section


_Loader.add_constructor("tag:yaml.org,2002:map", _Loader.construct_section)


class _TeamFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        text = read_text(path)
        try:
            self._top = yaml.load(text, _Loader)
        except (yaml.YAMLError, ValueError) as error:
            mark = getattr(error, "problem_mark", None)
            place = f"{path}, line {mark.line + 1}" if mark else path
            fix = getattr(error, "note", None) or (
                "Indent with spaces, and put quotes around text that has a colon or starts with a brace."
            )
            raise InputError(
                f"{place} is not valid YAML: {getattr(error, 'problem', error)}. {fix}"
            ) from error
        if not isinstance(self._top, _Section):
            raise InputError(f"{path} is not a team file. Write a working one with: mapl-flow init")

    def team(self) -> Team:
        top = self._top
        self._refuse_misspelt_team_keys()
        agents = self._agents()
        with self._at("structure"):
            if "structure" not in top and len(agents) > 1:
                raise InputError(f'"structure" is missing. Add one of: {", ".join(plugin_names("graphs"))}.')
            name = self._typed("structure", str, "a name") or "single"
            structure = load_plugin("graphs", name)
        with self._at("reward"):
            target = self._typed("reward", str, "a name, or file.py:function")
            reward = load_reward(target, self._path.parent) if target else None
        with self._at("hooks"):
            targets = self._typed("hooks", list, "a list of file.py:Class") or []
            hooks = tuple(load_hook(str(target), self._path.parent) for target in targets)
        with self._at("options"):
            options = self._typed("options", dict, "a mapping") or {}
            _refuse_unknown_options(name, structure, options)
        with self._at("name"):
            team_name = (
                self._typed("name", str, "text, in quotes if it looks like a number") or self._path.stem
            )
        with self._at("agents"):
            team: Team = structure(name=team_name, agents=agents, reward=reward, **options)
        team.hooks = hooks
        return team

    def _refuse_misspelt_team_keys(self) -> None:
        for key in self._top.keys() - {*_TEAM_KEYS, *Agent.model_fields}:
            if (hint := suggest(key, _TEAM_KEYS)).startswith("Did you mean"):
                with self._at(key):
                    raise InputError(f'A team has no setting "{key}". {hint}')

    def _agents(self) -> list[Agent]:
        with self._at("agents"):
            sections = self._typed("agents", dict, "a mapping from each agent's name to its settings")
            if not sections:
                raise InputError('There are no agents. Add "agents:", with a name and its settings under it.')
        defaults = {key: value for key, value in self._top.items() if key not in _TEAM_KEYS}
        agents = []
        for name, own in sections.items():
            line = sections.lines[name]
            if not isinstance(own, _Section | None) or "name" in (own or {}):
                if name in _TEAM_KEYS:
                    raise self._error(line, f'"{name}" is read as an agent here. Remove its indentation.')
                raise self._error(
                    line, f'Under "{name}", give that agent\'s settings, such as prompt or model.'
                )
            settings = {**defaults, **(own or {})}
            if isinstance(settings.get("model"), str):
                settings["model"] = self._resolve(settings["model"])
            try:
                agents.append(Agent(name, **settings))
            except SettingError as error:
                lines = {**self._top.lines, "name": line, **(own.lines if own else {})}
                message = str(error)
                if error.key in defaults.keys() - Agent.model_fields.keys() - set(own or ()):
                    message = f"{message} The team's own keys are: {', '.join(_TEAM_KEYS)}."
                raise self._error(lines.get(error.key, line), message) from error
        return agents

    def _resolve(self, model: str) -> str:
        folder = self._path.parent / Path(model.removeprefix(LOCAL)).expanduser()
        return f"{LOCAL}{folder.resolve()}" if model.startswith(LOCAL) and folder.is_dir() else model

    def _typed(self, key: str, kind: type, wanted: str) -> Any:
        value = self._top.get(key)
        if value is not None and not isinstance(value, kind):
            raise InputError(f'"{key}" must be {wanted}, and is {value!r:.60}.')
        return value

    @contextmanager
    def _at(self, key: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise self._error(self._top.lines.get(key), str(error)) from error

    def _error(self, line: int | None, message: str) -> InputError:
        return InputError(f"{self._path}, line {line}: {message}" if line else f"{self._path}: {message}")


def _refuse_unknown_options(name: str, structure: Any, options: dict[str, Any]) -> None:
    parameters = inspect.signature(structure).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return
    known = [key for key in parameters if key not in ("name", "agents", "reward", "checkpointer")]
    for key in options.keys() - set(known):
        fix = suggest(key, known) if known else "It takes none."
        raise InputError(f'The structure "{name}" has no option "{key}". {fix}')
