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
from mapl_flow.errors import InputError, SettingError, describe, last_line, suggest
from mapl_flow.hooks import Hooks
from mapl_flow.plugins import load_hook, load_plugin, load_reward, plugin_names
from mapl_flow.records import digest
from mapl_flow.rewards import Reward
from mapl_flow.rewards.judge import Judge
from mapl_flow.sandbox import checked_stand_ins, tool_names
from mapl_flow.store import StoreLike
from mapl_flow.targets import is_target, load_target
from mapl_flow.team import Team
from mapl_flow.text_files import read_text
from mapl_flow.versions import LIVE, Version

_TEAM_KEYS = (
    *("name", "structure", "graph", "agents", "reward", "options", "hooks"),
    *("input", "output", "safe_tools", "stand_ins", "resume"),
)


def load_team(
    path: str | PathLike[str], *, version: Version | str | None = None, store: StoreLike = None
) -> Team:
    """The team that a file describes. Paths in the file are relative to it.

    Without `version` it follows the live one, and takes up a promotion between runs.
    """
    return _TeamFile(Path(path)).team().with_version(version or LIVE, store)


def load_judge(path: Path) -> Judge:
    """The judge in a file that holds what a team file has under "reward"."""
    file = _TeamFile(path, expected='a judge\'s file. Give it "model:" and "rubric:"')
    if "agents" in file._top or "reward" in file._top:
        raise InputError(f'{path} is not a judge\'s file, which has "model:" and "rubric:" at its top level.')
    return file.judge(file._top, None)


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
    def __init__(
        self, path: Path, expected: str = "a team file. Write a working one with: mapl-flow init"
    ) -> None:
        self._path = path
        if ".py:" in path.name or path.suffix == ".py":
            raise InputError(f'{path} is not a team file. Write a YAML file with "graph: file.py:function".')
        text = read_text(path)
        self._source = path.resolve(), digest(text)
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
            raise InputError(f"{path} is not {expected}")

    def team(self) -> Team:
        self._refuse_misspelt_team_keys()
        agents = self._agents()
        reward = self._reward()
        with self._at("hooks"):
            hooks = tuple(
                map(self._hook, self._typed("hooks", list, "a list of names or file.py:Class") or [])
            )
        with self._at("options"):
            written = self._typed("options", dict, "a mapping") or {}
            options = {key: self._loaded(value) for key, value in written.items()}
        with self._at("name"):
            name = self._typed("name", str, "text, in quotes if it looks like a number") or self._path.stem
        make = self._of_graph if "graph" in self._top else self._of_structure
        team = make(name, agents, reward, options)
        team.hooks, team._source = hooks, self._source
        with self._at("safe_tools"):
            listed = self._typed("safe_tools", list, "a list of tools' names, such as [look_up]") or []
            team.safe_tools |= tool_names([self._loaded(tool) for tool in listed])
        with self._at("stand_ins"):
            given = self._typed("stand_ins", dict, "a mapping from a tool's name to text or file.py:function")
            team.stand_ins |= checked_stand_ins({key: self._loaded(v) for key, v in (given or {}).items()})
        with self._at("resume"):
            team._resume = self._loaded(self._top.get("resume"))
        return team

    def _hook(self, entry: Any) -> Hooks:
        """Its name alone, or its name with its settings under it."""
        (target, settings), *more = entry.items() if entry and isinstance(entry, dict) else [(entry, None)]
        if more or not isinstance(settings, dict | None):
            raise InputError(f'Indent the settings of the hook "{target}" further than its name.')
        return load_hook(str(target), self._path, self._path.parent, settings or {})

    def _reward(self) -> Reward | None:
        given = self._top.get("reward")
        if isinstance(given, _Section):
            return self.judge(given, self._top.lines["reward"])
        with self._at("reward"):
            # The value is not quoted, as it may be a judge's settings with a key among them.
            if not isinstance(given, str | None):
                raise InputError(
                    '"reward" must be a name, file.py:function, or a judge\'s "model" and "rubric".'
                )
            return load_reward(given, self._path.parent) if given else None

    def judge(self, section: _Section, line: int | None) -> Judge:
        settings: dict[str, Any] = {"model": None, "rubric": None, **section}
        if isinstance(settings["model"], str):
            settings["model"] = self._resolve(settings["model"])
        try:
            return Judge(**settings)
        except SettingError as error:
            raise self._error(section.lines.get(error.key, line), str(error)) from error

    def _of_structure(
        self, name: str, agents: list[Agent], reward: Reward | None, options: dict[str, Any]
    ) -> Team:
        for key in self._top.keys() & {"input", "output"}:
            with self._at(key):
                raise InputError(f'"{key}" goes with "graph". A structure has its own.')
        with self._at("structure"):
            if "structure" not in self._top and len(agents) > 1:
                raise InputError(f'"structure" is missing. Add one of: {", ".join(plugin_names("graphs"))}.')
            kind = self._typed("structure", str, "a name") or "single"
            structure = load_plugin("graphs", kind)
        with self._at("options"):
            _refuse_unknown_options(
                f'The structure "{kind}"', structure, options, "name", "agents", "reward", "checkpointer"
            )
        with self._at("agents"):
            team: Team = structure(name=name, agents=agents, reward=reward, **options)
        return team

    def _of_graph(
        self, name: str, agents: list[Agent], reward: Reward | None, options: dict[str, Any]
    ) -> Team:
        with self._at("graph"):
            if "structure" in self._top:
                raise InputError('Give "structure" or "graph", and not both.')
            target = self._typed("graph", str, "file.py:function") or ""
            graph = load_target(target, self._path.parent)
        if callable(graph):
            with self._at("options"):
                _refuse_unknown_options(target, graph, options, "agents")
            with self._at("graph"):
                graph = _build(target, graph, agents, options)
        ends = {}
        for end in ("input", "output"):
            with self._at(end):
                ends[end] = self._loaded(self._typed(end, str, "a key of the state, or file.py:function"))
        with self._at("graph"):
            return Team(graph, name=name, agents=agents, reward=reward, **ends)

    def _refuse_misspelt_team_keys(self) -> None:
        for key in self._top.keys() - {*_TEAM_KEYS, *Agent.model_fields}:
            if (hint := suggest(key, _TEAM_KEYS)).startswith("Did you mean"):
                with self._at(key):
                    raise InputError(f'A team has no setting "{key}". {hint}')

    def _agents(self) -> list[Agent]:
        with self._at("agents"):
            sections = self._typed("agents", dict, "a mapping from each agent's name to its settings")
            if not sections and "graph" in self._top:
                return []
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
            if isinstance(settings.get("tools"), list):
                with self._at("tools", own if own and "tools" in own else None):
                    settings["tools"] = [self._loaded(tool) for tool in settings["tools"]]
            try:
                agents.append(Agent(name, **settings))
            except SettingError as error:
                lines = {**self._top.lines, "name": line, **(own.lines if own else {})}
                message = str(error)
                if error.key in defaults.keys() - Agent.model_fields.keys() - set(own or ()):
                    message = f"{message} The team's own keys are: {', '.join(_TEAM_KEYS)}. "
                    message += 'A structure\'s settings, such as rounds, go under "options".'
                raise self._error(lines.get(error.key, line), message) from error
        return agents

    def _loaded(self, value: Any) -> Any:
        """What `file.py:name` names. Any other value is left as it is."""
        return load_target(value, self._path.parent) if is_target(value) else value

    def _resolve(self, model: str) -> str:
        folder = self._path.parent / Path(model.removeprefix(LOCAL)).expanduser()
        return f"{LOCAL}{folder.resolve()}" if model.startswith(LOCAL) and folder.is_dir() else model

    def _typed(self, key: str, kind: type, wanted: str) -> Any:
        value = self._top.get(key)
        if value is not None and not isinstance(value, kind):
            raise InputError(f'"{key}" must be {wanted}, and is {value!r:.60}.')
        return value

    @contextmanager
    def _at(self, key: str, section: _Section | None = None) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            lines = (section or self._top).lines
            if key == "agents":
                # A structure refuses its options as it refuses its agents.
                lines = {**lines, **getattr(self._top.get("options"), "lines", {})}
            raise self._error(lines.get(getattr(error, "key", key), lines.get(key)), str(error)) from error

    def _error(self, line: int | None, message: str) -> InputError:
        return InputError(f"{self._path}, line {line}: {message}" if line else f"{self._path}: {message}")


def _build(target: str, build: Any, agents: list[Agent], options: dict[str, Any]) -> Any:
    named = {agent.name: agent for agent in agents}
    given = [named] if agents or inspect.signature(build).parameters else []
    try:
        inspect.signature(build).bind(*given, **options)
    except TypeError as error:
        raise InputError(f"{target} is called as build(agents, **options), and cannot be: {error}.") from None
    try:
        return build(*given, **options)
    except Exception as error:
        line = last_line(error, getattr(getattr(build, "__code__", None), "co_filename", ""))
        known = f" The file's agents are: {', '.join(named) or 'none'}." * isinstance(error, KeyError)
        raise InputError(
            f"{target} failed{f' at its line {line}' * bool(line)}: {describe(error)}.{known}"
        ) from error


def _refuse_unknown_options(label: str, function: Any, options: dict[str, Any], *given: str) -> None:
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return
    known = [key for key in parameters if key not in given]
    for key in options.keys() - set(known):
        fix = suggest(key, known) if known else "It takes none."
        raise InputError(f'{label} has no option "{key}". {fix}')
