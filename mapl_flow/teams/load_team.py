"""Team files: YAML in, a `Team` out, and the line of whatever is wrong."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from langgraph.store.memory import InMemoryStore

from mapl_flow.core.errors import InputError, SettingError, suggest
from mapl_flow.core.process.plugins import load_plugin, plugin_names
from mapl_flow.core.process.user_code import is_target, load_target
from mapl_flow.core.records import digest, spelled
from mapl_flow.core.team_redaction import Named, load_redact, name_redact
from mapl_flow.core.text.limits import MOST_AGENTS
from mapl_flow.core.versions import LIVE, Version
from mapl_flow.models.agent import OWN_SETTINGS, Agent
from mapl_flow.rewards import Reward
from mapl_flow.runtime.sandbox.guard import checked_stand_ins, tool_names
from mapl_flow.store import StoreLike, as_store
from mapl_flow.teams.file.builders import build_graph, first_graph, is_factory, load_graph, options_for
from mapl_flow.teams.file.judge import judge_in
from mapl_flow.teams.file.keys import AGENT_KEYS, STRUCTURE_ARGUMENTS, TEAM_KEYS
from mapl_flow.teams.file.parsing import Place, PlacedError, Section
from mapl_flow.teams.file.project import project_of, target_in
from mapl_flow.teams.file.top import model_beside, read_top
from mapl_flow.teams.file.values import parameter_types, settings_in, typed
from mapl_flow.teams.hooks import Hooks, find_hook, load_hook
from mapl_flow.teams.load_reward import load_reward
from mapl_flow.teams.team import Team, checked_steps, node_names, too_many_agents


def load_team(
    path: str | PathLike[str], *, version: Version | str | None = None, store: StoreLike = None
) -> Team:
    """The team that a file describes. Paths in the file are relative to it.

    Without `version` it follows the live one, and takes up a promotion between runs.
    """
    file = _TeamFile(Path(path))
    team, opened = file.team(), as_store(store)
    name_redact(Named(team.name, Path(path).resolve(), file.redact()), opened.home)
    return team.with_version(version or LIVE, opened)


class _TeamFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        text, self._top = read_top(path, "a team file. Write a working one with: mapl-flow init")
        self._source = path.resolve(), digest(text)

    def team(self) -> Team:
        self._refuse_unread_keys()
        # First, as the agents' tools and the reward may import the project's modules.
        is_served = "graph" in self._top and self._enter_project()
        agents = self._agents()
        reward = self._reward()
        with self._at("hooks"):
            hooks = tuple(
                map(self._hook, self._written("hooks", list, "a list of names or file.py:Class") or [])
            )
        name = self._value("name", str, "text") or self._path.stem
        options = self._written("options", Section, "a mapping") or Section()
        make = self._of_graph if "graph" in self._top else self._of_structure
        team = make(name, agents, reward, options)
        team.hooks, team.source = hooks, self._source
        team.lent_store = InMemoryStore() if is_served else None
        with self._at("safe_tools"):
            listed = self._value("safe_tools", list, "a list of tools' names, such as [look_up]") or []
            team.safe_tools |= tool_names([self._loaded(tool) for tool in listed])
        with self._at("safe_nodes"):
            listed = self._value("safe_nodes", list, "a list of nodes' names, such as [search]") or []
            team.safe_nodes |= node_names(listed)
        with self._at("stand_ins"):
            given = self._value("stand_ins", dict, "a mapping from a tool's name to text or file.py:function")
            team.stand_ins |= checked_stand_ins({key: self._loaded(v) for key, v in (given or {}).items()})
        with self._at("resume"):
            team.resume = self._loaded(self._value("resume"))
        with self._at("max_steps"):
            team.max_steps = checked_steps(self._value("max_steps")) or team.max_steps
        return team

    def redact(self) -> str | None:
        with self._at("redact"):
            if (target := self._value("redact", str, "file.py:function")) is not None:
                load_redact(target, self._path.parent)
            return target  # type: ignore[no-any-return]

    def _enter_project(self) -> bool:
        """Returns whether the graph is part of a LangGraph project."""
        with self._at("graph"):
            if project := project_of(self._target(), self._path.parent):
                project.enter()
            return bool(project)

    def _target(self) -> str:
        return target_in(self._value("graph"), '"graph"')

    def _hook(self, entry: Any) -> Hooks:
        """Its name alone, or its name with its settings under it."""
        (target, written), *more = entry.items() if entry and isinstance(entry, dict) else [(entry, None)]
        target = str(typed(target, str))
        if more or not isinstance(written, Section | None):
            raise InputError(f'Indent the settings of the hook "{target}" further than its name.')
        hook = find_hook(target, self._path.parent)
        settings = settings_in(written or Section(), parameter_types(hook) if isinstance(hook, type) else {})
        return load_hook(target, self._path, self._path.parent, settings)

    def _reward(self) -> Reward | None:
        if isinstance(self._top.get("reward"), Section):
            return judge_in(self._top["reward"], self._top.places["reward"], self._path.parent)
        with self._at("reward"):
            # The value is not quoted, as it may be a judge's settings with a key among them.
            if not isinstance(given := self._value("reward"), str | None):
                raise InputError(
                    '"reward" must be a name, file.py:function, or a judge\'s "model" and "rubric".'
                )
            return load_reward(given, self._path.parent) if given else None

    def _of_structure(self, name: str, agents: list[Agent], reward: Reward | None, written: Section) -> Team:
        for key in self._top.keys() & {"input", "output"}:
            raise self._top.places[key].error(f'"{key}" goes with "graph". A structure has its own.')
        with self._at("structure"):
            kind = self._value("structure", str, "a name")
            if not kind and len(agents) > 1:
                raise InputError(f'"structure" is missing. Add one of: {", ".join(plugin_names("graphs"))}.')
            kind = (spelled(kind, plugin_names("graphs")) or kind) if kind else "single"
            structure = load_plugin("graphs", kind)
        options = self._options(f'The structure "{kind}"', structure, written, STRUCTURE_ARGUMENTS)
        # A structure refuses its options as it refuses its agents.
        with self._at("agents", options):
            team: Team = structure(name=name, agents=agents, reward=reward, **options)
        return team

    def _of_graph(self, name: str, agents: list[Agent], reward: Reward | None, written: Section) -> Team:
        with self._at("graph"):
            if "structure" in self._top:
                raise InputError('Give "structure" or "graph", and not both.')
            target, factory = self._target(), None
            graph = load_graph(target, self._path.parent)
            if callable(graph) and is_factory(graph, agents):
                factory, graph = first_graph(target, graph, typed(written))
            elif callable(graph):
                options = self._options(target, graph, written, ["agents"])
                factory, graph = build_graph(target, graph, agents, options)
            elif written:
                raise self._top.places["options"].error(
                    f'{target} is already built, so it takes no "options".'
                )
        ends: dict[str, Any] = {}
        for end in ("input", "output"):
            with self._at(end):
                ends[end] = self._loaded(self._value(end, str, "a key of the state, or file.py:function"))
        with self._at("graph"):
            team = Team(graph, name=name, agents=agents, reward=reward, **ends)
        team.factory = factory or team.factory
        return team

    def _options(self, label: str, function: Any, written: Section, given: Collection[str]) -> Section:
        options = options_for(label, function, written, given)
        for key, value in options.items():
            with self._at(key, options):
                options[key] = self._loaded(value)
        return options

    def _refuse_unread_keys(self) -> None:
        """A key that is not the team's is a default for its agents, which check it. A graph may have none."""
        for key, place in self._top.without([*TEAM_KEYS, *AGENT_KEYS]).places.items():
            if "graph" in self._top and not self._top.get("agents"):
                raise place.error(f'A team has no setting "{key}". {suggest(key, TEAM_KEYS)}')

    def _agents(self) -> list[Agent]:
        sections = self._written("agents", Section, "a mapping from each agent's name to its settings")
        with self._at("agents"):
            if not sections and "graph" in self._top:
                return []
            if not sections:
                raise InputError('There are no agents. Add "agents:", with a name and its settings under it.')
            if len(sections) > MOST_AGENTS:
                raise too_many_agents(len(sections))
        defaults = settings_in(self._top.without(TEAM_KEYS), AGENT_KEYS)
        return [self._agent(name, own, sections.places[name], defaults) for name, own in sections.items()]

    def _agent(self, name: str, written: Any, place: Place, defaults: Section) -> Agent:
        own = settings_in(written, AGENT_KEYS) if isinstance(written, Section) else Section()
        if not isinstance(written, Section | None) or "name" in own:
            if name in TEAM_KEYS:
                raise place.error(f'"{name}" is read as an agent here. Remove its indentation.')
            raise place.error(f'Under "{name}", give that agent\'s settings, such as prompt or model.')
        settings = {**defaults, **own}
        if isinstance(settings.get("model"), str):
            settings["model"] = model_beside(settings["model"], self._path.parent)
        if isinstance(settings.get("tools"), list):
            with self._at("tools", own):
                settings["tools"] = [self._loaded(tool) for tool in settings["tools"]]
        try:
            return Agent(name, **settings)
        except SettingError as error:
            message = str(error)
            if error.key in defaults.keys() - AGENT_KEYS.keys() - own.keys():
                choices = suggest(error.key, [*TEAM_KEYS, *OWN_SETTINGS])
                message = f'The team and its agent "{name}" have no setting "{error.key}". {choices} '
                message += 'A structure\'s settings, such as rounds, go under "options".'
            raise {**defaults.places, **own.places}.get(error.key, place).error(message) from error

    def _loaded(self, value: Any) -> Any:
        """What `file.py:name` names. Any other value is left as it is."""
        return load_target(value, self._path.parent) if is_target(value) else value

    def _written(self, key: str, kind: type, wanted: str) -> Any:
        """A list or a section, whose values are read later."""
        if not isinstance(written := self._top.get(key), kind | None):
            raise self._top.places[key].error(f'"{key}" must be {wanted}, and is {_kind_of(written)}.')
        return written

    def _value(self, key: str, kind: type = object, wanted: str = "") -> Any:
        if not isinstance(value := typed(self._top.get(key), TEAM_KEYS[key]), kind | None):
            raise self._top.places[key].error(f'"{key}" must be {wanted}, and is {_kind_of(value)}.')
        return value

    @contextmanager
    def _at(self, key: str, section: Section | None = None) -> Iterator[None]:
        """Give an error the line of the setting that it names, or else of `key`."""
        try:
            yield
        except PlacedError:
            raise
        except InputError as error:
            places = {**self._top.places, **(section.places if section else {})}
            place = places.get(getattr(error, "key", key)) or places.get(key) or Place(self._path)
            raise place.error(str(error)) from error


def _kind_of(value: Any) -> str:
    """The value itself may hold a key."""
    return "a list" if isinstance(value, list) else "a mapping" if isinstance(value, dict) else "one value"
