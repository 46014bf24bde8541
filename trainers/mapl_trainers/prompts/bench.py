"""Trying a candidate on tasks. Each is replayed, so only the calls that it changes are paid for."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf
from statistics import fmean

from langchain_core.language_models import BaseChatModel

from mapl_flow import Call, MaplFlowError, Run, Training, delete_runs
from mapl_flow.core.failures import fault_of, floor, outages
from mapl_flow.core.records import derive_seed, digest
from mapl_flow.core.tally import why_unfinished
from mapl_flow.core.versions import QUOTES
from mapl_flow.data.feedback.groups import is_teams_work
from mapl_flow.evaluation.counterfactual.changes import Changes
from mapl_flow.evaluation.counterfactual.replaying import Replayer
from mapl_flow.evaluation.counterfactual.spending import budget_for
from mapl_flow.evaluation.counterfactual.trials import FAILED, Outcome, Trial, Trials
from mapl_flow.evaluation.verdicts import MOST_LOST
from mapl_flow.jobs.scores import score_all
from mapl_flow.store.deleted import deleted_sources
from mapl_flow.store.run_rows import UnknownRunError
from mapl_trainers.prompts.candidates import Candidate, changed_agents, settings_of
from mapl_trainers.prompts.items import Item

# As in a verdict.
_FLOORED = ("team", "blocked")


@dataclass(frozen=True)
class Probe:
    """A candidate's run of an item, with the calls at some addresses answered again, or by `answer`."""

    item: Item
    addresses: Collection[str]
    experts: Mapping[str, BaseChatModel]
    answer: str | None = None


class Bench:
    """Every run is stored, and known by its seed. So a resumed training catches up for free."""

    def __init__(self, training: Training, replayer: Replayer, seed: int, concurrency: int) -> None:
        self._training, self._replayer, self._seed = training, replayer, derive_seed(training.id, seed)
        self._own_seed, self.store, self.redact = seed, training.store, replayer.redact
        self._trials = Trials(replayer, "prompts", concurrency)
        self._rolled_out = {run.task.id: run for run in training.own_runs() if is_teams_work(run)}
        self._roots: dict[Item, Outcome] = {}
        # By candidate, in the order that they were tried.
        self._outcomes: dict[str, dict[Item, Outcome]] = {}
        self._candidates: dict[str, Candidate] = {}
        self._probed: dict[tuple[str, int], Outcome] = {}
        self._values: set[float] = set()
        self.start: Candidate = {}

    @property
    def scale(self) -> float:
        return (max(self._values, default=0) - floor(self._values)) or 1.0

    def number(self, value: float) -> float:
        return max(value, floor(self._values)) if value == FAILED else value

    def sides(self, candidate: Candidate, items: Sequence[Item]) -> tuple[list[Item], list[Item]]:
        """The bad, worst first, and the good, best first. Bad is below the mean, or not yet mended."""
        outcomes = zip(items, self.run(candidate, items), strict=True)
        values = {item: self.number(one.value) for item, one in outcomes if one.value is not None}
        # Equal scores may all fall short, as when each run gets half marks. Only 1 is known as full marks.
        is_full = set(values.values()) == {1} == {max(self._values, default=0)}
        edge = fmean(values.values()) if is_full or len(set(values.values())) > 1 else inf
        ranked = sorted(values, key=values.__getitem__)
        bad = [
            one for one in ranked if values[one] < (edge if one.is_rated_bad is None else one.is_rated_bad)
        ]
        return bad, [item for item in reversed(ranked) if item not in bad and not item.is_in_doubt]

    def roots_of(self, items: Sequence[Item]) -> list[Run]:
        return [self._roots[item].replay for item in items if item in self._roots]

    def roots(self, items: Sequence[Item]) -> list[Outcome]:
        """The starting version's runs, which are made and scored when they are first needed."""
        new = [item for item in dict.fromkeys(items) if item not in self._roots]
        if tasks := [item.task for item in new if not item.root and item.task.id not in self._rolled_out]:
            self._rolled_out |= {
                run.task.id: run for run in self._training.sample(tasks, samples=1, seed=self._own_seed)
            }
        fresh = {item: self.store.run(self._rolled_out[item.task.id].id) for item in new if not item.root}
        self._replayer.prepare(fresh.values())
        self._roots |= {
            item: Outcome(run, None, lost[0].error) for item, run in fresh.items() if (lost := outages(run))
        }
        runs = {item: item.root or fresh[item] for item in new if item not in self._roots}
        scored = [item for item in runs if runs[item].status == "ok" and item.is_rated_bad is None]
        scores = (
            score_all(scored[0].rewards[0], [runs[i] for i in scored], self.store, reuse=True)
            if scored
            else []
        )
        for item, given in zip(scored, scores, strict=True):
            self._roots[item] = Outcome(runs[item], given.value, given.error or "The reward gave no value.")
        for item, run in runs.items():
            value = 0.0 if item.is_rated_bad is not None else FAILED if fault_of(run) in _FLOORED else None
            self._roots.setdefault(item, Outcome(run, value, why_unfinished(run)))
        return self._checked([self._roots[item] for item in items])

    def run(self, candidate: Candidate, items: Sequence[Item]) -> list[Outcome]:
        roots = self.roots(items)
        if candidate == self.start:
            return roots
        key = digest(candidate)
        self._candidates[key], known = candidate, self._outcomes.setdefault(key, {})
        known |= {
            item: root for item, root in zip(items, roots, strict=True) if not self._reaches(candidate, root)
        }
        new = [item for item in dict.fromkeys(items) if item not in known]
        trials = [
            self._trial(candidate, item, Changes(), "tried", self._nearest(candidate, item).calls)
            for item in new
        ]
        known |= dict(zip(new, self._made(trials), strict=True))
        return self._checked([known[item] for item in items])

    def whole(self, outcome: Outcome) -> Run:
        """From the store, where its text is redacted."""
        return self.store.run(outcome.replay.id)

    def probe(self, candidate: Candidate, probes: Sequence[Probe]) -> list[Outcome]:
        trials = []
        for probe, outcome in zip(probes, self.run(candidate, [one.item for one in probes]), strict=True):
            root = self._roots[probe.item].replay
            ids = {call.id for call in root.calls if call.address in probe.addresses}
            changes = (
                Changes(dict.fromkeys(ids, probe.answer)) if probe.answer else Changes({}, ids, probe.experts)
            )
            kept = [call for call in self.whole(outcome).calls if call.address not in probe.addresses]
            name = [sorted(probe.addresses), *probe.experts, probe.answer]
            trials.append(self._trial(candidate, probe.item, changes, name, kept))
        new = {key: trial for trial in trials if (key := (trial.run.id, trial.seed)) not in self._probed}
        self._probed |= dict(zip(new, self._made(list(new.values()), are_probes=True), strict=True))
        outcomes = [self._probed[trial.run.id, trial.seed] for trial in trials]
        if outcomes and all(one.value is None for one in outcomes):
            raise MaplFlowError(f"No replay has a value. {outcomes[0].problem}")
        self._note(outcomes)
        return outcomes

    def gains(self, start: Candidate, best: Candidate, items: Sequence[Item]) -> list[float]:
        """The start answers a logged run again too, as that may have been chosen for its bad luck."""
        after, agents = self.run(best, items), changed_agents(start, best)
        again = [item for item in items if item.root and self._reaches(best, self._roots[item])]
        trials = [self._trial(start, item, Changes(resample=agents), agents, ()) for item in again]
        drawn = self._roots | dict(zip(again, self._made(trials), strict=True))
        before = self._checked([drawn[item] for item in items])
        pairs = ((new.value, old.value) for new, old in zip(after, before, strict=True))
        return [
            self.number(new) - self.number(old) for new, old in pairs if new is not None and old is not None
        ]

    def _made(self, trials: Sequence[Trial], *, are_probes: bool = False) -> list[Outcome]:
        """A blocked replay counts as a crash, but a probe's has no value, as in blame.

        With thumbs, a crash loses to a logged run that ended, whether or not any other replay has lost.
        """
        by_thumbs = any(item.is_rated_bad is not None for item in self._roots)

        def valued(trial: Trial, one: Outcome) -> Outcome:
            is_blocked = fault_of(one.replay) == "blocked" and not trial.unanswered(one.replay)
            if one.value == FAILED or (is_blocked and not are_probes):
                return replace(
                    one, value=(-1.0 if trial.run.status == "ok" else 0.0) if by_thumbs else FAILED
                )
            return one

        try:
            return list(map(valued, trials, self._trials.make(trials)))
        finally:
            self._stop_if_deleted({tag.removeprefix(QUOTES) for trial in trials for tag in trial.tags})

    def _stop_if_deleted(self, sources: Collection[str]) -> None:
        """The deletion could not find the replays that have quoted its run since."""
        with self.store.database.transaction() as connection:
            gone = deleted_sources(connection, sources)
        for source in gone:
            delete_runs(tag=QUOTES + source, store=self.store)
        if gone:
            raise UnknownRunError("An example's run was deleted.")

    def _reaches(self, candidate: Candidate, root: Outcome) -> bool:
        agents = changed_agents(self.start, candidate)
        return root.value is not None and any(call.agent in agents for call in root.replay.calls)

    def _nearest(self, candidate: Candidate, item: Item) -> Run:
        """The item's run by the candidate that is most like this one. Equal prompts get its answers."""
        tried = [key for key, own in self._outcomes.items() if item in own]
        key = min(tried, key=lambda key: len(changed_agents(self._candidates[key], candidate)), default=None)
        return self.whole(self._outcomes[key][item]) if key else replace(self._roots[item].replay, calls=())

    def _trial(
        self, candidate: Candidate, item: Item, changes: Changes, name: object, answers: Sequence[Call]
    ) -> Trial:
        root, team, key = self._roots[item].replay, self._training.team, digest(candidate)
        if candidate != self.start:
            team = team.with_settings(f"{self._training.id[:8]}@{key[:6]}", settings_of(candidate, team))
        # A run that failed early is shorter than its repair.
        budget = max(
            budget_for(one.replay)
            for one in ([self._roots[item]] if root.status == "ok" else self._roots.values())
        )
        tags = {QUOTES + one.source for own in team.settings.values() for one in own.examples if one.source}
        seed = derive_seed(self._seed, key, name)
        return Trial(root, changes, seed, budget, item.rewards, team, answers, sorted(tags))

    def _checked(self, outcomes: list[Outcome]) -> list[Outcome]:
        lost = [one for one in outcomes if one.value is None]
        blocked = [one for one in outcomes if one.problem and fault_of(one.replay) == "blocked"]
        for own, what in ((lost, "have no value"), (blocked, "were blocked")):
            if len(own) > max(MOST_LOST * len(outcomes), 1):
                raise MaplFlowError(f"{len(own)} of {len(outcomes)} runs {what}. {own[0].problem}")
        self._note(outcomes)
        return outcomes

    def _note(self, outcomes: Sequence[Outcome]) -> None:
        self._values |= {one.value for one in outcomes if one.value is not None} - {FAILED}
