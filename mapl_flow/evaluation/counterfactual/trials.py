"""Scored replays that are paid for once. One that the store has, whole or in part, is taken from there."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from mapl_flow.core.failures import fault_of, outages
from mapl_flow.core.process.fingerprints import fingerprint
from mapl_flow.core.process.threads import as_each_ends
from mapl_flow.core.records import Call, Feedback, Run, derive_seed, digest, now
from mapl_flow.core.tally import why_unfinished
from mapl_flow.evaluation.counterfactual.changes import Changes
from mapl_flow.evaluation.counterfactual.replaying import Replayer
from mapl_flow.evaluation.counterfactual.script import OVER_BUDGET
from mapl_flow.jobs.attempt import Attempt
from mapl_flow.jobs.job import run_job
from mapl_flow.jobs.scores import score_all
from mapl_flow.rewards import REWARDS_AT_ONCE, Reward, reward_name
from mapl_flow.runtime.detours import model_name
from mapl_flow.teams.edits import team_fingerprint
from mapl_flow.teams.team import Team

# The value of a replay that the team failed, until the floor is known.
FAILED = -math.inf
# Draw 0 would give the dependents the random numbers that they had.
_DRAW = 1


@dataclass(frozen=True)
class Trial:
    """A replay of `run`, which is known among that run's others by its `seed`.

    Each of the `rewards` is asked only if none before it gave 0, and the last that is asked decides.
    `team` takes the place of the run's own version. `answers` are given again to the same prompts.
    """

    run: Run
    changes: Changes
    seed: int
    budget: int
    rewards: Sequence[Reward]
    team: Team | None = None
    answers: Sequence[Call] = ()
    tags: Sequence[str] = ()

    def unanswered(self, replay: Run) -> Call | None:
        """A fresh call that a provider failed, or an expert refused. The app may have caught that."""
        return next((call for call in outages(replay, self.changes.experts) if not call.answered_by), None)


@dataclass(frozen=True)
class Outcome:
    """With no `value`, the team is not at fault, and `problem` says why."""

    replay: Run
    value: float | None
    problem: str | None = None


class Trials:
    """The replays are tagged with `purpose`, and with a hash of the team's code."""

    def __init__(self, replayer: Replayer, purpose: str, concurrency: int) -> None:
        self._replayer, self._purpose, self._concurrency = replayer, purpose, concurrency
        self._store, self._began = replayer.store, now()
        self._tags: dict[str, str] = {}
        # By a run's id, and then by their seeds: its replays from before, without their calls.
        self._earlier: dict[str, dict[int | None, Run]] = {}

    def known(self, trial: Trial) -> Outcome | None:
        """Its outcome, if there is nothing left to pay for."""
        replay = self._done(trial)
        return self._outcome(trial, replay, pay=False) if replay else None

    def make(self, trials: Sequence[Trial]) -> list[Outcome]:
        done = list(map(self._done, trials))
        attempts = [self._attempt(trial) for trial, replay in zip(trials, done, strict=True) if not replay]
        # All of them first, as the job raises at its end if a cap has stopped it.
        made = iter(
            [*run_job(attempts, self._store, concurrency=self._concurrency, redact=self._replayer.redact)]
        )
        scoring = [
            partial(self._outcome, trial, one or next(made)) for trial, one in zip(trials, done, strict=True)
        ]
        return [outcome for _, outcome in sorted(as_each_ends(scoring, REWARDS_AT_ONCE)) if outcome]

    def disown(self, replays: Iterable[str]) -> None:
        """The next job makes these again, and does not pay for their answers twice."""
        for replay in map(self._store.run, replays):
            tags = tuple(f"{tag}:void" if tag in self._tags.values() else tag for tag in replay.tags)
            self._store.writer.submit(replace(replay, tags=tags, feedback=()), self._replayer.redact).result()

    def _outcome(self, trial: Trial, replay: Run, *, pay: bool = True) -> Outcome | None:
        if lost := trial.unanswered(replay):
            expert = trial.changes.experts.get(lost.agent)
            who = f"The expert, {model_name(expert)}," if expert else f'The model of "{lost.agent}"'
            return Outcome(replay, None, f"{who} gave no answer. {lost.error}")
        if fault_of(replay) == "team" or replay.error == OVER_BUDGET.format(trial.budget):
            return Outcome(replay, FAILED)
        if replay.status != "ok":
            return Outcome(replay, None, why_unfinished(replay))
        for reward in trial.rewards:
            if not (given := self._given(reward, replay)):
                if not pay:
                    return None
                (given,) = score_all(reward, [replay], self._store)
            if not given.value:
                break
        assert given
        return Outcome(
            replay, given.value, given.error or "The reward gave no value." if given.value is None else None
        )

    def _given(self, reward: Reward, replay: Run) -> Feedback | None:
        """A reward that failed in an earlier job is asked again."""
        name = reward_name(reward)
        given = next((one for one in reversed(replay.feedback) if one.name == name), None)
        return None if given and given.error and replay.started_at < self._began else given

    def _done(self, trial: Trial) -> Run | None:
        """The stored replay, if it came to its end, and the team has not been edited since."""
        replay = self._stored(trial)
        if not replay or self._tag(trial.run) not in replay.tags:
            return None
        replay = self._store.run(replay.id)
        has_ended = fault_of(replay) in (None, "team") or replay.error == OVER_BUDGET.format(trial.budget)
        return replay if has_ended and not trial.unanswered(replay) else None

    def _stored(self, trial: Trial) -> Run | None:
        if (run := trial.run.id) not in self._earlier:
            self._earlier[run] = {one.seed: one for one in self._store.runs(source=run, calls=False)}
        return self._earlier[run].get(derive_seed(trial.seed, run, _DRAW))

    def _attempt(self, trial: Trial) -> Attempt:
        stopped = self._stored(trial)
        answers = (*trial.answers, *(self._store.run(stopped.id).calls if stopped else ()))
        attempt = self._replayer.attempt(
            trial.run,
            trial.changes,
            seed=trial.seed,
            draw=_DRAW,
            budget=trial.budget,
            tags=(self._tag(trial.run), *trial.tags),
            begun=replace(trial.run, calls=answers) if answers else None,
            team=trial.team,
        )
        attempt.team.reward = trial.rewards[0]
        return attempt

    def _tag(self, run: Run) -> str:
        if run.version not in self._tags:
            team = self._replayer.team_for(run)
            mark = digest([team_fingerprint(team), fingerprint(team.stand_ins).hash])
            self._tags[run.version] = f"{self._purpose}:{mark[:8]}"
        return self._tags[run.version]
