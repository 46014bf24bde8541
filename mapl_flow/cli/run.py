"""`run`."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

from typer import Option

import mapl_flow
from mapl_flow.cli import options
from mapl_flow.cli.printing import clip, labelled, minute, note, number, say, say_json, terminal_width
from mapl_flow.cli.runs import run_summary
from mapl_flow.core.caps import CapError
from mapl_flow.core.errors import InputError, MaplFlowError
from mapl_flow.core.records import FINISHED, Run, Task
from mapl_flow.core.tally import Tally, counted
from mapl_flow.core.versions import LATEST, LIVE

if TYPE_CHECKING:
    from mapl_flow.jobs.rollouts import Rollouts

logger = logging.getLogger(__name__)


def run(
    team_file: options.TeamFile,
    job: options.Job,
    *,
    text: Annotated[str | None, Option("--input", metavar="TEXT", help="One task's text.")] = None,
    field: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="A column for --input. Can be repeated.")
    ] = None,
    tasks: options.TaskFile = None,
    choice: options.TaskChoice,
    samples: options.Samples = 1,
    version: Annotated[
        str | None, Option(metavar="V", help="v1, latest, base... By default the live one.")
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Take the runs that are finished from the store, and make the others.")
    ] = False,
    again: Annotated[
        bool,
        Option("--again", help="With --resume, also start over the runs that may have had side effects."),
    ] = False,
) -> None:
    """Run a team, score its runs and record them."""
    from mapl_flow.jobs.resume import score_unscored, stored_runs, why_left
    from mapl_flow.jobs.rollouts import Rollouts
    from mapl_flow.rewards.renaming import adopt_old_scores
    from mapl_flow.runtime.background import awaiting_background
    from mapl_flow.teams.edits import team_fingerprint
    from mapl_flow.teams.team import with_reward

    if (text is None) == (tasks is None) or (tasks and field):
        raise InputError("Give either --input TEXT, with any --field, or --tasks FILE.")
    if again and not resume:
        raise InputError("--again goes with --resume. Without that, every task is run again.")
    opened = job.opened
    team = with_reward(mapl_flow.load_team(team_file, version=version, store=opened), job.reward)
    chosen = choice.read(tasks, team.name, opened) or [_typed_task(text or "", field or [])]
    # A task typed by hand has no expected answer. Its reward may be missing, and it is still worth running.
    team.check(chosen, reward=tasks is not None)

    # A job can start while the store is down. The next command takes them over then.
    with suppress(MaplFlowError):
        adopt_old_scores(opened, team.name, team.reward)
    made_by = team_fingerprint(team)
    runs = Rollouts(
        team, chosen, opened, "live", samples, job.seed, None, job.concurrency, fingerprint=made_by
    )
    tally, total = Tally(), len(chosen) * samples
    stored = stored_runs(runs, again=again, any_version=version in (None, LIVE, LATEST)) if resume else {}
    left = [one for one in stored.values() if one.status not in FINISHED]
    finished = len(stored) - len(left)
    if resume:
        oldest = min((one.started_at for one in stored.values()), default=None)
        since = f", the oldest from {minute(oldest)}" if oldest else ""
        more = f", with {counted(len(left), 'unfinished run')}" * bool(left)
        note(f"{finished:,} of {total:,} runs are in the store already{more}{since}.")
    if others := [one.version for one in stored.values() if one.version != team.version_name]:
        logger.warning(
            "The job keeps %s of %s, so that no task is run twice. To make them again, add --version %s.",
            *(counted(len(others), "run"), ", ".join(sorted(set(others))), team.version_name),
        )
    reused = {one.id for one in stored.values()}

    def way_on() -> str:
        done = max(tally.runs - tally.failed, finished)
        way = "Repeat the command with --resume to go on." + (f" {why_left(runs, left)}" if left else "")
        return f"{done:,} of {total:,} runs are finished and stored. {way}"

    with job.capped(way_on), awaiting_background():
        score_unscored(runs, stored)
        for one in _whole_job(runs, stored, total):
            tally.add(one)
            if job.json:
                say_json(run_summary(one) | {"reused": one.id in reused})
            else:
                _show(one, whole=tasks is None)
    # The runs that were left going have been handed over only now.
    job.opened.writer.secure()
    if tally.failed == total:
        raise MaplFlowError(why_left(runs, left) if len(left) == total else tally.problems()[0])
    tally.warn()
    if left:
        logger.warning("%s", why_left(runs, left))
    if not job.json:
        show = job.command("runs", "show", one.id[:8])
        mean = "" if tally.mean_reward is None else f", with a mean reward of {tally.mean_reward:.3f}"
        whole = f"Stored {total} runs" if not stored else f"The job has {total} runs"
        note(f"{whole}{mean}. See one with: {show}" if total > 1 else f"See its calls: {show}")


def _whole_job(job: "Rollouts", stored: Mapping[int, Run], total: int) -> Iterator[Run]:
    """The stored runs and the new ones, in the tasks' order. After a cap, all that have finished."""
    from mapl_flow.core.progress import ProgressBar

    # New runs that wait for an earlier one to end.
    early: dict[str, Run] = {}

    def ended(run: Run) -> None:
        early[run.id] = run
        bar.add_run(run)

    with ProgressBar("Running", total, done=len(stored), show=total > max(len(stored), 1)) as bar:
        new = iter(replace(job, without=stored, on_run=ended) if len(stored) < total else ())
        for place in range(total):
            try:
                yield stored.get(place) or early.pop(next(new).id)
            except CapError:
                yield from (run for later, run in stored.items() if later > place)
                yield from early.values()
                raise
        # The job may end in an error after its last run.
        yield from new


def _typed_task(text: str, fields: list[str]) -> Task:
    if not text.strip():
        raise InputError("--input is empty. Give it the task's text.")
    return Task(options.typed(text), options.pairs("--field", fields, "NAME=VALUE"))


def _show(run: Run, *, whole: bool) -> None:
    head = f"{run.id[:8]}  {run.status}  reward {number(run.reward)}"
    together = run.output == "\n\n".join(run.outputs.values())
    answer = " | ".join(run.outputs.values()) if together else run.output
    if not whole:
        say(f"{head}  {clip(run.error or answer, terminal_width() - len(head) - 2)}")
        return
    say(head)
    for agent, text in run.outputs.items():
        labelled(agent if together or text != run.output else f"{agent} (the output)", text)
    if not together and run.output not in (*run.outputs.values(), ""):
        labelled("output", run.output)
