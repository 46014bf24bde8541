"""The replays that a credit rule asks for: checked, counted, agreed to, and then run together."""

import logging
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean

from mapl_flow.costs import cost_of, dollars
from mapl_flow.counterfactual.changes import Changes
from mapl_flow.counterfactual.prompts import OTHER_OUTPUT
from mapl_flow.counterfactual.replaying import Replayer, explain_drift
from mapl_flow.counterfactual.rules import CallGraph, CreditRule
from mapl_flow.engine import LOCAL
from mapl_flow.errors import InputError, MaplFlowError, describe
from mapl_flow.escapes import inert
from mapl_flow.jobs import run_job
from mapl_flow.progress import ProgressBar
from mapl_flow.records import Run
from mapl_flow.rewards.judge import Judge
from mapl_flow.tally import Tally, counted, why_unfinished

logger = logging.getLogger(__name__)

EMPTY, RESAMPLE = "empty", "resample"

# A run's id, and the agents that are left out of it.
_Ablation = tuple[str, frozenset[str]]
# And which of its samples it is.
_Draw = tuple[str, frozenset[str], int]


def speakers(run: Run) -> list[str]:
    return list(dict.fromkeys(call.agent for call in run.calls if call.kind == "model"))


def budget_for(run: Run) -> int:
    """The most model calls of one replay. Without its critic's approval, a loop may never end."""
    return 10 + 3 * sum(call.kind == "model" for call in run.calls)


def calls_made(replay: Run) -> int:
    """The model calls that a replay paid for."""
    return sum(c.kind == "model" and not c.answered_by and c.status != "blocked" for c in replay.calls)


def changes_for(baselines: Mapping[str, str]) -> Changes:
    """What leaves these agents out, each by its baseline."""
    texts = {agent: "" if text == EMPTY else text for agent, text in baselines.items() if text != RESAMPLE}
    return Changes(texts, baselines.keys() - texts.keys())


@dataclass(frozen=True)
class Plan:
    """What is about to be spent. Calls and cost follow the logged runs, and a replay may take another path.

    It never makes more than `most_calls`. `uses_api` says whether any call could go to an API.
    """

    runs: int
    replays: int
    calls: int
    api_calls: int
    cost: float | None
    most_calls: int
    uses_api: bool
    judge_calls: int = 0

    def __str__(self) -> str:
        price = "" if self.cost is None else f", at about {dollars(self.cost)}"
        paid = f" ({self.api_calls} to an API{price})" if self.calls else ""
        judged = f", in {counted(self.judge_calls, 'call')} to its API" * bool(self.judge_calls)
        return (
            f"{counted(self.replays, 'replay')} of {counted(self.runs, 'run')} should make "
            f"{counted(self.calls, 'model call')}{paid}, and will make at most {self.most_calls:,}. "
            f"The reward will score each replay{judged}."
        )


@dataclass
class Ablations:
    replayer: Replayer
    rule: CreditRule
    baselines: Mapping[str, str]  # by agent
    samples: int
    seed: int | None
    concurrency: int
    progress: bool
    confirm: Callable[[Plan], bool] | None

    skipped: dict[str, str] = field(default_factory=dict)
    tally: Tally = field(default_factory=Tally)
    calls: int = 0
    _rewards: dict[_Ablation, float] = field(default_factory=dict)
    _agreed: set[_Ablation] = field(default_factory=set)
    # By agent: whether any replay without it alone has ended, and the last error.
    _alone: dict[str, tuple[bool, str]] = field(default_factory=dict)
    _wanted: dict[_Ablation, None] = field(default_factory=dict)

    @property
    def scale(self) -> float:
        return max((abs(value) for value in self._rewards.values() if not math.isnan(value)), default=0.0)

    def credits(self, runs: Sequence[Run], agents: Sequence[str]) -> dict[str, dict[str, float | None]]:
        graphs = {
            run.id: CallGraph(run, own, partial(self._reward, run.id))
            for run in self._reproducible(runs)
            if (own := tuple(agent for agent in speakers(run) if agent in agents))
        }
        self._refuse_if_all_skipped(graphs)
        kept_in: list[str] = []
        while True:
            self._wanted = {}
            found = {run: self._apply_rule(graph) for run, graph in graphs.items() if run not in self.skipped}
            if not self._wanted:
                break
            if self._wanted.keys() - self._agreed:
                self._announce(graphs)
            self._agreed |= self._wanted.keys()
            # Agents go out one at a time first, as a graph may not run at all without one of them.
            self._wanted = {key: None for key in self._wanted if len(key[1]) < 2} or self._wanted
            self._replay_wanted(graphs)
            kept_in += (needed := self._indispensable(set(agents) - set(kept_in)))
            graphs = {
                run: replace(g, agents=tuple(a for a in g.agents if a not in needed))
                for run, g in graphs.items()
            }
        for run, credits in found.items():
            credits |= {agent: None for agent in kept_in if agent in speakers(graphs[run].run)}
        if self.skipped:
            reason = next(reversed(self.skipped.values()))
            logger.warning("%d of %d runs are left out. %s", len(self.skipped), len(runs), reason)
        for problem in self.tally.problems():
            logger.warning("Replays without a reward give no credit. %s", problem)
        return found

    def _indispensable(self, agents: set[str]) -> list[str]:
        """Those without whom no replay ended. They stay in, so that the others can be credited."""
        found = []
        for agent in sorted(agents):
            ended, error = self._alone.get(agent, (True, ""))
            if not ended:
                found.append(agent)
                logger.warning(
                    '"%s" gets no credit, as no replay ended without it. If the graph parses its answer, '
                    "give it a baseline of its own, such as --baseline '%s=TEXT'. The error: %s",
                    *(agent, agent, error),
                )
        return found

    def _reward(self, run: str, without: frozenset[str]) -> float:
        if (run, without) not in self._rewards:
            self._wanted[run, without] = None
        return self._rewards.get((run, without), math.nan)

    def _apply_rule(self, graph: CallGraph) -> dict[str, float | None]:
        try:
            values = {agent: None if v is None else float(v) for agent, v in self.rule(graph).items()}
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"The credit rule must return a number for each agent: {describe(error)}"
            ) from error
        return {
            agent: v if (v := values.get(agent)) is not None and math.isfinite(v) else None
            for agent in graph.agents
        }

    def _reproducible(self, runs: Sequence[Run]) -> list[Run]:
        """A run that does not repeat, at no cost, would blame its agents for whatever else has changed."""
        ended = [run for run in runs if run.status == "ok"]
        self.skipped = {
            r.id: f"Run {r.id[:8]} did not end well. {why_unfinished(r)}" for r in runs if r.status != "ok"
        }
        for run in ended:
            self.replayer.team_for(run)
        varying = []
        attempts = (self.replayer.attempt(run, Changes(), budget=0, scored=False) for run in ended)
        for run, again in zip(ended, run_job(attempts, None, concurrency=self.concurrency), strict=True):
            if again.drift and again.drift[0].startswith(OTHER_OUTPUT):
                # Such as a time in the state. Both sides of a credit are replays, so it still holds.
                varying.append(explain_drift(run, again))
            elif again.drift and again.status in ("ok", "blocked"):
                self.skipped[run.id] = explain_drift(run, again)
            elif again.status != "ok":
                self.skipped[run.id] = f"Run {run.id[:8]} cannot be replayed. {why_unfinished(again)}"
        if varying:
            logger.warning(
                "%d runs give another output when replayed, which is what is scored. %s",
                len(varying),
                varying[0],
            )
        return [run for run in ended if run.id not in self.skipped]

    def _announce(self, graphs: Mapping[str, CallGraph]) -> None:
        calls = []
        for run, without in self._wanted:
            redrawn = self._changes(without).resample
            own = [call for call in graphs[run].run.calls if call.agent in redrawn]
            calls += [call for call in (*own, *graphs[run].dependents(without)) if call.kind == "model"]
        paid = [call for call in calls if not (call.model or "").startswith(LOCAL)]
        costs = [cost for call in paid if (cost := cost_of(call)) is not None]
        runs = [graphs[run].run for run in {run for run, _ in self._wanted}]
        models = {call.model or "" for run in runs for call in run.calls if call.kind == "model"}
        team = self.replayer.team_for(runs[0])
        judges = [team.reward.agent] if isinstance(team.reward, Judge) else []
        models |= {agent.model for agent in (*team.agents.values(), *judges)}
        plan = Plan(
            len(runs),
            sum(bool(without) for _, without in self._wanted) * self.samples,
            len(calls) * self.samples,
            len(paid) * self.samples,
            sum(costs) * self.samples if costs else None,
            sum(budget_for(graphs[run].run) for run, without in self._wanted if without) * self.samples,
            not all(model.startswith(LOCAL) for model in models),
            sum(self.samples if without else 1 for _, without in self._wanted)
            * any(not judge.is_local for judge in judges),
        )
        if self.progress:
            print(inert(str(plan)), file=sys.stderr)
        if self.confirm and not self.confirm(plan):
            raise MaplFlowError("The plan was refused, and nothing was spent on it.")

    def _replay_wanted(self, graphs: Mapping[str, CallGraph]) -> None:
        """The run as it was is scored from its free replay, so that both sides have come the same way."""
        whole = [(run, without, 0) for run, without in self._wanted if not without]
        for (run, _, _), again in self._replay(whole, graphs, "Scoring"):
            if again.reward is None:
                why = again.feedback[0].error if again.feedback else why_unfinished(again)
                self.skipped[run] = f"The reward gave no value for run {run[:8]}. {why or ''}".strip()
        self._refuse_if_all_skipped(graphs)
        left_out = [(run, without) for run, without in self._wanted if without and run not in self.skipped]
        changed = [(run, without, draw) for run, without in left_out for draw in range(self.samples)]
        for (_, without, _), again in self._replay(changed, graphs, "Replaying"):
            for agent in without if len(without) == 1 else ():
                ended = again.status == "ok" or self._alone.get(agent, (False, ""))[0]
                self._alone[agent] = (ended, why_unfinished(again).partition("\n")[0])
            self.tally.add(again)
            self.calls += calls_made(again)

    def _replay(
        self, wanted: Sequence[_Draw], graphs: Mapping[str, CallGraph], label: str
    ) -> Iterator[tuple[_Draw, Run]]:
        if not wanted:
            return
        free = not wanted[0][1]
        attempts = (
            self.replayer.attempt(
                graphs[run].run,
                self._changes(without),
                seed=self.seed,
                draw=draw,
                budget=0 if free else budget_for(graphs[run].run),
            )
            for run, without, draw in wanted
        )
        values: dict[_Ablation, list[float]] = defaultdict(list)
        with ProgressBar(label, len(wanted), show=self.progress and len(wanted) > 1) as bar:
            store, redact = None if free else self.replayer.store, self.replayer.redact
            replays = run_job(
                attempts, store, concurrency=self.concurrency, on_run=lambda _: bar.advance(), redact=redact
            )
            for one, again in zip(wanted, replays, strict=True):
                values[one[:2]] += [] if again.reward is None else [again.reward]
                yield one, again
        self._rewards |= {key: fmean(own) if own else math.nan for key, own in values.items()}

    def _refuse_if_all_skipped(self, graphs: Mapping[str, CallGraph]) -> None:
        if not graphs.keys() - self.skipped.keys():
            reason = next(reversed(self.skipped.values()), "No model was called.")
            raise MaplFlowError(f"No credit can be given. {reason}")

    def _changes(self, without: frozenset[str]) -> Changes:
        return changes_for({agent: self.baselines[agent] for agent in without})
