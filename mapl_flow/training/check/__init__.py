"""`check`: whether a team's logs can train it with a trainer, what would mend them, and what else fits."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from mapl_flow.core.errors import InputError
from mapl_flow.core.process.plugins import load_plugin, plugin_names
from mapl_flow.core.records import Run, Task
from mapl_flow.core.tally import counted
from mapl_flow.data.feedback.corrections import has_stale_finding, without_stale_corrections
from mapl_flow.data.feedback.logs import Logs, logged_runs
from mapl_flow.data.feedback.selection import Selection, wants_scores
from mapl_flow.data.feedback.splits import is_held_out
from mapl_flow.models.engine import chat_format
from mapl_flow.rewards import counts_under, is_scored, reward_name
from mapl_flow.rewards.renaming import adopt_old_scores
from mapl_flow.store import Store
from mapl_flow.teams.team import Team
from mapl_flow.training.check.survey import AgentLogs, Survey, survey
from mapl_flow.training.trainer import Trainer, held_out_share, selection_of

MOST_RUNS = 20_000
# Two each to learn from, to choose by and to be tested on.
LEAST_MARKED = 6
# From this far off 0.5, length alone tells good answers from bad.
_BIASED = 0.25
_CUT_SHARE = 0.1
_RATE = "mapl-flow feedback RUN --thumb up (or down)"
_MENDS = {
    "good answers": f"No answer counts as good. Rate some with: {_RATE}, or take them all with --select all.",
    "rated answers": f"It takes both good and bad answers of an agent. Rate some with: {_RATE}",
    "pairs": "There is no pair of runs of one task, of which one is better. With a reward or a judge, "
    "mapl-flow branch makes them. So do corrections, and: mapl-flow feedback RUN --better-than RUN",
    "samples": "It takes several runs of a task that differ in reward, sampled by the starting version at a "
    "temperature above 0. Log some with: mapl-flow run TEAM --tasks FILE --samples 4, or give --tasks.",
    "draws or replays": "It takes a {} team's rewarded runs, or a reward to score replays by.",
    "draws": 'It takes rewarded runs of a team with the structure "{}".',
    "marked runs": f"It takes {LEAST_MARKED} live runs of the starting version, on different tasks, with a "
    f"reward or a rating. Rate some with: {_RATE}, or give --tasks.",
    "tasks": "It learns from fresh runs, so give it a reward and --tasks. --tasks logged takes the logs'.",
}


@dataclass(frozen=True)
class Check:
    """`problems` has what stops the trainer, if anything does, and then what would weaken it.

    `pairs` counts the pairs of runs that it would learn from, if it learns from pairs. `feeds` counts what
    the logs hold for each step that a team on API models can take: "blame", "prompts" and "student".
    """

    team: str
    version: str
    usable: bool
    problems: list[str]
    fits: list[str]
    runs: int
    held_out: int
    failed: int
    pairs: int
    agents: dict[str, AgentLogs]
    rule: str
    feeds: dict[str, int]
    # Those of `problems` that do not stop it.
    cautions: list[str] = field(default_factory=list, repr=False)


def check_logs(
    trainer: Trainer,
    team: Team,
    store: Store,
    evaluated: Sequence[Task] | None = None,
    *,
    prompts: bool = False,
    most: int = MOST_RUNS,
) -> Check:
    """`team` is as the trainer would train it. `evaluated` are by default the tasks of its evaluations.

    Pairs are counted exactly only with `prompts`. Only the `most` newest runs are counted.
    """
    adopt_old_scores(store, team.name, team.reward)
    reward = reward_name(team.reward) if team.reward else None
    preferences = [one for one in store.preferences(team=team.name) if counts_under(one, reward)]
    logged = logged_runs(store, team.name, preferences, most)
    share = held_out_share(trainer, len(logged))
    kept = [run for run in logged if not is_held_out(run, share)]
    stale = sum(has_stale_finding(run, reward) for run in kept if run.blame and run.blame.repair is not None)
    kept = [without_stale_corrections(run, reward) for run in kept]
    if evaluated is None:
        runs = store.runs(team=team.name, origin="eval", calls=False, newest_first=True, limit=most)
        evaluated = [run.task for run in runs]
    own = Selection(reward_source=getattr(trainer, "reward_source", None))
    selection = selection_of(trainer, team) or own
    scores = bool(reward) and (selection is own or wants_scores(selection, kept))
    if scores:
        kept = [_as_scored_by(reward, run) for run in kept]
    is_the_teams = reward and selection.reward_source in (reward, reward.partition("@")[0])
    if is_the_teams and not any(feedback.name == reward for run in kept for feedback in run.feedback):
        # The runs get their scores only when the training starts.
        selection = selection.model_copy(update={"reward_source": None})
    logs, inputs = Logs.of(kept, preferences, store), {task.input for task in evaluated}
    found = survey(trainer, team, logs, selection, inputs, store, scores=scores, prompts=prompts)

    stops = _stop(type(trainer), found, team, store)
    cautions = _cautions(found, trainer.learns_from) if found.runs else []
    if team.students and found.runs == len(logged) > 0 and trainer.holdout is None and selection is not own:
        cautions.append("No run is held out. To evaluate the student on logged prompts, add --holdout 0.2.")
    if stale:
        cautions.append(
            f"The repairs of {counted(stale, 'run')} are left out, as the reward or the rating that blame "
            "went by has changed. To renew them: mapl-flow blame TEAM"
        )
    if len(logged) >= most:
        cautions.append(f"Only the newest {most:,} runs were counted. A training draws on them all.")
    return Check(
        team=team.name,
        version=team.version_name,
        usable=not stops,
        problems=[*filter(None, [stops]), *cautions],
        fits=[name for name, kind in _trainers().items() if _amount(kind, found, team)],
        runs=found.runs,
        held_out=len(logged) - len(kept),
        failed=found.failed,
        pairs=found.pairs + found.corrections,
        agents=found.agents,
        rule=found.rule,
        feeds={"blame": found.bad, "prompts": found.marked, "student": found.good},
        cautions=cautions,
    )


def _as_scored_by(reward: str | None, run: Run) -> Run:
    """In a training, the team's reward takes the place of any that it had before."""
    kept = (given for given in run.feedback if given.name == reward or not is_scored(given))
    return replace(run, feedback=tuple(kept))


def _trainers() -> dict[str, type]:
    """A broken plugin fits nothing, and stops nothing."""
    found = {}
    for name in plugin_names("trainers"):
        with suppress(InputError):
            found[name] = load_plugin("trainers", name)
    return found


def _amount(kind: type, found: Survey, team: Team) -> int:
    is_its_own = team.structure[0] == getattr(kind, "made_for", None)
    learners = [own for own in found.agents.values() if own.trainable]
    replays = sum(own.samples or own.runs - own.stale > 0 for own in learners) * bool(team.reward)
    return {
        "good answers": sum(own.good for own in learners),
        "rated answers": sum(min(own.good, own.bad) for own in learners),
        "pairs": found.pairs + found.corrections,
        "samples": sum(own.samples for own in learners),
        "draws or replays": found.choices if is_its_own else replays,
        "draws": found.choices * is_its_own,
        "marked runs": found.marked * (found.marked >= LEAST_MARKED),
    }.get(getattr(kind, "learns_from", ""), 0)


def _stop(kind: type[Trainer], found: Survey, team: Team, store: Store) -> str | None:
    needs = kind.learns_from
    if needs == "tasks":
        return _MENDS[needs]
    if not found.runs:
        others = [name for name in store.teams() if name != team.name]
        fix = f"It has runs of: {', '.join(others)}. A team's name must match its runs'." if others else ""
        return f'The store has no logged run of "{team.name}". {fix or "Record or import some."}'
    for name in sorted(found.parallel) if needs in ("good answers", "rated answers", "pairs") else ():
        is_learner = name in found.agents and found.agents[name].trainable
        if is_learner and not chat_format(model := team.agents[name].model).takes_parallel_calls:
            return (
                f'Some answers of {name} have several tool calls, and the chat template of "{model}" '
                "has room for one. Choose another model."
            )
    if needs is None or _amount(kind, found, team):
        return None
    learners = [own for own in found.agents.values() if own.trainable]
    if needs in ("draws or replays", "draws", "marked runs"):
        return _MENDS[needs].format(getattr(kind, "made_for", ""))
    if not learners:
        return (
            "No agent can be trained, as none has a local/ model that is not frozen. "
            "A local model can take over a role with: mapl-flow train sft TEAM --agent NAME --student MODEL"
        )
    if not any(own.runs for own in learners):
        spoke = f" The logs have answers of: {', '.join(found.strangers)}." * bool(found.strangers)
        return f"No agent that can be trained answered in a run that ended well.{spoke}"
    # The reward may yet tell these runs apart, which only scoring them can show.
    if found.unscored and (found.repeats or needs in ("good answers", "rated answers")):
        return None
    return _MENDS[needs]


def _cautions(found: Survey, needs: str | None) -> list[str]:
    cautions = []
    if found.unscored:
        cautions.append(
            f"{counted(found.unscored, 'run')} with no feedback will be scored by the team's reward."
        )
    for name, own in found.agents.items():
        if not own.trainable:
            continue
        if own.cut_off > _CUT_SHARE * own.runs:
            cautions.append(
                f"{counted(own.cut_off, 'answer')} of {name} hit max_tokens, and cannot teach it to stop."
            )
        if own.length_bias is not None and abs(own.length_bias - 0.5) >= _BIASED:
            way, chance = max(
                ("longer", own.length_bias), ("shorter", 1 - own.length_bias), key=lambda w: w[1]
            )
            cautions.append(
                f"A good answer of {name} is {way} than a bad one {chance:.0%} of the time, "
                "so it may learn length more than quality."
            )
        if own.stale and needs == "samples":
            cautions.append(f"{counted(own.stale, 'answer')} of {name} came from another model or version.")
        if own.overlap:
            cautions.append(
                f"{name} has {counted(own.overlap, 'run')} on the evaluation's tasks, which flatters it."
            )
    return cautions
