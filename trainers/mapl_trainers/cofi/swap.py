"""Swap credit: an answer's mean reward beside the teammates' answers from each run of its task."""

import logging
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from statistics import fmean

from mapl_flow import Run, Store, Team
from mapl_flow.core.answers import answers_in, is_cut_off, said
from mapl_flow.core.failures import fault_of, floor
from mapl_flow.core.records import CONCURRENCY
from mapl_flow.core.tally import why_unfinished
from mapl_flow.data.feedback.groups import by_task
from mapl_flow.evaluation.counterfactual.changes import Changes
from mapl_flow.evaluation.counterfactual.replaying import Replayer
from mapl_flow.jobs.job import run_job
from mapl_flow.jobs.scores import score_all
from mapl_trainers.cofi.choice import why_no_swap
from mapl_trainers.cofi.leave_one_out import Credits

logger = logging.getLogger(__name__)

# Logs may repeat a task hundreds of times, and the rewards would grow with the square of that.
_MOST_TEAMMATES = 8

# A task's id, and what was said at each address.
_Mix = tuple[str, frozenset[tuple[str, str, bool]]]


class Swapped:
    """Each mix of answers goes through the graph with no model call, is scored once, and is not stored."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._asked: Counter[str] = Counter()
        self._shared: Counter[str] = Counter()
        self._error = ""

    def credits(self, team: Team, runs: Sequence[Run], agents: Collection[str]) -> Credits:
        """Where a task's answers cannot be mixed, or a mix has no reward, the agent gets the shared one."""
        credits: Credits = {}
        for group in (group for group in by_task(runs) if len(group) > 1):
            self._error = (reason := why_no_swap(group, agents)) or self._error
            mixes = {
                (run.id, agent): []
                if reason
                else [_mixed(host, run, agent) for host in group[:_MOST_TEAMMATES]]
                for run in group
                for agent in agents
                if answers_in(run, agent)
            }
            rewards = self._rewards(team, group, [mix for own in mixes.values() for mix in own])
            found = {key: [rewards[_key(mix)] for mix in own] for key, own in mixes.items()}
            lacking = {agent for (_, agent), own in found.items() if not own or None in own}
            shared = {run.id: run.reward or 0.0 for run in group}
            for (run, agent), own in found.items():
                self._asked[agent] += 1
                self._shared[agent] += agent in lacking
                value = shared[run] if agent in lacking else fmean(one or 0.0 for one in own)
                credits.setdefault(run, {})[agent] = round(value, 12)
        return credits

    def warn(self) -> None:
        for agent, count in (+self._shared).items():
            logger.warning(
                'In %d of %d runs "%s" learned from the shared reward, as its answer could not be scored '
                "beside those of other runs. The last cause: %s",
                *(count, self._asked[agent], agent, self._error),
            )

    def _rewards(self, team: Team, group: Sequence[Run], mixes: Sequence[Run]) -> dict[_Mix, float | None]:
        assert team.reward
        found = {_key(run): run.reward for run in group}
        if not (new := {key: mix for mix in mixes if (key := _key(mix)) not in found}):
            return found
        replayer = Replayer(team, self._store)
        replayer.prepare(group)
        attempts = (replayer.attempt(mix, Changes(), budget=0, scored=False) for mix in new.values())
        replays = dict(zip(new, run_job(attempts, None, concurrency=CONCURRENCY), strict=True))
        # With the calls as they were made, as a reward may read their tokens or their cost.
        ended = {
            key: replace(run, calls=new[key].calls) for key, run in replays.items() if run.status == "ok"
        }
        for key, given in zip(ended, score_all(team.reward, list(ended.values()), None), strict=True):
            found[key] = given.value
            if given.value is None:
                self._error = given.error or "the reward gave None"
        lowest = floor(value for value in found.values() if value is not None)
        for key in replays.keys() - ended.keys():
            found[key] = lowest if fault_of(replays[key]) == "team" else None
            if found[key] is None:
                self._error = why_unfinished(replays[key]).partition("\n")[0]
        return found


def _mixed(host: Run, guest: Run, agent: str) -> Run:
    """The log of `host`, had the agent answered as it did in `guest`."""
    theirs = {call.address: call for call in answers_in(guest, agent)}
    calls = tuple(
        replace(theirs[call.address], id=call.id, parents=call.parents)
        if call.address in theirs and call.status == "ok"
        else call
        for call in host.calls
    )
    return replace(host, calls=calls, feedback=())


def _key(run: Run) -> _Mix:
    return run.task.id, frozenset(
        (call.address, said(call), is_cut_off(call)) for call in run.calls if call.status == "ok"
    )
