"""Applying a reward to stored runs, and setting it against people's feedback on them."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from mapl_flow.core.errors import InputError, MaplFlowError
from mapl_flow.core.records import Feedback, Run, now
from mapl_flow.core.tally import counted
from mapl_flow.data.feedback.logs import in_preferences
from mapl_flow.jobs import agreement
from mapl_flow.jobs.comparisons import Comparison, compare_all, needs_judge
from mapl_flow.jobs.logged_outputs import outdated, with_outputs
from mapl_flow.jobs.plans import Plan, agree_on, is_api_judge
from mapl_flow.jobs.scores import earlier_feedback, score_all
from mapl_flow.rewards import Reward, check_reward, reward_name
from mapl_flow.rewards.judge import Judge
from mapl_flow.rewards.renaming import adopt_old_scores
from mapl_flow.store import Store
from mapl_flow.store.labels import remove_verdicts
from mapl_flow.teams.team import Team

logger = logging.getLogger(__name__)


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
    again: bool,
    confirm: Callable[[Plan], bool],
) -> Scoring:
    """Score stored runs with the team's reward. Each score is stored as soon as it is known."""
    if not (reward := team.reward):
        raise InputError(
            f'Team "{team.name}" has no reward to score by. Add "reward:" to its file, or give --reward.'
        )
    for recorded_as in {run.team for run in runs}:
        adopt_old_scores(store, recorded_as, reward)
    name, given = reward_name(reward), store.by_id(run.id for run in runs)
    ended = {run.id: run for run in with_outputs([*given.values()], team.output, store) if run.status == "ok"}
    if not ended:
        raise MaplFlowError("None of these runs ended well, so there is no answer to score.")
    pairs, is_judge = _preferred_pairs(ended, team, store), isinstance(reward, Judge)
    # A function needs a value for both runs of a pair, though only one was chosen.
    needed = ended if is_judge else {run.id: run for pair in pairs for run in pair} | ended
    known = {
        run.id: earlier for run in needed.values() if not again and (earlier := earlier_feedback(run, name))
    }
    renewed = {run.id for run in ended.values() if again or name in (one.name for one in run.feedback)}
    renewed -= known.keys()
    # What the reward's earlier values decided, as in `branch`, stands or falls with the new ones.
    own = [one for one in store.preferences() if one.name == name] if renewed or is_judge else []
    decided = [one for one in own if not is_judge and (one.winner in renewed or one.loser in renewed)]
    others = store.by_id(in_preferences(decided) - ended.keys())
    kept = ended | {run.id: run for run in with_outputs([*others.values()], team.output, store)}
    bare = [run for run in (kept | needed).values() if run.id not in known]
    asked = [winner for winner, loser in pairs if is_judge and needs_judge(winner, loser, reward)]
    if bare or asked:
        check_reward(reward, team.roles, [run.task for run in (*bare, *asked)])
        agree_on(_plan(reward, len(bare), len(asked)), confirm)

    scores = dict(known)
    for place in (store, None):
        some = [run for run in bare if (run.id in kept) == (place is store)]
        found = score_all(reward, some, place, label="Scoring", at_once=concurrency)
        scores.update(zip((run.id for run in some), found, strict=True))
    # These verdicts are not stored: a trainer would take each for a second preference between the two.
    compared = compare_all(reward, pairs, None, scores=scores, label="Judging", at_once=concurrency)

    # A value that another reward has since displaced becomes the run's reward again.
    for run in ended.keys() & known.keys():
        if known[run] is not [f for f in ended[run].feedback if f.source != "person" and not f.agent][-1]:
            store.add_feedback(run, replace(known[run], created_at=now()))
    anew = compare_all(reward, [(kept[one.winner], kept[one.loser]) for one in decided], None, scores=scores)
    overturned = [old for old, new in zip(decided, anew, strict=True) if new.outcome != 1 and not new.error]
    judged = [one for one in own if is_judge and (one.winner in ended or one.loser in ended)]
    remove_verdicts(store, overturned + outdated(judged, team.output, store, now()))

    values = {run: scores[run].value for run in ended}
    present = {run: value for run, value in values.items() if value is not None}
    _warn_of_missing({run: scores[run] for run in ended}, compared if is_judge else ())
    return Scoring(
        reward=name,
        scored=len(present.keys() - known.keys()),
        reused=len(present.keys() & known.keys()),
        missing=len(values) - len(present),
        skipped=len(given) - len(ended),
        mean=fmean(present.values()) if present else None,
        preferences=agreement.on_preferences(compared),
        ratings=agreement.on_ratings([(ended[run], value) for run, value in present.items()]),
        runs=values,
    )


def _plan(reward: Reward, runs: int, pairs: int) -> Plan:
    work = [f"score {counted(runs, 'run')}"] * bool(runs)
    work += [f"compare {counted(pairs, 'pair')} in both orders"] * bool(pairs)
    paid = f", in {counted(runs + 2 * pairs, 'API call')}" * is_api_judge(reward)
    return Plan(f"{reward_name(reward)} will {' and '.join(work)}{paid}.", bool(paid))


def _preferred_pairs(chosen: Mapping[str, Run], team: Team, store: Store) -> list[tuple[Run, Run]]:
    """People's, with the winner first. The other run is often a replay, which the filters leave out."""

    def read(run: str) -> Run:
        return chosen.get(run) or with_outputs([store.run(run)], team.output, store)[0]

    pairs = [
        (read(winner), read(loser))
        for winner, loser in agreement.preferred_by_people(store.preferences())
        if winner in chosen or loser in chosen
    ]
    return [pair for pair in pairs if all(run.status == "ok" for run in pair)]


def _warn_of_missing(scores: Mapping[str, Feedback], judged: Sequence[Comparison]) -> None:
    if missing := {run: own.error for run, own in scores.items() if own.value is None}:
        first = next((f" The first, {run[:8]}: {error}" for run, error in missing.items() if error), "")
        logger.warning("The reward gave no value for %d of %d runs.%s", len(missing), len(scores), first)
    if lost := [f"{one.first.id[:8]} and {one.second.id[:8]}: {one.error}" for one in judged if one.error]:
        logger.warning("%d of %d verdicts are missing. The first, on %s", len(lost), len(judged), lost[0])
