"""What one server offers, and its names as models: team, team/agent, team@v2 and team@v2/agent."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache

from sqlalchemy import func, select

from mapl_flow.core.errors import InputError, MaplFlowError, suggest
from mapl_flow.core.records import BASE
from mapl_flow.core.versions import LATEST, LIVE, Version
from mapl_flow.server.wire import ApiError
from mapl_flow.store import Store, tables
from mapl_flow.store.deleted import edition
from mapl_flow.store.patience import PATIENCE, patience
from mapl_flow.teams.team import Team

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelName:
    team: str
    version: str | None
    agent: str | None


class Served:
    """The teams are listed by name. Those from `load_team` follow their live version."""

    def __init__(self, store: Store, teams: Mapping[str, Team]) -> None:
        self.store, self.teams = store, teams
        self._fixed = lru_cache(maxsize=64)(self._at)
        self._known: dict[str, dict[str, Version]] = {name: {} for name in teams}
        # By team, the store's edition when they were read. Only a deletion changes a version.
        self._editions: dict[str, int | None] = {}
        # Why the store could not be read, until it can.
        self.fault: str | None = None

    def names(self) -> Iterator[str]:
        for name, team in self.teams.items():
            versions = self.versions(name)
            for model in (name, *(f"{name}@{v}" for v in (versions if versions != [BASE] else ()))):
                yield model
                yield from (f"{model}/{agent}" for agent in team.agents)

    def versions(self, team: str) -> list[str]:
        """In an outage, those that were known before it."""
        with suppress(MaplFlowError), self.asking():
            self._learn(team)
        return [BASE, *self._known[team]]

    def parse(self, model: str) -> ModelName:
        """A team's name may itself hold a slash or an @."""
        teams = self.teams
        for team in sorted(teams, key=len, reverse=True):
            version, slash, agent = model.removeprefix(team).partition("/")
            if model.startswith(team) and (not version or (version[0] == "@" and version[1:])):
                return ModelName(team, version[1:] or None, agent if slash else None)
        choices = suggest(model[:200], teams) if teams else "No team is served. Start: mapl-flow serve TEAM"
        raise _unknown(f'There is no model "{model:.200}". {choices}')

    def team(self, name: ModelName, version: str | None = None, thread: str | None = None) -> Team:
        """The team at one version, which is `version` if that is given. It may ask the store.

        A release goes by `thread`: that of a run, or else any text of its own.
        """
        version, own = version or name.version or LIVE, self.teams[name.team]
        # The team learns of a deletion only from its own runs.
        is_current = (own.edition or 0) >= (self._editions.get(name.team) or 0)
        if version == LIVE:
            team = own.for_run("", {"configurable": {"thread_id": thread}}) if thread else own.for_run()
        elif own.follows and is_current and (at_hand := own.follows.at_hand(own, version)):
            team = at_hand
        else:
            team = self._fixed(name.team, self._named(name.team, version))
        if name.agent is not None and name.agent not in team.agents:
            choices = suggest(name.agent[:200], team.agents) if team.agents else "It declares none."
            raise _unknown(f'Team "{name.team}" has no agent "{name.agent:.200}". {choices}')
        return team

    @contextmanager
    def asking(self) -> Iterator[None]:
        """For what a request can do without. Once the store has failed, only `watch` waits for it."""
        if self.fault:
            raise MaplFlowError(self.fault)
        try:
            with patience(PATIENCE):
                yield
        except MaplFlowError as error:
            self.fault = str(error)
            raise

    def watch(self) -> None:
        """Learn of new versions, so that they can be named in an outage, and of an outage's end."""
        try:
            with patience(PATIENCE):
                for name in self.teams:
                    self._learn(name)
            self.fault = None
        except MaplFlowError as error:
            self.fault = str(error)

    def _learn(self, team: str) -> None:
        # A manifest lists every run that was trained on, so they are read only when there is a new one.
        query = select(func.count(), edition).select_from(tables.versions).filter_by(team=team)
        with self.store.database.transaction() as connection:
            count, newest = connection.execute(query).one()
        if (count, newest) != (len(self._known[team]), self._editions.get(team)):
            self._known[team] = {version.name: version for version in self.store.versions(team)}
            self._editions[team] = newest
            self._fixed.cache_clear()

    def _named(self, team: str, version: str) -> str:
        """The name of a version that is known."""
        if version == BASE or version in self._known[team]:
            return version
        try:
            with self.asking() if version == LATEST else patience(PATIENCE):
                self._learn(team)
        except MaplFlowError:
            if version != LATEST:
                raise
        known = [BASE, *self._known[team]]
        if version not in (*known, LATEST):
            choices = suggest(version[:200], [*known, LATEST, LIVE])
            raise _unknown(f'Team "{team}" has no version "{version:.200}". {choices}')
        return known[-1] if version == LATEST else version

    def _at(self, name: str, version: str) -> Team:
        try:
            return self.teams[name].at_version(self._known[name].get(version, BASE))
        except InputError as error:
            logger.error("%s", error)
            raise _unknown(f"Version {version} cannot be used. The server's log has the cause.") from None


def _unknown(message: str) -> ApiError:
    return ApiError(404, message, "model_not_found", param="model")
