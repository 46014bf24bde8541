"""For commands that spend calls on logged runs: choosing the runs, and asking first."""

from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from mapl_flow.cli import options
from mapl_flow.cli.printing import agrees, note
from mapl_flow.core.errors import InputError
from mapl_flow.core.records import MIXED, Run

if TYPE_CHECKING:
    from mapl_flow import Store


@dataclass(frozen=True)
class RunChoice:
    run_ids: Annotated[
        list[str] | None, Argument(metavar="RUN", help="By default the team's newest live runs.")
    ] = None
    limit: Annotated[int, Option(metavar="N", min=1, help="Take the newest N runs.")] = 100
    version: options.OfVersion = None
    tag: options.Tag = None
    yes: Annotated[bool, Option("--yes", "-y", help="Call API models without asking first.")] = False

    def read(
        self,
        store: "Store",
        team: str,
        origin: Any,
        other_team: str = "Choose one with --team.",
        *,
        marked: bool = False,
    ) -> list[Run]:
        """The named runs, or else the newest. `other_team` is the fix if only other teams have any.

        With `marked`, the newest of those that failed or that a person rated or corrected, if there are any.
        """
        from mapl_flow.evaluation.blaming.bad_runs import is_marked

        if self.run_ids:
            return [store.run(one) for one in self.run_ids]
        filters = {"team": team, "version": self.version, "origin": origin, "tag": self.tag}

        def newest(only_marked: bool) -> list[Run]:
            found = store.runs(**filters, newest_first=True, calls=False)
            ids = (run.id for run in found if run.version != MIXED and (not only_marked or is_marked(run)))
            return list(store.by_id(islice(ids, self.limit)).values())

        runs = (marked and newest(True)) or newest(False)
        if not runs:
            teams = store.teams()
            fix = "Check the filters." if team in teams else "Record some, or use: mapl-flow run"
            if teams and team not in teams:
                fix = f"It has runs of: {', '.join(teams)}. {other_team}"
            raise InputError(f'{store.database.name} has no {origin} run of "{team}". {fix}')
        if len(runs) == self.limit:
            note(f"Taking the newest {self.limit:,} of the runs. For more, raise --limit.")
        return runs

    def confirm(self, plan: Any) -> bool:
        """Only a job that uses an API is asked about."""
        unanswered = "These calls may cost money, and nobody answered. To make them, add --yes."
        return self.yes or not plan.uses_api or agrees("Go on?", unanswered)
