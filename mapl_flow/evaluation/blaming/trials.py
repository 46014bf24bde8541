"""Making the replays that a run's search asks for. Those that the store has are not paid for again."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from langchain_core.language_models import BaseChatModel

from mapl_flow.core.failures import fault_of
from mapl_flow.core.process.fingerprints import fingerprint
from mapl_flow.core.process.threads import as_each_ends
from mapl_flow.core.records import BLAME, Feedback, Run, derive_seed, digest, now
from mapl_flow.core.tally import blocking_tool, why_unfinished
from mapl_flow.evaluation.blaming.search import FAILED, Arm, Draw, Search
from mapl_flow.evaluation.counterfactual.changes import Changes
from mapl_flow.evaluation.counterfactual.replaying import Replayer
from mapl_flow.evaluation.counterfactual.spending import calls_made
from mapl_flow.jobs.attempt import Attempt
from mapl_flow.jobs.job import run_job
from mapl_flow.jobs.scores import score_all
from mapl_flow.rewards import REWARDS_AT_ONCE, Reward, reward_name
from mapl_flow.runtime.detours import model_name
from mapl_flow.teams.edits import team_fingerprint


@dataclass(eq=False)
class Case:
    """One bad run. `budget` is the most model calls of one replay, and `allowed` of them all.

    Each of the `rewards` is asked only if those before it gave 1, and the last that is asked decides.
    """

    search: Search
    rewards: Sequence[Reward]
    budget: int
    allowed: int
    spent: int = 0
    # Why a replay has no value.
    problem: str | None = None
    replays: dict[Draw, str] = field(default_factory=dict)
    # By their seeds, the replays from before, without their calls.
    stored: dict[int | None, Run] = field(default_factory=dict)

    def wanted(self) -> list[Draw]:
        draws = self.search.wanted()
        return draws if self.spent + len(draws) * self.budget <= self.allowed else []

    def add(self, draw: Draw, replay: Run, given: Feedback | None) -> None:
        value = given.value if given else None
        # A loop that never ends is the team's failure too.
        is_endless = (
            replay.status == "blocked" and not blocking_tool(replay) and calls_made(replay) >= self.budget
        )
        if fault_of(replay) == "team" or is_endless:
            value = FAILED
        elif value is None:
            error = given.error or "The reward gave no value." if given else None
            self.problem = self.problem or error or why_unfinished(replay)
        self.search.values[draw.arm].append(value)
        self.replays[draw] = replay.id
        self.spent += max(calls_made(replay), len(draw.arm.redrawn))


class Trials:
    """A replay is known by its seed, which follows from its run, its arm and its number."""

    def __init__(self, replayer: Replayer, expert: BaseChatModel | None, seed: int, concurrency: int) -> None:
        self._replayer, self._expert, self._seed, self._concurrency = replayer, expert, seed, concurrency
        self._store, self._began = replayer.store, now()
        self._tags: dict[str, str] = {}

    def catch_up(self, case: Case) -> None:
        """Take the search as far as the stored replays go."""
        case.stored = {one.seed: one for one in self._store.runs(source=case.search.run.id, calls=False)}
        while (draws := case.wanted()) and all(done := [self._done(case, draw) for draw in draws]):
            for draw, replay in zip(draws, filter(None, done), strict=True):
                case.add(draw, replay, self._score(case, replay, pay=False))

    def make(self, wanted: Sequence[tuple[Case, Draw]]) -> None:
        done = [self._done(case, draw, scored=False) for case, draw in wanted]
        attempts = [self._attempt(*one) for one, replay in zip(wanted, done, strict=True) if not replay]
        made = [*run_job(attempts, self._store, concurrency=self._concurrency, redact=self._replayer.redact)]
        replays = [replay or made.pop(0) for replay in done]
        scoring = (partial(self._score, case, one) for (case, _), one in zip(wanted, replays, strict=True))
        scores = dict(as_each_ends(scoring, REWARDS_AT_ONCE))
        for place, (case, draw) in enumerate(wanted):
            case.add(draw, replays[place], scores[place])

    def _score(self, case: Case, replay: Run, *, pay: bool = True) -> Feedback | None:
        """A reward that failed in an earlier search is asked again."""
        given = None
        for reward in case.rewards if replay.status == "ok" else ():
            given = next((one for one in reversed(replay.feedback) if one.name == reward_name(reward)), None)
            if given and given.error and replay.started_at < self._began:
                given = None
            if not given and pay:
                (given,) = score_all(reward, [replay], self._store)
            if not given or given.value != 1:
                break
        return given

    def _done(self, case: Case, draw: Draw, *, scored: bool = True) -> Run | None:
        """The stored replay, if it came to its end, and the team has not been edited since."""
        replay = self._stored(case, draw)
        if not replay or self._tag(case.search.run) not in replay.tags:
            return None
        if replay.status == "failed":
            replay = self._store.run(replay.id)
            return replay if fault_of(replay) == "team" else None
        has_score = not scored or self._score(case, replay, pay=False)
        return replay if replay.status == "ok" and has_score else None

    def _stored(self, case: Case, draw: Draw) -> Run | None:
        return case.stored.get(derive_seed(self._seed_of(draw.arm), case.search.run.id, draw.number + 1))

    def _attempt(self, case: Case, draw: Draw) -> Attempt:
        (arm, number), run, begun = draw, case.search.run, self._stored(case, draw)
        experts = {arm.expert_for: self._expert} if arm.expert_for and self._expert else {}
        attempt = self._replayer.attempt(
            run,
            Changes(resample=arm.redrawn, experts=experts),
            seed=self._seed_of(arm),
            # Draw 0 would give the dependents the random numbers that they had.
            draw=number + 1,
            budget=case.budget,
            tags=(self._tag(run),),
            begun=begun and self._store.run(begun.id),
        )
        attempt.team.reward = case.rewards[0]
        return attempt

    def _seed_of(self, arm: Arm) -> int:
        expert = arm.expert_for and self._expert and model_name(self._expert)
        return derive_seed(BLAME, self._seed, sorted(arm.redrawn), arm.expert_for, expert)

    def _tag(self, run: Run) -> str:
        if run.version not in self._tags:
            team = self._replayer.team_for(run)
            mark = digest([team_fingerprint(team), fingerprint(team.stand_ins).hash])
            self._tags[run.version] = f"{BLAME}:{mark[:8]}"
        return self._tags[run.version]
