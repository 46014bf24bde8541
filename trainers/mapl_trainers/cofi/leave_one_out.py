"""Leave-one-out credit for training: a run's reward, less that of its replay without the agent."""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from statistics import fmean

from mapl_flow import Run, Store, Team
from mapl_flow.core.failures import outages
from mapl_flow.core.records import CONCURRENCY, derive_seed
from mapl_flow.core.tally import why_unfinished
from mapl_flow.data.feedback.groups import by_task
from mapl_flow.evaluation.counterfactual.ablations import speakers
from mapl_flow.evaluation.counterfactual.changes import changes_for
from mapl_flow.evaluation.counterfactual.replaying import Replayer
from mapl_flow.evaluation.counterfactual.spending import budget_for, calls_made
from mapl_flow.jobs.attempt import Attempt
from mapl_flow.jobs.job import run_job

logger = logging.getLogger(__name__)

# By a run's id and then by agent.
Credits = dict[str, dict[str, float]]


class LeftOut:
    """`calls` counts the model calls that its replays have made."""

    def __init__(self, store: Store, baseline: str, replays: int) -> None:
        self._store, self._baseline, self._replays = store, baseline, replays
        self.calls = 0
        self._asked: Counter[str] = Counter()
        self._shared: Counter[str] = Counter()
        self._errors: dict[str, str] = {}

    def credits(self, team: Team, runs: Sequence[Run], agents: Collection[str]) -> Credits:
        """`team` has the weights that made the runs, and the reward that scored them.

        If a replay has no reward, the agent gets the shared reward in all runs of that task, as a credit and
        a reward cannot be compared.
        """
        without = self._rewards_without(team, runs, agents)
        credits: Credits = {run.id: {} for run in runs}
        for group in by_task(runs):
            for agent in agents:
                own = [run for run in group if agent in speakers(run)]
                whole = all(without[run.id, agent] for run in own)
                self._asked[agent] += len(own)
                self._shared[agent] += 0 if whole else len(own)
                for run in own if whole or len(own) > 1 else ():
                    assert run.reward is not None
                    # Rounded, or the noise of a sum would pass for a signal, which Adam would then scale up.
                    credit = run.reward - (fmean(without[run.id, agent]) if whole else 0)
                    credits[run.id][agent] = round(credit, 12)
        return credits

    def warn(self) -> None:
        for agent, count in (+self._shared).items():
            logger.warning(
                'In %d of %d runs "%s" got no credit of its own, as a replay without it had no reward. Where '
                "its task had other runs, it learned from the shared reward. If the graph parses its answer, "
                "try --baseline resample. The last error: %s",
                *(count, self._asked[agent], agent, self._errors[agent]),
            )

    def _rewards_without(
        self, team: Team, runs: Sequence[Run], agents: Collection[str]
    ) -> dict[tuple[str, str], list[float]]:
        replayer = Replayer(team, self._store)
        wanted = [
            (run, agent, draw)
            for run in runs
            for agent in speakers(run)
            if agent in agents
            for draw in range(self._replays)
        ]

        def attempts() -> Iterator[Attempt]:
            for run, agent, draw in wanted:
                changes = changes_for({agent: self._baseline})
                attempt = replayer.attempt(run, changes, draw=draw, budget=budget_for(run))
                # Not from the run's id, which is random.
                attempt.seed = derive_seed(run.seed or run.id, agent, draw)
                yield attempt

        found: dict[tuple[str, str], list[float]] = defaultdict(list)
        replays = run_job(attempts(), self._store, concurrency=min(len(wanted), 8 * CONCURRENCY))
        for (run, agent, _), again in zip(wanted, replays, strict=True):
            self.calls += calls_made(again)
            if lost := outages(again):
                self._errors[agent] = str(lost[0].error).partition("\n")[0]
            elif again.reward is not None:
                found[run.id, agent].append(again.reward)
            else:
                error = (again.feedback[0].error or "None.") if again.feedback else why_unfinished(again)
                self._errors[agent] = error.partition("\n")[0]
        return found
