"""A Ray worker: it makes the runs that it is sent, and sends them back. It never touches the store."""

from collections.abc import Mapping, Sequence

from mapl_flow.cluster.shipping import Parcel, unpack
from mapl_flow.errors import InputError, MaplFlowError
from mapl_flow.jobs import load_models, run_job
from mapl_flow.records import Run
from mapl_flow.team import Team


class Worker:
    def __init__(self) -> None:
        self._teams: dict[str, Team] = {}

    def ready(self) -> None:
        """Returns once the worker has started."""

    def run(self, attempts: Parcel, keys: Sequence[str], *teams: Parcel) -> list[Run] | MaplFlowError:
        """An error that stops the job is returned, as Ray would wrap a raised one in a traceback."""
        try:
            known: Mapping[str, Team] = self._teams
            self._teams = {key: known.get(key) or unpack(team) for key, team in zip(keys, teams, strict=True)}
            for team in self._teams.values():
                load_models(team)
            made = [make(self._teams[key]) for key, make in attempts.open()]
            return list(run_job(made, None, concurrency=len(made)))
        except MaplFlowError as error:
            return InputError(str(error)) if isinstance(error, InputError) else MaplFlowError(str(error))
