"""The replays that a credit rule asks for, which are agreed to and then run together."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean

from mapl_flow.core.errors import InputError, MaplFlowError, describe
from mapl_flow.core.failures import floor, met_outage
from mapl_flow.core.progress import ProgressBar
from mapl_flow.core.records import Run
from mapl_flow.core.tally import Tally, counted, why_unfinished
from mapl_flow.evaluation.counterfactual.changes import changes_for
from mapl_flow.evaluation.counterfactual.replaying import Replayer, explain_drift
from mapl_flow.evaluation.counterfactual.rules import CallGraph, CreditRule
from mapl_flow.evaluation.counterfactual.spending import ReplayPlan, budget_for, calls_made, plan_for
from mapl_flow.evaluation.counterfactual.steadiness import unsteady
from mapl_flow.jobs.job import run_job
from mapl_flow.jobs.plans import agree_on

logger = logging.getLogger(__name__)

# A run's id, and the agents that are left out of it.
_Ablation = tuple[str, frozenset[str]]
# And which of its samples it is.
_Draw = tuple[str, frozenset[str], int]


def speakers(run: Run) -> list[str]:
    return list(dict.fromkeys(call.agent for call in run.calls if call.kind == "model"))


@dataclass
class Ablations:
    replayer: Replayer
    rule: CreditRule
    baselines: Mapping[str, str]  # by agent
    samples: int
    seed: int | None
    concurrency: int
    progress: bool
    confirm: Callable[[ReplayPlan], bool] | None

    skipped: dict[str, str] = field(default_factory=dict)
    tally: Tally = field(default_factory=Tally)
    calls: int = 0
    _graphs: dict[str, CallGraph] = field(default_factory=dict)
    _rewards: dict[_Ablation, float] = field(default_factory=dict)
    _agreed: set[_Ablation] = field(default_factory=set)
    # By agent: whether any replay without it alone has ended, and the last error.
    _alone: dict[str, tuple[bool, str]] = field(default_factory=dict)
    _wanted: dict[_Ablation, None] = field(default_factory=dict)

    @property
    def scale(self) -> float:
        return max((abs(value) for value in self._rewards.values() if not math.isnan(value)), default=0.0)

    def credits(self, runs: Sequence[Run], agents: Sequence[str]) -> dict[str, dict[str, float | None]]:
        first = self._skip_unrepeatable(runs)
        graphs = self._graphs = {
            run.id: CallGraph(run, own, partial(self._reward, run.id))
            for run in runs
            if run.id not in self.skipped
            and (own := tuple(agent for agent in speakers(run) if agent in agents))
        }
        self._refuse_if_all_skipped()
        kept_in: list[str] = []
        while True:
            self._wanted = {}
            found = {run: self._apply_rule(graph) for run, graph in graphs.items() if run not in self.skipped}
            if not self._wanted:
                break
            self._agree()
            # Agents go out one at a time first, as a graph may not run at all without one of them.
            self._wanted = {key: None for key in self._wanted if len(key[1]) < 2} or self._wanted
            self._replay_wanted()
            kept_in += (needed := self._indispensable(set(agents) - set(kept_in)))
            for run, graph in graphs.items():
                graphs[run] = replace(graph, agents=tuple(a for a in graph.agents if a not in needed))
        self.skipped |= unsteady(self.replayer, [graphs[run].run for run in found], first, self.concurrency)
        self._refuse_if_all_skipped()
        found = {run: credits for run, credits in found.items() if run not in self.skipped}
        for run, credits in found.items():
            credits |= {agent: None for agent in kept_in if agent in speakers(graphs[run].run)}
        if self.skipped:
            reason = next(reversed(self.skipped.values()))
            logger.warning("%d of %d runs are left out. %s", len(self.skipped), len(runs), reason)
        for problem in self.tally.problems():
            logger.warning("Replays without a reward give no credit. %s", problem)
        self._point_to_blame(found)
        return found

    def _point_to_blame(self, found: Mapping[str, Mapping[str, float | None]]) -> None:
        lowest = floor(value for value in self._rewards.values() if not math.isnan(value))
        zeros = [run for run, credits in found.items() if not any(credits.values())]
        if bad := sum(self._rewards.get((run, frozenset())) == lowest for run in zeros):
            logger.warning(
                "No agent has any credit in %s, as silence cannot make a bad run worse. "
                "To find who is at fault there, use blame.",
                counted(bad, "run"),
            )

    def _skip_unrepeatable(self, runs: Sequence[Run]) -> dict[str, Run]:
        """Their agents would be blamed for whatever has changed. Returns the others' free rehearsals."""
        for run in (run for run in runs if run.status != "ok"):
            self.skipped[run.id] = f"Run {run.id[:8]} did not end well. {why_unfinished(run)}"
        ended = {run.id: run for run in runs if run.status == "ok"}
        found, skipped = self.replayer.repeatable(list(ended.values()), self.concurrency)
        self.skipped |= skipped
        varying = [explain_drift(ended[run], again) for run, again in found.items() if again.drift]
        if varying:
            message = "%d runs give another output when replayed, which is what is scored. %s"
            logger.warning(message, len(varying), varying[0])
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

    def _agree(self) -> None:
        if self._wanted.keys() <= self._agreed:
            return
        wanted = [(self._graphs[run], without) for run, without in self._wanted]
        plan = plan_for(self.replayer.team_for(wanted[0][0].run), wanted, self.baselines, self.samples)
        agree_on(plan, self.confirm, show=self.progress)
        self._agreed |= self._wanted.keys()

    def _replay_wanted(self) -> None:
        """The run as it was is scored from its free replay, so that both sides have come the same way."""
        whole = [(run, without, 0) for run, without in self._wanted if not without]
        for (run, _, _), again in self._replay(whole, "Scoring"):
            if again.reward is None:
                why = again.feedback[0].error if again.feedback else why_unfinished(again)
                self.skipped[run] = f"The reward gave no value for run {run[:8]}. {why or ''}".strip()
        self._refuse_if_all_skipped()
        left_out = [(run, without) for run, without in self._wanted if without and run not in self.skipped]
        changed = [(run, without, draw) for run, without in left_out for draw in range(self.samples)]
        for (_, without, _), again in self._replay(changed, "Replaying"):
            for agent in without if len(without) == 1 else ():
                ended = again.status == "ok" or self._alone.get(agent, (False, ""))[0]
                self._alone[agent] = (ended, why_unfinished(again).partition("\n")[0])
            self.tally.add(again)
            self.calls += calls_made(again)

    def _replay(self, wanted: Sequence[_Draw], label: str) -> Iterator[tuple[_Draw, Run]]:
        if not wanted:
            return
        free = not wanted[0][1]
        attempts = (
            self.replayer.attempt(
                self._graphs[run].run,
                changes_for({agent: self.baselines[agent] for agent in without}),
                seed=self.seed,
                draw=draw,
                budget=0 if free else budget_for(self._graphs[run].run),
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
                values[one[:2]] += [] if again.reward is None or met_outage(again) else [again.reward]
                yield one, again
        self._rewards |= {key: fmean(own) if own else math.nan for key, own in values.items()}

    def _refuse_if_all_skipped(self) -> None:
        if not self._graphs.keys() - self.skipped.keys():
            reason = next(reversed(self.skipped.values()), "No model was called.")
            raise MaplFlowError(f"No credit can be given. {reason}")
