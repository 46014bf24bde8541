"""The order in which an evaluation's teams take each task, and whether that order shows in their runs.

An app may remember a run, in ways that no reading of its source finds. So each task has its own order,
which keeps that from favouring a team, and lets it be measured.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice

from mapl_flow.core.grouping import grouped
from mapl_flow.core.progress import ProgressBar
from mapl_flow.core.records import Run, Task, derive_seed
from mapl_flow.core.stats import stands_out
from mapl_flow.evaluation.verdicts import REMEMBERS, Verdict, outcomes_of
from mapl_flow.jobs.attempt import Attempt, can_act, load_models
from mapl_flow.jobs.job import run_job
from mapl_flow.jobs.rollouts import Rollouts
from mapl_flow.rewards.renaming import adopt_old_scores
from mapl_flow.store import Store
from mapl_flow.teams.team import Team

_CAUSE = f"whichever version made it. {REMEMBERS}"


@dataclass(frozen=True)
class Turns:
    """`teams` are by their labels."""

    teams: Mapping[str, Team]
    tasks: Sequence[Task]
    store: Store
    samples: int
    seed: int
    concurrency: int
    progress: bool

    def runs(self) -> dict[str, tuple[Run, ...]]:
        """Each team's, in the order of the tasks. A turn ends before the next begins."""
        for team in self.teams.values():
            adopt_old_scores(self.store, team.name, team.reward)
            load_models(team)
        made = {label: [list[Run]() for _ in self.tasks] for label in self.teams}
        for turn, job in self._jobs():
            labels = [label for label in self.teams if label in job.values()]
            part = f" (turn {turn + 1} of {len(self.teams)})" * (self._is_mixed and len(self.teams) > 1)
            title = f"Evaluating {', '.join(labels)}{part}"
            with ProgressBar(title, len(job) * self.samples, show=self.progress) as bar:
                # The mean of several teams' rewards would say nothing.
                on_run = bar.add_run if len(labels) == 1 else lambda _: bar.advance()
                runs = [
                    *run_job(self._attempts(job), self.store, concurrency=self.concurrency, on_run=on_run)
                ]
            for number, (place, label) in enumerate(job.items()):
                made[label][place] = runs[number * self.samples : (number + 1) * self.samples]
        return {label: tuple(run for runs in own for run in runs) for label, own in made.items()}

    def tilt(
        self, runs: Mapping[str, Sequence[Run]], ours: str, theirs: str, agents: Collection[str]
    ) -> str | None:
        """How the order shows in two teams' runs, if it surely does. They differ in those `agents`."""
        if not self._is_mixed:
            return None
        led = {task for task, order in self._orders.items() if order.index(ours) < order.index(theirs)}
        gaps = Verdict.of(outcomes_of(runs[ours]), outcomes_of(runs[theirs])).gaps
        if sign := stands_out(gaps, led):
            return f"a task's later run scored {'lower' if sign > 0 else 'higher'} than its first, {_CAUSE}"
        # A version that is answered from the other's run would pass for its equal.
        own, other = (_calls_by_task(runs[label], agents) for label in (ours, theirs))
        by_turn = [(own[task], other[task])[:: 1 if task in led else -1] for task in own]
        is_plain = len(by_turn) > 1 and all(first and not later for first, later in by_turn)
        if is_plain or stands_out({task: own[task] - other[task] for task in own}, led) > 0:
            return f"a task's later run made fewer calls of {', '.join(agents)} than its first, {_CAUSE}"
        return None

    @cached_property
    def _is_mixed(self) -> bool:
        """Teams that run none of the app's code each have a turn to themselves, so none slows another."""
        return any(map(can_act, self.teams.values()))

    @cached_property
    def _orders(self) -> dict[str, list[str]]:
        """Each team has each place as often as any other, and is ahead of any other in half of the tasks."""
        labels, found = list(self.teams), {}
        drawn = sorted(
            {task.id for task in self.tasks}, key=lambda task: derive_seed(self.seed, "turn", task)
        )
        for rank, task in enumerate(drawn):
            start, is_backwards = divmod(rank % (2 * len(labels)) if self._is_mixed else 0, 2)
            found[task] = [*labels[start:], *labels[:start]][:: -1 if is_backwards else 1]
        return found

    def _jobs(self) -> Iterator[tuple[int, dict[int, str]]]:
        """Each with its turn. A job has the team that takes a task, by that task's place."""
        # Local models work in batches, in which a quick team would wait for a slow one.
        is_local = any(agent.is_local for team in self.teams.values() for agent in team.agents.values())
        for turn in range(len(self.teams)):
            takers = {place: self._orders[task.id][turn] for place, task in enumerate(self.tasks)}
            apart = [{place: own for place, own in takers.items() if own == label} for label in self.teams]
            yield from ((turn, job) for job in (apart if is_local else [takers]) if job)

    def _attempts(self, job: Mapping[int, str]) -> Iterator[Attempt]:
        tasks = grouped((label, self.tasks[place]) for place, label in job.items())
        # All are given the config and the context that the first one has logged.
        rollouts = partial(Rollouts, logged_by=next(iter(self.teams.values())).name)
        waiting = {
            label: rollouts(self.teams[label], own, self.store, "eval", self.samples, self.seed).attempts()
            for label, own in tasks.items()
        }
        for label in job.values():
            for attempt in islice(waiting[label], self.samples):
                attempt.side = label
                yield attempt


def _calls_by_task(runs: Sequence[Run], agents: Collection[str]) -> Counter[str]:
    found = Counter[str]()
    for run in runs:
        found[run.task.id] += sum(call.kind == "model" and call.agent in agents for call in run.calls)
    return found
