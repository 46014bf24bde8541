"""`check`: whether a team's logs can train it with a trainer, what would mend them, and what else fits."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from mapl_flow.core.errors import InputError
from mapl_flow.core.process.plugins import load_plugin, plugin_names
from mapl_flow.core.records import Task
from mapl_flow.core.tally import counted
from mapl_flow.data.feedback.selection import Selection, wants_scores
from mapl_flow.data.feedback.splits import is_held_out
from mapl_flow.rewards import counts_under, reward_name
from mapl_flow.rewards.renaming import adopt_old_scores
from mapl_flow.store import Store
from mapl_flow.teams.structures.layouts import Layers, Routing
from mapl_flow.teams.team import Team
from mapl_flow.training.check.survey import MOST_RUNS, AgentLogs, Survey, newest_logged, survey
from mapl_flow.training.trainer import Trainer

# From this far off 0.5, length alone tells good answers from bad.
_BIASED = 0.25
_CUT_SHARE = 0.1
_RATE = "mapl-flow feedback RUN --reward 1 (or 0)"
_MENDS = {
    "good answers": f"No answer counts as good. Rate some with: {_RATE}, or take them all with --select all.",
    "rated answers": f"It takes both good and bad answers of an agent. Rate some with: {_RATE}",
    "pairs": "There is no pair of runs of one task, of which one is better. With a reward or a judge, "
    "mapl-flow branch makes them. So do corrections, and: mapl-flow feedback RUN --better-than RUN",
    "samples": "It takes several runs of a task that differ in reward, sampled by the starting version at a "
    "temperature above 0. Log some with: mapl-flow run TEAM --tasks FILE --samples 4, or give --tasks.",
    "draws or replays": "It takes a routing team's rewarded runs, or a reward to score replays by.",
    "gated runs": 'It takes rewarded runs of a team with the structure "mmoa".',
    "tasks": "It learns from fresh runs, so give it a reward and --tasks. --tasks logged takes the logs'.",
}


@dataclass(frozen=True)
class Check:
    """`problems` has what stops the trainer, if anything does, and then what would weaken it."""

    team: str
    version: str
    usable: bool
    problems: list[str]
    fits: list[str]
    runs: int
    held_out: int
    failed: int
    agents: dict[str, AgentLogs]
    rule: str
    # Those of `problems` that do not stop it.
    cautions: list[str] = field(default_factory=list, repr=False)


def check_logs(trainer: Trainer, team: Team, store: Store, evaluated: Sequence[Task] | None = None) -> Check:
    """`team` is as the trainer would train it. `evaluated` are by default the tasks of its evaluations."""
    adopt_old_scores(store, team.name, team.reward)
    reward = reward_name(team.reward) if team.reward else None
    preferences = [one for one in store.preferences(team=team.name) if counts_under(one, reward)]
    logged = newest_logged(team.name, store, preferences)
    share = trainer.held_out_share(len(logged))
    kept = [run for run in logged if not is_held_out(run, share)]
    if evaluated is None:
        runs = store.runs(team=team.name, origin="eval", calls=False, newest_first=True, limit=MOST_RUNS)
        evaluated = [run.task for run in runs]
    own = Selection(reward_source=getattr(trainer, "reward_source", None))
    selection = trainer.selection(team) or own
    scores = bool(reward) and (selection is own or wants_scores(selection, kept))
    is_the_teams = reward and selection.reward_source in (reward, reward.partition("@")[0])
    if is_the_teams and not any(feedback.name == reward for run in kept for feedback in run.feedback):
        # The runs get their scores only when the training starts.
        selection = selection.model_copy(update={"reward_source": None})
    found = survey(
        team, kept, preferences, selection, {task.input for task in evaluated}, store, scores=scores
    )

    stops = _stop(trainer.learns_from, found, team, store)
    cautions = _cautions(found, trainer.learns_from) if found.runs else []
    if team.students and found.runs == len(logged) > 0 and trainer.holdout is None and selection is not own:
        cautions.append("No run is held out. To evaluate the student on logged prompts, add --holdout 0.2.")
    if len(logged) >= MOST_RUNS:
        cautions.append(f"Only the newest {MOST_RUNS:,} runs were counted. A training reads them all.")
    return Check(
        team=team.name,
        version=team.version_name,
        usable=not stops,
        problems=[*filter(None, [stops]), *cautions],
        fits=[name for name, needs in _needs().items() if _amount(needs, found, team)],
        runs=found.runs,
        held_out=len(logged) - len(kept),
        failed=found.failed,
        agents=found.agents,
        rule=found.rule,
        cautions=cautions,
    )


def _needs() -> dict[str, str | None]:
    """A broken plugin fits nothing, and stops nothing."""
    needs = {}
    for name in plugin_names("trainers"):
        with suppress(InputError):
            needs[name] = getattr(load_plugin("trainers", name), "learns_from", None)
    return needs


def _amount(needs: str | None, found: Survey, team: Team) -> int:
    learners = [own for own in found.agents.values() if own.trainable]
    replays = sum(own.samples or own.runs - own.stale > 0 for own in learners) * bool(team.reward)
    return {
        "good answers": sum(own.good for own in learners),
        "rated answers": sum(min(own.good, own.bad) for own in learners),
        "pairs": sum(own.pairs for own in learners),
        "samples": sum(own.samples for own in learners),
        "draws or replays": found.choices if isinstance(team.layout, Routing) else replays,
        "gated runs": found.choices * isinstance(team.layout, Layers),
    }.get(needs or "", 0)


def _stop(needs: str | None, found: Survey, team: Team, store: Store) -> str | None:
    if needs == "tasks":
        return _MENDS[needs]
    if not found.runs:
        others = [name for name in store.teams() if name != team.name]
        fix = f"It has runs of: {', '.join(others)}. A team's name must match its runs'." if others else ""
        return f'The store has no logged run of "{team.name}". {fix or "Record or import some."}'
    if needs is None or _amount(needs, found, team):
        return None
    learners = [own for own in found.agents.values() if own.trainable]
    if needs in ("draws or replays", "gated runs"):
        return _MENDS[needs]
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
