"""Making the replays that a run's search asks for. Those that the store has are not paid for again."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from langchain_core.language_models import BaseChatModel

from mapl_flow.core.failures import fault_of
from mapl_flow.core.process.fingerprints import fingerprint
from mapl_flow.core.records import BLAME, Feedback, Run, derive_seed, digest
from mapl_flow.core.tally import Tally, blocking_tool, why_unfinished
from mapl_flow.evaluation.blaming.search import FAILED, Arm, Draw, Search
from mapl_flow.evaluation.counterfactual.changes import Changes
from mapl_flow.evaluation.counterfactual.replaying import Replayer
from mapl_flow.evaluation.counterfactual.spending import calls_made
from mapl_flow.jobs.attempt import Attempt
from mapl_flow.jobs.job import run_job
from mapl_flow.jobs.scores import earlier_feedback, score_all
from mapl_flow.rewards import Reward, reward_name
from mapl_flow.runtime.detours import model_name
from mapl_flow.teams.edits import team_fingerprint


@dataclass(eq=False)
class Case:
    """One bad run. `budget` is the most model calls of one replay, and `allowed` of them all."""

    search: Search
    reward: Reward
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
        self._store = replayer.store
        self._tags: dict[str, str] = {}
        self.tally = Tally()

    def catch_up(self, case: Case) -> None:
        """Take the search as far as the stored replays go."""
        case.stored = {one.seed: one for one in self._store.runs(source=case.search.run.id, calls=False)}
        while (draws := case.wanted()) and all(done := [self._done(case, draw) for draw in draws]):
            for draw, replay in zip(draws, filter(None, done), strict=True):
                case.add(draw, replay, earlier_feedback(replay, reward_name(case.reward)))

    def make(self, wanted: Sequence[tuple[Case, Draw]]) -> None:
        done = [self._done(case, draw, scored=False) for case, draw in wanted]
        attempts = [self._attempt(*one) for one, replay in zip(wanted, done, strict=True) if not replay]
        made = run_job(attempts, self._store, concurrency=self._concurrency, redact=self._replayer.redact)
        for (case, draw), replay in zip(wanted, done, strict=True):
            if replay:
                scores = (
                    score_all(case.reward, [replay], self._store, reuse=True) if replay.status == "ok" else ()
                )
            else:
                self.tally.add(replay := next(made))
                scores = replay.feedback
            case.add(draw, replay, next(iter(scores), None))
        # The job raises at its end if a cap has stopped it.
        next(made, None)

    def _done(self, case: Case, draw: Draw, *, scored: bool = True) -> Run | None:
        """The stored replay, if it came to its end, and the team has not been edited since."""
        replay = self._stored(case, draw)
        if not replay or self._tag(case.search.run) not in replay.tags:
            return None
        if replay.status == "failed":
            replay = self._store.run(replay.id)
            return replay if fault_of(replay) == "team" else None
        has_score = not scored or earlier_feedback(replay, reward_name(case.reward))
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
        attempt.team.reward = case.reward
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
