"""A note beside the weights of each team's live version, for an app that starts while the store is down."""

import json
import logging
from contextlib import suppress
from pathlib import Path

from mapl_flow.core.errors import MaplFlowError
from mapl_flow.core.process.fsync import replace_durably
from mapl_flow.core.records import BASE, digest, new_id
from mapl_flow.core.versions import Version
from mapl_flow.store.database import Database
from mapl_flow.store.releases import Promotion, ReleaseLog
from mapl_flow.store.trainings import TrainingLog

logger = logging.getLogger(__name__)


class LastLive(ReleaseLog):
    """The note is written by each promotion, and by each app that takes one up."""

    def __init__(self, database: Database, trainings: TrainingLog) -> None:
        super().__init__(database)
        self._trainings = trainings

    def add(self, promotion: Promotion, *, replacing: str) -> None:
        named = {version.name: version for version in self._trainings.versions(promotion.team)}
        super().add(promotion, replacing=replacing)
        self.remember(promotion.team, named.get(promotion.version))

    def remember(self, team: str, version: Version | None) -> None:
        """None is base. No folder is made for a store that does not exist."""
        if self._database.file and not self._database.file.exists():
            return
        path = self._path(team)
        text = json.dumps(
            {"version": version.name if version else BASE, "training": version and version.training}
        )
        with suppress(OSError):
            if path.read_text() == text:
                return
        # Several processes take up a promotion at once.
        partial = path.with_suffix(f".{new_id()}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_text(text)
            replace_durably(partial, path)
        except OSError as error:
            logger.warning("The live version could not be noted in %s: %s.", path.parent, error.strerror)
            for stale in (partial, path):
                with suppress(OSError):
                    stale.unlink()

    def remembered(self, team: str) -> Version | None:
        """Raises MaplFlowError if it is not known."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            note = json.loads(self._path(team).read_text())
            if note["version"] == BASE:
                return None
            for file in self._trainings.team_folder(team).glob(f"*-{note['training'][:8]}/version.json"):
                return self._trainings.from_manifest(json.loads(file.read_text(encoding="utf-8")))
        raise MaplFlowError(f"{self._trainings.weights} has no note of it.")

    def has_weights(self, team: str) -> bool:
        return any(self._trainings.team_folder(team).glob("*/version.json"))

    def _path(self, team: str) -> Path:
        # Stores may share a folder of weights.
        return self._trainings.weights / f".live-{digest([self._database.name, team])[:16]}.json"
