"""Which side of a release a run is on."""

from typing import Any

from langchain_core.callbacks import BaseCallbackManager
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import ensure_config

from mapl_flow.core.records import new_id
from mapl_flow.runtime.recording.recorder import Recorder
from mapl_flow.runtime.scopes import enclosing, handlers_of
from mapl_flow.store.releases import Release


def thread_of(*configs: RunnableConfig | None) -> str | None:
    """From the first config that names one, or else from the graph that the code runs in."""
    given = (*filter(None, configs), ensure_config())
    parts: list[Any] = [config.get(part) or {} for part in ("configurable", "metadata") for config in given]
    return next((str(part["thread_id"]) for part in parts if part.get("thread_id") is not None), None)


class Draw:
    """The version that a release gives one run of a team. That may be a step of another graph's run."""

    def __init__(self, release: Release, config: RunnableConfig, bound: RunnableConfig | None) -> None:
        callbacks = config.get("callbacks")
        around = callbacks if isinstance(callbacks, BaseCallbackManager) else enclosing()
        self._node = getattr(around, "parent_run_id", None)
        self._recorders = [one for one in handlers_of(Recorder, callbacks) if one.address(self._node)]
        thread = thread_of(config, bound)
        self.version = release.version_for(new_id() if thread is None else thread)
        if thread is None:
            for recorder in self._recorders:
                earlier = (recorder.teams_within(self._node) or {}).get(release.team)
                if earlier and earlier.version_name in (release.version, release.against):
                    self.version = earlier.version_name
        self.tag = release.tag(self.version, release.share)

    def tell_outer_run(self, team: Any) -> None:
        """That run gets the feedback, and keeps this side if it calls the team again."""
        for recorder in self._recorders:
            recorder.tag(self._node, self.tag)  # type: ignore[arg-type]
            if (known := recorder.teams_within(self._node)) is not None:
                known.setdefault(team.name, team)
