"""Which credit suits a team that does not route. It depends on who reads each agent's answer."""

from collections.abc import Collection, Sequence
from typing import Literal

from mapl_flow import Run
from mapl_flow.core.answers import answers_in, asked
from mapl_flow.core.lineage import descendants
from mapl_flow.data.feedback.groups import by_task
from mapl_flow.rewards import Reward, reward_source
from mapl_flow.rewards.learned import RewardModel

TeamCredit = Literal["swap", "leave-one-out", "shared"]


def choose_credit(runs: Sequence[Run], agents: Collection[str], reward: Reward) -> tuple[TeamCredit, str]:
    """For rewarded runs with their calls, and the agents that learn. The text says why."""
    if any(len(group) == 1 for group in by_task(runs)):
        return "leave-one-out", "a task has only one run"
    ended = [run for run in runs if run.status == "ok"] or runs
    if all(len({call.agent for call in answers_in(run)}) < 2 for run in ended):
        return "shared", "no agent has a teammate in its run"
    if all(_has_one_aggregator(run, agents) for run in ended):
        return "leave-one-out", "one aggregator reads the answers"
    if reason := next(filter(None, (why_no_swap(group, agents) for group in by_task(ended))), ""):
        return "shared", reason
    if reward_source(reward) == "judge" or isinstance(reward, RewardModel):
        return "shared", "the reward is a model, which swap would ask many times for each run"
    return "swap", "no model reads the agents' answers"


def why_no_swap(group: Sequence[Run], agents: Collection[str]) -> str:
    """Empty if an answer from one of a task's runs can stand in another, with no call made again."""
    for run in group:
        if descendants(run.calls, {call.id for call in answers_in(run) if call.agent in agents}):
            return "later calls depend on the agents' answers"
    prompts = [sorted((c.address, asked(c)) for c in answers_in(run) if c.agent in agents) for run in group]
    return "the agents are not asked the same in each run of a task" * any(
        own != prompts[0] for own in prompts
    )


def _has_one_aggregator(run: Run, agents: Collection[str]) -> bool:
    """Whether several agents answer side by side, and one other reads them. Tool loops are their own."""
    answers, readers = answers_in(run), {}
    for agent in {call.agent for call in answers}:
        after = descendants(run.calls, {call.id for call in answers if call.agent == agent})
        if own := {call.agent for call in answers if call.id in after} - {agent}:
            readers[agent] = own
    return (
        len(readers) > 1
        and len(set().union(*readers.values())) == 1
        and not readers.keys().isdisjoint(agents)
    )
