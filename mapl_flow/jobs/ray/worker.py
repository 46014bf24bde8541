"""A Ray worker: it makes the runs that it is sent, and sends them back. It never touches the store."""

from collections.abc import Sequence
from dataclasses import dataclass

from mapl_flow.core.caps import CapError, Meter, metered_by
from mapl_flow.core.errors import InputError, MaplFlowError, describe
from mapl_flow.core.variables import holding
from mapl_flow.jobs.attempt import Ended, load_models
from mapl_flow.jobs.loop import LocalJob, Signs
from mapl_flow.jobs.ray.shipping import Parcel, unpack
from mapl_flow.runtime.background import does_no_live_work
from mapl_flow.runtime.job_scope import Compared, compared
from mapl_flow.teams.team import Team


@dataclass(frozen=True)
class Outcome:
    """The runs have their places in the share."""

    runs: list[Ended]
    signs: Signs
    error: MaplFlowError | None


class Worker:
    def __init__(self, is_never_live: bool) -> None:
        self._is_never_live = is_never_live
        self._teams: dict[str, Team] = {}

    def ready(self) -> None:
        """Returns once the worker has started."""

    def run(
        self,
        signs: Signs,
        meter: Meter | None,
        compares: Compared,
        attempts: Parcel,
        keys: Sequence[str],
        *teams: Parcel,
    ) -> Outcome:
        """An error is returned beside the runs that had ended. Only a worker's death is raised."""
        runs: list[Ended] = []
        try:
            sent = zip(keys, teams, strict=True)
            self._teams = {key: self._teams.get(key) or unpack(team.open()) for key, team in sent}
            for team in self._teams.values():
                load_models(team)
            made = [make(self._teams[key]) for key, make in attempts.open()]
            with (
                metered_by(meter),
                holding(does_no_live_work, self._is_never_live),
                holding(compared, compares),
            ):
                for ended in LocalJob(None, None, signs).runs(made, len(made)):
                    runs.append(ended)
        except CapError as error:
            return Outcome(runs, signs, error)
        except Exception as error:
            kind = InputError if isinstance(error, InputError) else MaplFlowError
            return Outcome(runs, signs, kind(describe(error)))
        return Outcome(runs, signs, None)
