"""The adapters that a training has on inference servers, which it replaces whenever it samples."""

import logging
import secrets
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from mapl_flow.core.errors import MaplFlowError
from mapl_flow.models.api import vllm
from mapl_flow.models.api.endpoint import Endpoint
from mapl_flow.models.engine import engine_for
from mapl_flow.store.trainings import TrainingLog, TrainingRecord
from mapl_flow.teams.team import Team

if TYPE_CHECKING:
    from mapl_flow.models.engine.weights.lora import AgentWeights

logger = logging.getLogger(__name__)

# Each folder in it is an adapter that a server may have under that folder's name. So a training that was
# killed leaves its list behind.
STAGED = "(served)"
HERE = 'To sample in this process, remove "served_by" for the training.'


class Staging:
    def __init__(self, record: TrainingRecord, log: TrainingLog, team: Team) -> None:
        self._record, self._log = record, log
        self._folder = log.folder(record) / STAGED
        self._servers = {agent.endpoint for agent in team.agents.values() if agent.served_by}

    def stage(self, team: Team, step: int, adapters: Mapping[str, "AgentWeights"]) -> Team:
        """The team with `adapters`, which its servers have loaded in place of the last ones."""
        from mapl_flow.models.engine.weights.lora import Adapter

        self.clear()
        team = team.with_adapters(f"{self._record.id[:8]}@{step}", adapters)
        folders: dict[Adapter, Path] = {}
        staged: dict[str, Path] = {}
        for name, agent in team.agents.items():
            if not (agent.served_by and isinstance(adapter := adapters.get(name), Adapter)):
                continue
            if adapter not in folders:
                # vLLM's prefix cache goes by the name, and a resumed training repeats its steps' numbers.
                folders[adapter] = (
                    self._folder / f"training-{self._record.id[:8]}-{step}-{secrets.token_hex(6)}"
                )
                engine_for(agent.model).adapters.save(adapter, folders[adapter])
            self._servers.add(agent.endpoint)
            try:
                vllm.load_staged(agent.endpoint, folders[adapter])
            except MaplFlowError as error:
                raise type(error)(f'Agent "{name}" is sampled on its server. {error} {HERE}') from None
            staged[name] = folders[adapter]
        return team.with_weights(
            team.version_name, lambda one: replace(one.weights, staged=staged.get(one.name))
        )

    def clear(self) -> None:
        self._unload(self._folder.glob("*"))

    def clear_stopped(self) -> None:
        """What this training and others like it left when they were killed."""
        # Listed first, so that none is of a training that is resumed meanwhile.
        left = list(self._log.team_folder(self._record.team).glob(f"*/{STAGED}/*"))
        if left and self._servers:
            others = self._log.unfinished(self._record.team, self._record.algorithm)
            stopped = {self._log.folder(one) / STAGED for one in others if one.status != "running"}
            self._unload(folder for folder in left if folder.parent in {*stopped, self._folder})

    def _unload(self, folders: Iterable[Path]) -> None:
        listed = sorted(folders)
        # A list, as one server's fault must not keep the others' adapters loaded.
        if listed and all([self._unload_from(server, listed) for server in self._distinct()]):  # noqa: C419
            for folder in listed:
                shutil.rmtree(folder, ignore_errors=True)
                with suppress(OSError):
                    folder.parent.rmdir()

    def _distinct(self) -> Iterable[Endpoint]:
        return {server.api_base: server for server in self._servers}.values()

    def _unload_from(self, server: Endpoint, folders: list[Path]) -> bool:
        try:
            vllm.unload_staged(server, folders)
        except MaplFlowError as error:
            logger.warning(
                "The adapters in %s may still be on the server, and are kept. %s", folders[0].parent, error
            )
            return False
        return True
