"""What sft and kto share: each agent in turn, on its own rated answers from the logs."""

import logging
import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from pydantic import Field

from mapl_flow.core.errors import CallError, InputError, suggest
from mapl_flow.core.process.extras import require_extra
from mapl_flow.core.records import LOCAL, Run, Task
from mapl_flow.core.versions import Artifact
from mapl_flow.data.feedback.logs import Logs, in_preferences, with_calls
from mapl_flow.data.feedback.selection import Selection, Selector, wants_scores
from mapl_flow.data.feedback.splits import HELD_OUT
from mapl_flow.models.agent import Agent
from mapl_flow.models.engine.weights.full_weights import WEIGHTS_FILE
from mapl_flow.store.agent_names import logged_agents
from mapl_flow.teams.new_version import located
from mapl_flow.teams.team import Team
from mapl_flow.training.trainer import Training, held_out_share, selection_of, share_work, team_for
from mapl_trainers.loop import processes
from mapl_trainers.loop.checkpoints import read_position
from mapl_trainers.loop.tokens import adapter_name, by_adapter, to_example, trainable_agents
from mapl_trainers.on_trl.run import Lesson, TRLSettings, Turn, train_turn

logger = logging.getLogger(__name__)

# With fewer logged runs, a held-out tenth would be too small to tell anything.
_ENOUGH_TO_SPLIT = 50
# However few the steps. A reward's mean, and the shares of good and bad answers, are taken from these runs.
_LEAST_READ = 500


class _Found(NamedTuple):
    lessons: dict[str, list[Lesson]]
    skipped: Counter[str]
    rule: str
    # Whether a run that had no label gave no lesson.
    is_by_labels: bool
    # How many runs people labelled, if some of them were not read.
    people_labelled: int | None = None


class OnTRL(TRLSettings, Selection):
    student: str | None = None
    """A local model that takes over the role of --agent, in place of the model that it has."""
    holdout: float | None = Field(default=None, ge=0, lt=1)
    """The share of logged tasks and threads to keep out of training. By default 0.1, from 50 runs up."""

    @abstractmethod
    def usable(self, lessons: Sequence[Lesson]) -> Sequence[Lesson]:
        """Those of an agent's lessons that the objective takes. None, if it could not learn from them."""

    def fit(self, training: Training) -> Mapping[str, Artifact]:
        require_extra("train", "This trainer", "trl", "datasets")
        if training.tasks is not None:
            raise InputError(
                "This trainer learns from logged answers, and takes no --tasks. "
                "Log some with: mapl-flow run TEAM --tasks FILE"
            )
        artifacts: dict[str, Artifact] = {}
        done = read_position(training)
        training.resumed_at(done.updated)
        turns = self._turns(training)
        # With fewer runs than before, as after a deletion, one turn's steps must not count as the next one's.
        lost = [done.finished_at - one.first - one.steps for one in turns if one.name == done.finished]
        for turn in (replace(one, first=one.first + max([0, *lost])) for one in turns):
            if done.step < turn.first + turn.steps or not (training.folder / turn.name).exists():
                train_turn(training, self, turn)
            training.use(lesson.run for lesson in turn.lessons_used)
            artifacts |= dict.fromkeys(turn.sharers, Artifact("adapter", training.folder / turn.name))
        return artifacts

    def _turns(self, training: Training) -> list[Turn]:
        selection = _selection(self, training.team)
        agents = {a.name: a for a in trainable_agents(training.team) if a.name in (self.agent or [a.name])}
        if undeclared := [name for name, agent in agents.items() if agent.takes_over]:
            logged = logged_agents(training.store, training.team.name)
            if name := next((name for name in undeclared if logged and name not in logged), None):
                raise InputError(
                    f'Team "{training.team.name}" has no agent "{name}". {suggest(name, logged)}'
                )
        lessons, skipped, rule, _, labelled_runs = self._enough_lessons(training, agents, selection)
        if skipped:
            logger.warning(
                "Answers were left out: %s.", "; ".join(f"{n} because {why}" for why, n in skipped.items())
            )
        turns: list[Turn] = []
        idle = []
        for name, sharers in _by_adapter(training.team, agents).items():
            own = [lesson for agent in sharers for lesson in lessons.get(agent.name, ())]
            counts = (
                f"{name} has {sum(one.good for one in own)} good and {sum(not one.good for one in own)} bad"
            )
            if not (usable := self.usable(own)):
                idle.append(counts)
                continue
            logger.info("%s answers.", counts)
            size = min(self.batch_size, len(usable))
            steps = self.steps or math.ceil(self.epochs * len(usable) / size)
            first = turns[-1].first + turns[-1].steps if turns else 0
            model, start = sharers[0].model, sharers[0].weights.adapter
            folder, names = start if isinstance(start, Path) else None, [agent.name for agent in sharers]
            turns.append(Turn(name, model, folder, names, usable, size, steps, first, self.seed))
        if not turns or (idle and self.student):
            raise InputError(
                f'Team "{training.team.name}" lacks {self.learns_from}: {", ".join(idle)}. {rule}'
            )
        logger.info("%s", rule)
        used = [one for turn in turns for one in turn.lessons_used if one.by_person]
        if labelled_runs is None:
            labelled = sum(one.by_person for own in lessons.values() for one in own)
            training.say_labels_used(len(set(map(id, used))), labelled, "answer")
        else:
            training.say_labels_used(len({one.run.id for one in used}), labelled_runs, "run")
        if idle:
            logger.warning(
                "Some agents have too little to learn from, and are left out: %s.", ", ".join(idle)
            )
        return turns

    def _enough_lessons(
        self, training: Training, agents: Mapping[str, Agent], selection: Selection
    ) -> _Found:
        """With --steps, no more of a large log is read than those steps need."""
        needed = (self.steps or 0) * self.batch_size
        draw = training.draw(self.seed) if needed else None
        most = max(2 * needed, _LEAST_READ)
        while draw and most < len(draw.ids):
            found = self._lessons(training, agents, selection, draw.ids[:most])
            has_all = found.is_by_labels and most >= draw.labelled
            if has_all or all(len(self.usable(own)) >= needed for own in found.lessons.values()):
                logger.info(
                    "Read %d of the %d logged runs, which is enough for --steps.", most, len(draw.ids)
                )
                return found._replace(people_labelled=draw.by_people if draw.by_people > most else None)
            most *= 4
        return self._lessons(training, agents, selection, None)

    def _lessons(
        self,
        training: Training,
        agents: Mapping[str, Agent],
        selection: Selection,
        among: Sequence[str] | None,
    ) -> _Found:
        runs, preferences = training.logged_runs(score=False, among=among), training.preferences()
        if is_scored := bool(training.team.reward and wants_scores(selection, runs)):
            runs = training.scored(runs)
        own = selection.model_copy(update={"agent": tuple(agents)})
        selector = Selector(Logs.of(runs, preferences, training.store), own, training.team.students)
        if selector.signal != "all":
            marked = in_preferences(preferences) | {run.id for run in runs if run.status == "failed"}
            runs = [run for run in runs if run.feedback or run.credits or run.corrections or run.id in marked]
        found = _Found(
            {name: [] for name in agents},
            Counter(),
            selector.explain(),
            selector.signal != "all" and not is_scored,
        )
        for rated in (rated for run in with_calls(runs, training.store) for rated in selector.rate(run)):
            try:
                example = to_example(rated.call, agents[rated.call.agent])
            except CallError as error:
                found.skipped[str(error)] += 1
            else:
                found.lessons[rated.call.agent].append(
                    Lesson(example, rated.good, _bare(rated.run), rated.by_person)
                )
        return found


@share_work.register
def _share_work(_trainer: OnTRL) -> None:
    processes.take_part()


@selection_of.register
def _selection(trainer: OnTRL, team: Team) -> Selection:
    """A student is to do all that its teacher did, and not only what somebody has rated."""
    own = Selection(**{name: getattr(trainer, name) for name in Selection.model_fields})
    unsaid = not (trainer.select or trainer.reward_source) and trainer.threshold is None
    return own.model_copy(update={"select": "all"}) if trainer.student and unsaid else own


@held_out_share.register
def _held_out_share(trainer: OnTRL, runs: int) -> float:
    return HELD_OUT * (runs >= _ENOUGH_TO_SPLIT) if trainer.holdout is None else trainer.holdout


@team_for.register
def _with_student(trainer: OnTRL, team: Team) -> Team:
    for name in trainer.agent:
        # In a graph of the user's own, an agent may be known only by its recorded calls.
        if name not in team.agents and team.built_in:
            raise InputError(f'Team "{team.name}" has no agent "{name}". {suggest(name, team.agents)}')
        if not trainer.student and not (name in team.agents and team.agents[name].trainable):
            raise InputError(
                f'Agent "{name}" is frozen or has an API model. '
                "To have a local model take over its role, add --student MODEL."
            )
    if not trainer.student:
        return team
    if not trainer.agent and len(team.agents) != 1:
        names = ", ".join(team.agents) or 'the name that "mapl-flow runs show RUN" gives its calls'
        raise InputError(f"Say whose role the student takes, with --agent: {names}.")
    model = located(LOCAL + trainer.student.removeprefix(LOCAL))
    return team.with_students(trainer.agent or team.agents, model)


def _by_adapter(team: Team, agents: Mapping[str, Agent]) -> dict[str, list[Agent]]:
    """The adapters that these agents have, each with all the agents that share it."""
    names = {adapter_name(agent).casefold() for agent in agents.values()}
    shared = by_adapter(one for one in trainable_agents(team) if adapter_name(one).casefold() in names)
    for first, *_ in shared:
        if isinstance(start := first.weights.adapter, Path) and (start / WEIGHTS_FILE).exists():
            raise InputError(
                f'Agent "{first.name}" has weights of its own, and this trainer trains adapters.'
            )
    return {adapter_name(own[0]): own for own in shared}


def _bare(run: Run) -> Run:
    """All that a version keeps of a run."""
    return Run(run.id, run.team, Task(run.input))
