"""What blame reports: a finding for each bad run, and each agent's share of them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from mapl_flow.core.answers import asked, said
from mapl_flow.core.records import Call, Finding, Run
from mapl_flow.core.stats import Interval, share_interval
from mapl_flow.evaluation.counterfactual.summary import cluster_of, mean_interval
from mapl_flow.jobs.agreement import RatingAgreement

_EXAMPLES = 3


@dataclass(frozen=True)
class AgentBlame:
    """`blamed` counts runs, and `ci95` is of their `share`. `headroom` is its mean gain over the bad runs.

    `examples` has the ids of the runs in which its gain was largest.
    """

    blamed: int
    share: float
    ci95: Interval
    headroom: float
    headroom_ci95: Interval | None
    examples: tuple[str, ...]


@dataclass(frozen=True)
class Blame:
    """`runs` has a finding for each bad run that was examined, and `unexplained` those that blame nobody.

    `skipped` says why a bad run has no finding. `calls` counts the model calls that were made, a judge's
    included. `agreement` is that of the reward or the judge with people's ratings.
    """

    agents: Mapping[str, AgentBlame] = field(default_factory=dict)
    runs: Mapping[str, Finding] = field(default_factory=dict)
    unexplained: Sequence[str] = ()
    calls: int = 0
    skipped: Mapping[str, str] = field(default_factory=dict)
    agreement: RatingAgreement | None = None

    def __str__(self) -> str:
        total = len(self.runs)
        lines = [f"{name}: at fault in {own.blamed} of {total} bad runs" for name, own in self.agents.items()]
        return (
            "\n".join(lines + [f"unexplained: {len(self.unexplained)}"] * bool(self.unexplained))
            or "No bad run."
        )


def by_agent(runs: Sequence[Run], findings: Mapping[str, Finding]) -> dict[str, AgentBlame]:
    """The most blamed first. The runs need not have their calls."""
    runs = [run for run in runs if run.id in findings]
    gains = [gain for run in runs for gain in findings[run.id].gains.values()]
    sizes = Counter(map(cluster_of, runs)).values()
    found = {}
    for agent in dict.fromkeys(agent for run in runs for agent in findings[run.id].gains):
        blamed = [run.id for run in runs if findings[run.id].agent == agent]
        share, own = len(blamed) / len(runs), {run.id: findings[run.id].gains.get(agent, 0.0) for run in runs}
        found[agent] = AgentBlame(
            blamed=len(blamed),
            share=share,
            # Kish's count of independent runs.
            ci95=share_interval(share, len(runs) ** 2 / sum(size**2 for size in sizes)),
            headroom=fmean(own.values()),
            headroom_ci95=mean_interval(runs, own, max(map(abs, gains)) or 1.0),
            examples=tuple(sorted(blamed, key=lambda run: -(findings[run].gain or 0))[:_EXAMPLES]),
        )
    return dict(sorted(found.items(), key=lambda item: (-item[1].blamed, -item[1].headroom)))


def repair_among(replays: Sequence[Run], wrong: Call) -> tuple[Run, Call] | None:
    """Of replays that did equally well, one with the commonest new answer. A rare one may have been lucky."""
    answers = []
    for replay in replays:
        own = [c for c in replay.calls if (c.agent, c.kind, c.status) == (wrong.agent, wrong.kind, "ok")]
        same = [c for c in own if asked(c) == asked(wrong)] or [c for c in own if c.address == wrong.address]
        call = min(same, key=lambda one: one.address != wrong.address, default=None)
        if call and (said(call) != said(wrong) or wrong.status != "ok"):
            answers.append((replay, call))
    counts = Counter(said(call) for _, call in answers)
    return max(answers, key=lambda one: counts[said(one[1])], default=None)
