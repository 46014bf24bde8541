"""Going on with a job that stopped: which of its runs are in the store, and the rewards that they lack."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

from mapl_flow.core.call_marks import is_lookup
from mapl_flow.core.errors import InputError
from mapl_flow.core.records import Feedback, Run
from mapl_flow.core.redaction import Cleaner
from mapl_flow.core.tally import counted
from mapl_flow.data.feedback.logs import in_pages, with_outages
from mapl_flow.jobs.attempt import can_act
from mapl_flow.jobs.rollouts import Rollouts
from mapl_flow.jobs.scores import earlier_feedback, score_all
from mapl_flow.rewards import reward_name
from mapl_flow.store.earlier_runs import Finished, finished_runs, unfinished_runs
from mapl_flow.teams.edits import edits_shown_by, edits_since, listed, team_fingerprint
from mapl_flow.teams.team import Team


def stored_runs(job: Rollouts, *, again: bool, any_version: bool) -> dict[int, Run]:
    """By their places in the job, with no calls but outages, and no feedback but that of the job's reward.

    With a seed, a run is that of one sample. With none, a task's samples are alike, so its newest runs do.
    Unless `again`, a run that did not finish keeps its place too, if it may have had a side effect.
    With `any_version`, the job may have begun while another version was live.
    """
    # A key in a task is taken out before it is stored, which gives it another id.
    cleaner = Cleaner()
    ids = {task.id: cleaner.run(Run("", job.team.name, task)).task.id for task in job.tasks}
    found = finished_runs(job.store, job.team.name, set(ids.values()))
    if job.seed is not None:
        seeds = {seed for _, seed in job.draws()}
        found = {task: [run for run in runs if run.seed in seeds] for task, runs in found.items()}
    wanted, version = Counter(ids[task.id] for task, _ in job.draws()), job.team.version_name
    earlier = _of_earlier_jobs(found, wanted)

    def counts(run: Finished) -> bool:
        return run.version == version or (any_version and run.version not in earlier)

    own_first = {task: sorted(runs, key=lambda run: run.version != version) for task, runs in found.items()}
    found = _of_this_team(job, {task: list(filter(counts, runs)) for task, runs in own_first.items()})
    for task, run in () if again else _not_to_repeat(job, set(ids.values())):
        found.setdefault(task, []).extend([run] * counts(run))
    if job.seed is None:
        newest = {task: [run.id for run in runs[: wanted[task]]] for task, runs in found.items()}
        taken = [own.pop() if (own := newest.get(ids[task.id])) else None for task, _ in job.draws()]
    else:
        by_seed = {run.seed: run.id for runs in found.values() for run in reversed(runs)}
        taken = [by_seed.get(seed) for _, seed in job.draws()]
    bare = job.store.by_id(filter(None, taken), calls=False)
    runs = {run.id: run for run in with_outages(bare.values(), job.store.by_id)}
    name = reward_name(job.team.reward) if job.team.reward else None
    return {
        place: replace(runs[run], task=task, feedback=_given_by(name, runs[run]))
        for place, (run, (task, _)) in enumerate(zip(taken, job.draws(), strict=True))
        if run
    }


def _of_earlier_jobs(found: dict[str, list[Finished]], wanted: Counter[str]) -> set[str]:
    """The versions that had made the whole job before it was begun again at another."""
    made = Counter((task, run.version) for task, runs in found.items() for run in runs)
    followed = {run.version for runs in found.values() for run in runs if run.version != runs[0].version}
    return {one for one in followed if all(made[task, one] >= count for task, count in wanted.items())}


def _not_to_repeat(job: Rollouts, tasks: set[str]) -> Iterator[tuple[str, Finished]]:
    """Whether the team has been edited since does not matter, as the effect stays."""
    team = job.team
    ids = unfinished_runs(job.store, team.name, tasks) if can_act(team) else []
    for page in in_pages(ids):
        for run in job.store.by_id(page).values():
            # An abandoned run has lost its calls.
            if run.seed is not None and (not team.built_in or run.status == "abandoned" or _tools(run, team)):
                yield run.task.id, Finished(run.id, run.seed, run.version, ())


def _tools(run: Run, team: Team) -> set[str]:
    return {call.tool for call in run.calls if call.tool and not is_lookup(call)} - team.safe_tools


def why_left(job: Rollouts, left: Sequence[Run]) -> str:
    """Of the unfinished among `stored_runs`."""
    whole = (run for page in in_pages(one.id for one in left) for run in job.store.by_id(page).values())
    tools = ", ".join(sorted({tool for run in whole for tool in _tools(run, job.team)}))
    after = tools and f", after calls of {tools}"
    return (
        f"Not made again, so that no side effect is repeated: {counted(len(left), 'run')} that stopped part "
        f"of the way{after}. To start each over, with its side effects, add --again."
    )


def _of_this_team(job: Rollouts, found: dict[str, list[Finished]]) -> dict[str, list[Finished]]:
    """Once the edited team has made runs, the job to go on with is its own. Until then there is none."""
    every = [run for runs in found.values() for run in runs]
    others = {run.version for run in every} - {job.team.version_name}
    teams = {version: job.team.with_version(version, job.store) for version in others}
    now = {version: team_fingerprint(team) for version, team in teams.items()}
    since = cache(lambda made_by, version: edits_since(made_by, now.get(version, job.fingerprint)))
    edits = {run.id: since(run.fingerprint, run.version) for run in every if run.fingerprint}
    for old in in_pages(run.id for run in every if not run.fingerprint):
        for run in job.store.by_id(old).values():
            edits[run.id] = edits_shown_by(run, teams.get(run.version, job.team))
    if every and all(edits.values()):
        raise InputError(
            f'Team "{job.team.name}" has changed since its stored runs were made: '
            f"{listed(edits[every[0].id])}. Undo that to go on, or leave out --resume to run all tasks again."
        )
    return {task: [run for run in runs if not edits[run.id]] for task, runs in found.items()}


def _given_by(reward: str | None, run: Run) -> tuple[Feedback, ...]:
    """A person's rating, or another reward's value, would pass for this reward's in the job's mean."""
    given = earlier_feedback(run, reward) if reward else None
    return (given,) if given else ()


def score_unscored(job: Rollouts, runs: dict[int, Run]) -> None:
    """Give the team's reward to those that it has not scored, or failed on, in `runs` and in the store."""
    if not (reward := job.team.reward):
        return
    bare = [place for place, run in runs.items() if run.status == "ok" and not run.feedback]
    scores = score_all(reward, [runs[place] for place in bare], job.store, label="Scoring finished runs")
    for place, given in zip(bare, scores, strict=True):
        runs[place] = replace(runs[place], feedback=(given,))
