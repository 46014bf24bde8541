"""`blame`: the agent at fault in each bad run, found by replaying it with other answers."""

import logging
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from statistics import fmean
from typing import Any

from langchain_core.language_models import BaseChatModel

from mapl_flow.core.answers import answer_text, as_message, is_cut_off
from mapl_flow.core.corrections import correction_of
from mapl_flow.core.errors import InputError, MaplFlowError
from mapl_flow.core.failures import outages
from mapl_flow.core.progress import ProgressBar
from mapl_flow.core.records import BLAME, CONCURRENCY, LOCAL, Correction, Feedback, Finding, Run
from mapl_flow.core.redaction import Redact
from mapl_flow.core.tally import counted
from mapl_flow.data.feedback.logs import LOGGED
from mapl_flow.evaluation.blaming.bad_runs import Marks, own_model, thumbs_judge, with_scores
from mapl_flow.evaluation.blaming.cases import Case
from mapl_flow.evaluation.blaming.findings import Blame, by_agent
from mapl_flow.evaluation.blaming.plan import BlamePlan, plan_for
from mapl_flow.evaluation.blaming.rewording import in_one_style
from mapl_flow.evaluation.blaming.search import Draw, Search
from mapl_flow.evaluation.counterfactual.replaying import Replayer, TeamOrGraph, logged_runs
from mapl_flow.evaluation.counterfactual.spending import budget_for
from mapl_flow.evaluation.counterfactual.steadiness import unsteady
from mapl_flow.evaluation.counterfactual.trials import Outcome, Trials
from mapl_flow.jobs.agreement import on_ratings
from mapl_flow.jobs.job import check_job_size
from mapl_flow.jobs.logged_outputs import with_outputs
from mapl_flow.jobs.plans import agree_on, is_api_judge
from mapl_flow.jobs.scores import earlier_feedback, score_all
from mapl_flow.models.agent import Agent
from mapl_flow.rewards import Reward, check_reward, reward_name
from mapl_flow.rewards.names import in_use
from mapl_flow.runtime.cap import cap
from mapl_flow.runtime.detours import model_name
from mapl_flow.store import StoreLike

logger = logging.getLogger(__name__)

# The rated runs that the judge scores, half of them good, to show how far it agrees with people.
_MOST_CHECKED = 40
# With fewer scores, a graded reward is also given to the team's newest runs, to tell what is low.
_LEAST_FOR_SCALE = 30


def blame(
    team: TeamOrGraph,
    runs: Run | str | Iterable[Run | str],
    *,
    reward: Reward | str | None = None,
    expert: str | BaseChatModel | None = None,
    samples: int = 3,
    threshold: float | None = None,
    confirm: Callable[[BlamePlan], bool] | None = None,
    safe_tools: Iterable[Any] = (),
    safe_nodes: Iterable[Any] = (),
    stand_ins: Mapping[str, Any] | None = None,
    redact: Redact | None = None,
    normalize: Callable[[str], str] | None = None,
    config: Mapping[str, Any] | None = None,
    context: Any = None,
    seed: int | None = None,
    store: StoreLike = None,
    concurrency: int = CONCURRENCY,
    progress: bool = True,
) -> Blame:
    """The agent and the call at fault in each bad one of `runs`. The findings are stored with them.

    Other answers come from the `expert`, a model or its name, or else from the agent itself. Each change is
    tried `samples` times, and more where the ranking is in doubt. A reward below `threshold` is bad. With no
    reward, a judge compares the replays with the runs that people rated down. `confirm` is shown each plan
    before it is paid for, and may refuse it. The other arguments are `replay`'s.
    """
    check_job_size(samples, concurrency)
    logged, opened = logged_runs(runs, store)
    for run in (run for run in logged if run.store != opened.database.name):
        raise InputError(f"Run {run.id[:8]} is not in {opened.database.name}, where blame keeps its replays.")
    replayer = Replayer(
        team, opened, reward, safe_tools, stand_ins, redact, normalize, config, context, safe_nodes
    )
    job = _Inquiry(replayer, expert_of(expert), samples, seed or 0, concurrency, progress, confirm)
    with cap() as spent, in_use(replayer.team_for(logged[0]).reward):
        scored = job.examine(logged, threshold)
    findings = {run.id: job.findings[run.id] for run in logged if run.id in job.findings}
    if job.skipped:
        left_out, reason = counted(len(job.skipped), "bad run"), next(iter(job.skipped.values()))
        if not findings:
            raise MaplFlowError(f"No blame can be given in {left_out}. {reason}")
        logger.warning("%s left out. %s", left_out, reason)
    unexplained = [run for run, finding in findings.items() if not finding.agent]
    agreement = on_ratings(scored)
    return Blame(
        by_agent(logged, findings),
        findings,
        unexplained,
        spent.calls,
        job.skipped,
        agreement if agreement.n else None,
    )


def expert_of(given: Any) -> BaseChatModel | None:
    """From a chat model, a model's name, or an `Agent`'s settings."""
    if not isinstance(given, str | Mapping | BaseChatModel | None):
        raise InputError(f'The expert is a chat model or a name such as "openai/gpt-4o", not {given!r:.60}.')
    try:
        expert = {"model": given} if isinstance(given, str) else given
        if isinstance(expert, Mapping):
            # A small local model is at its best when greedy. Many API models refuse any temperature.
            greedy = 0 if str(expert.get("model")).startswith(LOCAL) else None
            expert = Agent("expert", **{"temperature": greedy, **expert})
        if isinstance(expert, Agent):
            expert.check()
    except InputError as error:
        raise InputError(f"The expert cannot be asked. {error}") from error
    return expert


@dataclass
class _Inquiry:
    replayer: Replayer
    expert: BaseChatModel | None
    samples: int
    seed: int
    concurrency: int
    progress: bool
    confirm: Callable[[BlamePlan], bool] | None

    findings: dict[str, Finding] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)

    def examine(self, runs: Sequence[Run], threshold: float | None) -> list[tuple[Run, float]]:
        """Returns the logged runs that were scored, with their scores."""
        team = self.replayer.team_for(runs[0])
        reward, store = team.reward, self.replayer.store
        runs = with_outputs(runs, team.output, store)
        checked = [run for run in runs if run.status == "ok"]
        if reward:
            check_reward(reward, team.roles, [run.task for run in runs])
            scores = self._score(reward, checked)
            if scores and all(score.value is None for score in scores):
                raise MaplFlowError(f"The reward gave no value for any run. {scores[0].error or ''}".strip())
            runs = with_scores(runs, {run.id: score for run, score in zip(checked, scores, strict=True)})
        marks = self._marks(runs, reward, threshold)
        bad = [run for run in runs if marks.is_bad(run)]
        if not (reward or bad or any(marks.by_people(run) for run in runs)):
            raise InputError(
                'Nothing tells which runs are bad. Rate some, or give a reward, as the team file\'s "reward".'
            )
        originals, self.skipped = self.replayer.repeatable(bad, self.concurrency)
        bad = [run for run in bad if run.id in originals]
        if not bad:
            return []
        if reward:
            rewards = [[reward]] * len(bad)
        else:
            reward = judge = thumbs_judge(self.expert or own_model(self.replayer, bad), runs)
            rewards = [
                in_one_style(judge, run, originals[run.id], store, self.replayer.redact) for run in bad
            ]
            sides = ([run for run in checked if marks.by_people(run) is side] for side in (False, True))
            # With one side alone there is nothing to agree on.
            checked = list(islice(chain.from_iterable(zip(*sides, strict=False)), _MOST_CHECKED))
        # A run that failed early is shorter than its repair.
        longest = max(map(budget_for, runs))
        cases = [self._case(run, own, marks, longest) for run, own in zip(bad, rewards, strict=True)]
        self._search(cases, originals, reward, checks=0 if team.reward else _unscored(checked, reward))
        scores = scores if team.reward else score_all(reward, checked, store, reuse=True)
        return [(run, s.value) for run, s in zip(checked, scores, strict=True) if s.value is not None]

    def _score(self, reward: Reward, runs: Sequence[Run], *, for_scale: bool = False) -> list[Feedback]:
        if is_api_judge(reward) and (unscored := _unscored(runs, reward)):
            plan = BlamePlan(uses_api=True, judge_calls=unscored, for_scale=for_scale)
            agree_on(plan, self.confirm, show=self.progress)
        label = "Scoring" if self.progress else None
        return score_all(reward, runs, self.replayer.store, reuse=True, label=label)

    def _marks(self, runs: Sequence[Run], reward: Reward | None, threshold: float | None) -> Marks:
        """The runs may be the bad ones alone, whose own mean would make half of them good."""
        store, name = self.replayer.store, reward and reward_name(reward)
        marks = Marks(runs, store, name, threshold)
        unrated = (run for run in runs if run.status == "ok" and marks.by_people(run) is None)
        if not (reward and marks.is_relative and any(unrated)):
            return marks
        if len(marks.scores) < _LEAST_FOR_SCALE:
            newest = store.runs(
                team=runs[0].team, origin=LOGGED, calls=False, newest_first=True, limit=_LEAST_FOR_SCALE
            )
            others = [run for run in newest if not earlier_feedback(run, reward_name(reward))]
            others = with_outputs(others, self.replayer.team_for(runs[0]).output, store)
            self._score(reward, [run for run in others if run.status == "ok"], for_scale=True)
            marks = Marks(runs, store, name, threshold)
        if self.progress:
            mean, count = f"{fmean(marks.scores):.3g}", counted(len(marks.scores), "run")
            line = (
                f"A reward counts as bad below {mean}, the mean of {count}. A threshold moves that line."
                if len(set(marks.scores)) > 1
                else f"Every reward is {mean}. To say what is bad, give a threshold."
            )
            print(line, file=sys.stderr)
        return marks

    def _case(self, run: Run, rewards: Sequence[Reward], marks: Marks, longest: int) -> Case:
        search = Search(
            run,
            self.samples,
            marks.scale,
            has_expert=bool(self.expert),
            lowest=marks.lowest,
            is_compared=not self.replayer.team_for(run).reward,
        )
        budget = budget_for(run) if run.status == "ok" else longest
        return Case(
            search,
            rewards,
            self.expert,
            self.seed,
            budget,
            allowed=budget * 2 * max(self.samples, 3) * (len(search.leads) + 4),
            store=self.replayer.store,
        )

    def _search(self, cases: Sequence[Case], first: Mapping[str, Run], reward: Reward, checks: int) -> None:
        """A few runs at a time, so that a cap leaves whole findings."""
        trials = Trials(self.replayer, BLAME, self.concurrency)
        for case in cases:
            case.catch_up(trials)
        if (unfinished := [case for case in cases if case.wanted()]) or checks:
            expert = model_name(self.expert) if self.expert else None
            agree_on(
                plan_for(unfinished, expert, reward, checks, self.samples), self.confirm, show=self.progress
            )
        waiting, going = iter(cases), list[Case]()
        with ProgressBar("Blaming", len(cases), show=self.progress and bool(unfinished)) as bar:
            while going := [*going, *islice(waiting, max(self.concurrency // 4, 1) - len(going))]:
                wanted = {case: case.wanted() for case in going}
                ended = [case for case in going if not wanted[case]]
                self.skipped |= unsteady(
                    self.replayer, [case.search.run for case in ended], first, self.concurrency
                )
                for case in ended:
                    if case.search.run.id in self.skipped:
                        trials.disown(case.replays.values())
                    else:
                        self._close(case)
                    bar.advance()
                going = [case for case in going if wanted[case]]
                draws = [(case, draw) for case in going for draw in wanted[case]]
                outcomes = trials.make([case.trial(draw) for case, draw in draws])
                for (case, draw), outcome in zip(draws, outcomes, strict=True):
                    case.add(draw, outcome)
                _check_expert(cases, draws, outcomes)

    def _close(self, case: Case) -> None:
        search, store = case.search, self.replayer.store
        run, lead = search.run, search.culprit()
        if search.has_gaps:
            self.skipped[run.id] = f"Replays of run {run.id[:8]} have no value. {case.problem}"
            return
        if lead and search.call_of(lead) in outages(run):
            lost = search.call_of(lead)
            self.skipped[run.id] = f"A provider failed {lost.address} in run {run.id[:8]}. {lost.error}"
            return
        about: dict[str, Any] = {}
        correction: Correction | None = None
        if lead:
            wrong = search.call_of(lead)
            about = {"agent": lead.agent, "call": wrong.id, "gain": search.gain(lead)}
            if repair := case.repairs.chosen():
                replay, right = repair
                about |= {"repair": answer_text(right), "replay": replay.id}
                # A draw, or a call that failed, has no answer to correct.
                with suppress(InputError):
                    correction = correction_of(run, as_message(right), call=wrong.id, source="model")
                correction = None if is_cut_off(right) else correction
        expert = model_name(self.expert) if self.expert else None
        finding = self.findings[run.id] = Finding(
            search.gains(), reward_name(case.rewards[-1]), expert=expert, **about
        )
        store.set_blame(run.id, finding, correction, redact=self.replayer.redact)


def _check_expert(cases: Sequence[Case], draws: Sequence[tuple[Case, Draw]], made: Sequence[Outcome]) -> None:
    """One that has never answered has a wrong key or name, or refuses the form of the requests."""
    own = [
        (case.trial(draw), one) for (case, draw), one in zip(draws, made, strict=True) if draw.arm.expert_for
    ]
    lost = [
        (call := trial.unanswered(one.replay)) and call.agent in trial.changes.experts for trial, one in own
    ]
    known = (case.search.known(arm) for case in cases for arm in [*case.search.values] if arm.expert_for)
    if own and all(lost) and not any(known):
        raise MaplFlowError(own[0][1].problem)


def _unscored(runs: Sequence[Run], reward: Reward) -> int:
    name = reward_name(reward)
    return sum(not earlier_feedback(run, name) for run in runs)
