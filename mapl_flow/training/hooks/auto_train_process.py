"""The process that AutoTrain starts: train, evaluate against the live version, and promote or release."""

import json
import logging
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import Timeout

from mapl_flow.core.errors import InputError, MaplFlowError, NoGainError
from mapl_flow.core.records import BASE, Task, derive_seed, digest
from mapl_flow.core.tally import counted
from mapl_flow.data.feedback.splits import HELD_OUT
from mapl_flow.data.readers.workbooks import split_sheet
from mapl_flow.data.tasks.read import read_tasks
from mapl_flow.evaluation.basis import conversations_of
from mapl_flow.evaluation.evaluate import evaluate
from mapl_flow.evaluation.promotion import replace_live
from mapl_flow.evaluation.verdicts import Verdict, outcomes_of
from mapl_flow.runtime.background import does_no_live_work
from mapl_flow.store import Store
from mapl_flow.store.releases import Traffic
from mapl_flow.teams.load_reward import load_reward
from mapl_flow.teams.load_team import load_team
from mapl_flow.training.hooks.auto_train_schedule import Rounds, passes, risk_of
from mapl_flow.training.train import train

logger = logging.getLogger("mapl_flow.auto_train")


def improve(
    team_file: Path,
    store: Store,
    *,
    algorithm: str,
    tasks: str | None,
    reward: str | None,
    agent: str | None,
    settings: dict[str, Any],
    share: float | None = None,
) -> bool:
    """Whether a new version got traffic. `reward` only evaluates, so that training goes by the feedback."""
    team = load_team(team_file, store=store).for_run()
    live, scored_by = team.version_name, load_reward(reward, team_file.parent) if reward else None
    evaluates = bool(scored_by or team.reward or agent)
    if not evaluates and (tasks or not share):
        raise InputError(
            'There is no reward to evaluate by. Give the hook or the team a "reward", '
            'or give the hook a "share" and no "tasks", so that feedback decides.'
        )

    def read(source: str) -> list[Task]:
        beside = team_file.parent / source
        return read_tasks(
            beside if Path(split_sheet(beside)[0]).exists() else source, team=team.name, store=store
        )

    chosen = read(tasks or "logged:held-out") if evaluates and (tasks or not agent) else None
    if "tasks" in settings:
        settings = {**settings, "tasks": read(settings["tasks"])}
    if evaluates:
        settings = {"holdout": HELD_OUT, **settings}
    try:
        version = train(algorithm, team, store=store, **settings)
    except NoGainError as error:
        logger.info("%s stays live. %s", live, error)
        return False
    rounds = Rounds(store, team.name)

    def release() -> bool:
        risk = risk_of(rounds.count_test(version.name))
        replace_live(team, version, Traffic(live), store, share=share, risk=risk)
        logger.info("%s has a share of %g, beside %s.", version, share, live)
        return True

    if not evaluates:
        return release()
    if chosen:
        seen = {*version.inputs, *(team.version.inputs if team.version else ())}
        if not (chosen := [task for task in chosen if digest(task.input) not in seen]):
            raise InputError(f"{version} or {live} was trained on every task of the evaluation.")
    # A new seed for each version, or the live one's bad luck would be repeated in every round.
    seed = derive_seed(version.name)
    result = evaluate(
        team, chosen, agent=agent, reward=scored_by, version=version, against=live, store=store, seed=seed
    )
    if share:
        return release()
    assert result.against
    conversations = conversations_of(store, team.name, [run.task for run in result.runs])
    verdict = Verdict.of(outcomes_of(result.runs), outcomes_of(result.against.runs), conversations)
    test = rounds.count_test(version.name)
    if not passes(verdict, test):
        gain, ends = verdict.difference, verdict.interval(risk_of(test))
        logger.info(
            "%s stays live: %s scored %+.3f on %s. Test %d needs a %.3f%% interval above 0, and got %s.",
            *(live, version, gain.mean, counted(gain.n, "task"), test, 100 - 200 * risk_of(test)),
            "{:+.3f} to {:+.3f}".format(*ends) if ends else "unknown",
        )
        return False
    replace_live(team, version, Traffic(live), store)
    logger.info("%s is live, in place of %s.", version, live)
    return True


def main(job: dict[str, Any]) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    for package in ("mapl_flow", "mapl_trainers"):
        logging.getLogger(package).setLevel(logging.INFO)
    if hasattr(os, "nice"):
        # The app that it trains for comes first.
        os.nice(10)
    file, every, store = Path(job.pop("team_file")), job.pop("every"), Store()
    rounds = Rounds(store, load_team(file, version=BASE).name)
    # Another process may be looking at the lock for a moment.
    with suppress(Timeout), rounds.lock.acquire(timeout=2):
        while rounds.is_due(every):
            rounds.begin()
            try:
                improve(file, store, **job)
            except MaplFlowError as error:
                logger.error("Nothing was promoted. %s", error)


if __name__ == "__main__":
    does_no_live_work.set(True)
    main(json.loads(sys.argv[1]))
