"""Applying a reward to stored runs, and setting it against people's feedback on them."""

import logging
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

from mapl_flow.core.caps import CapError, all_or_nothing
from mapl_flow.core.errors import InputError, MaplFlowError, describe
from mapl_flow.core.escapes import inert
from mapl_flow.core.process.threads import as_each_ends
from mapl_flow.core.progress import ProgressBar
from mapl_flow.core.records import Feedback, Run
from mapl_flow.core.redaction import Cleaner
from mapl_flow.core.tally import counted
from mapl_flow.data.feedback.logs import in_preferences
from mapl_flow.jobs import agreement
from mapl_flow.rewards import NO_MODEL, Reward, check_reward, reward_name, score
from mapl_flow.rewards.judge import Judge
from mapl_flow.rewards.renaming import adopt_old_scores
from mapl_flow.store import Store
from mapl_flow.store.labels import remove_verdicts
from mapl_flow.teams.team import Team

logger = logging.getLogger(__name__)

# The run that people preferred, and the other.
_Pair = tuple[Run, Run]


@dataclass(frozen=True)
class Plan:
    """What is about to be spent. Only a judge's calls can be counted."""

    reward: str
    runs: int
    pairs: int
    api_calls: int

    def __str__(self) -> str:
        work = [f"score {counted(self.runs, 'run')}"] * bool(self.runs)
        work += [f"compare {counted(self.pairs, 'pair')} in both orders"] * bool(self.pairs)
        paid = f", in {counted(self.api_calls, 'API call')}" * bool(self.api_calls)
        return f"{self.reward} will {' and '.join(work)}{paid}."


@dataclass(frozen=True)
class Scoring:
    """Of the runs given, `scored` got a value now, `reused` had one, and `missing` have none.

    `skipped` counts those that did not end well. `runs` has the value of each of the others, by its id.
    """

    reward: str
    scored: int
    reused: int
    missing: int
    skipped: int
    mean: float | None
    preferences: agreement.PreferenceAgreement
    ratings: agreement.RatingAgreement
    runs: Mapping[str, float | None]


def score_runs(
    team: Team,
    runs: Sequence[Run],
    store: Store,
    *,
    concurrency: int,
    again: bool = False,
    confirm: Callable[[Plan], bool] | None = None,
    progress: bool = True,
) -> Scoring:
    """Score whole stored runs with the team's reward. Each score is stored as soon as it is known."""
    if not (reward := team.reward):
        raise InputError(
            f'Team "{team.name}" has no reward to score by. Add "reward:" to its file, or give --reward.'
        )
    name, given = reward_name(reward), {run.id: _renamed(store, reward, run) for run in runs}
    ended = {run.id: run for run in given.values() if run.status == "ok"}
    if not ended:
        raise MaplFlowError("None of these runs ended well, so there is no answer to score.")
    pairs = _preferred_pairs(ended, store)
    pairwise = hasattr(reward, "compare")
    # A reward that cannot compare needs a value for both runs of a pair, though only one was chosen.
    needed = ended if pairwise else {run.id: run for pair in pairs for run in pair} | ended
    known = {
        run.id: earlier for run in needed.values() if not again and (earlier := earlier_feedback(run, name))
    }
    bare = [run for run in needed.values() if run.id not in known]
    # What the reward's earlier values decided, as in `branch`, stands or falls with the new ones.
    own = [one for one in store.preferences() if one.name == name] if again and not pairwise else []
    decided = [one for one in own if one.winner in ended or one.loser in ended]
    others = store.by_id(in_preferences(decided) - ended.keys())
    bare += [run for run in others.values() if run.id not in needed]
    asked = [pair for pair in pairs if pairwise and pair[0].output != pair[1].output]

    job = _Job(reward, store)
    if bare or asked:
        check_reward(reward, team.roles, [run.task for run in (*bare, *(winner for winner, _ in asked))])
        paid = isinstance(reward, Judge) and not reward.agent.is_local
        plan = Plan(name, len(bare), len(asked), paid * (len(bare) + 2 * len(asked)))
        if progress:
            print(inert(str(plan)), file=sys.stderr)
        if confirm and not confirm(plan):
            raise MaplFlowError("The plan was refused, and nothing was spent on it.")
        work = [partial(job.score, run, keep=run.id in ended or run.id in others) for run in bare]
        work += [partial(job.compare, pair) for pair in asked]
        with ProgressBar("Scoring", len(work), show=progress and len(work) > 1) as bar:
            for _ in as_each_ends(work, concurrency):
                bar.advance()

    # A value that another reward has since displaced becomes the run's reward again.
    for run in ended.keys() & known.keys():
        if known[run] is not [f for f in ended[run].feedback if f.source != "person" and not f.agent][-1]:
            store.add_feedback({run: known[run]})
    feedback = known | job.feedback
    values = {run: feedback[run].value for run in ended}
    checked = (one for one in decided if not (feedback[one.winner].error or feedback[one.loser].error))
    remove_verdicts(
        store, [p for p in checked if _order(feedback[p.winner].value, feedback[p.loser].value) != 1]
    )
    present = {run: value for run, value in values.items() if value is not None}
    outcomes = [
        job.outcomes.get((a.id, b.id), 0) if pairwise else _order(feedback[a.id].value, feedback[b.id].value)
        for a, b in pairs
    ]
    ratings = [(agreement.rating_by_people(ended[run]), value) for run, value in present.items()]
    _warn_of_missing({run: feedback[run] for run in ended}, job.pair_errors, len(pairs))
    return Scoring(
        reward=name,
        scored=len(present.keys() - known.keys()),
        reused=len(present.keys() & known.keys()),
        missing=len(values) - len(present),
        skipped=len(given) - len(ended),
        mean=fmean(present.values()) if present else None,
        preferences=agreement.on_preferences(outcomes),
        ratings=agreement.on_ratings([(rating, value) for rating, value in ratings if rating is not None]),
        runs=values,
    )


def score_into(store: Store | None, reward: Reward, run: Run) -> Feedback:
    """Score a run that is stored already. An error's text may quote a key, so it is cleaned."""
    feedback = score(reward, run)
    feedback = replace(feedback, error=feedback.error and Cleaner().text(feedback.error))
    if store:
        store.add_feedback({run.id: feedback})
    return feedback


def feedback_by(store: Store, reward: Reward, run: Run) -> Feedback:
    """What this reward has given the run, which is scored now if it has nothing."""
    return earlier_feedback(_renamed(store, reward, run), reward_name(reward)) or score_into(
        store, reward, run
    )


def _renamed(store: Store, reward: Reward, run: Run) -> Run:
    """The run may have been read before its old scores were taken over."""
    old = adopt_old_scores(store, run.team, reward)
    if all(feedback.name != old for feedback in run.feedback):
        return run
    return run if old == reward_name(reward) else replace(run, feedback=store.run(run.id).feedback)


class _Job:
    """Its methods run on worker threads."""

    def __init__(self, reward: Reward, store: Store) -> None:
        self._reward, self._store = reward, store
        self.feedback: dict[str, Feedback] = {}
        self.outcomes: dict[tuple[str, str], int | None] = {}
        self.pair_errors: list[str] = []

    def score(self, run: Run, *, keep: bool) -> None:
        self.feedback[run.id] = score_into(self._store if keep else None, self._reward, run)

    def compare(self, pair: _Pair) -> None:
        """The outcome is not stored: a trainer would take it for a second preference between the two."""
        winner, loser = pair
        outcome, why = None, "A verdict was unreadable."
        try:
            with all_or_nothing():
                outcome = self._reward.compare(winner.task, winner, loser)  # type: ignore[attr-defined]
        except (*NO_MODEL, CapError):
            raise
        except Exception as error:
            why = Cleaner().text(describe(error))
        if outcome is None:
            self.pair_errors.append(f"The first, {winner.id[:8]} and {loser.id[:8]}: {why}")
        self.outcomes[winner.id, loser.id] = outcome


def earlier_feedback(run: Run, name: str) -> Feedback | None:
    """A reward that failed is tried again. One that returned None has given its answer."""
    latest = next((f for f in reversed(run.feedback) if f.name == name and not f.agent), None)
    return None if latest and latest.error else latest


def _preferred_pairs(chosen: Mapping[str, Run], store: Store) -> list[_Pair]:
    """The other run of a pair is often a replay, which the filters leave out."""
    pairs = [
        (chosen.get(winner) or store.run(winner), chosen.get(loser) or store.run(loser))
        for winner, loser in agreement.preferred_by_people(store.preferences())
        if winner in chosen or loser in chosen
    ]
    return [pair for pair in pairs if all(run.status == "ok" for run in pair)]


def _order(winner: float | None, loser: float | None) -> int | None:
    return None if winner is None or loser is None else (winner > loser) - (winner < loser)


def _warn_of_missing(feedback: Mapping[str, Feedback], pair_errors: Sequence[str], pairs: int) -> None:
    if missing := {run: own.error for run, own in feedback.items() if own.value is None}:
        first = next((f" The first, {run[:8]}: {error}" for run, error in missing.items() if error), "")
        logger.warning("The reward gave no value for %d of %d runs.%s", len(missing), len(feedback), first)
    if pair_errors:
        logger.warning("%d of %d pairs could not be compared. %s", len(pair_errors), pairs, pair_errors[0])
