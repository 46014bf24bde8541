"""The process that AutoTrain starts: train, evaluate against the live version, and promote on a sure gain."""

import json
import logging
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import Timeout

from mapl_flow.core.errors import InputError, MaplFlowError
from mapl_flow.core.records import BASE, derive_seed, digest
from mapl_flow.core.tally import counted
from mapl_flow.data.feedback.splits import HELD_OUT
from mapl_flow.data.readers.workbooks import split_sheet
from mapl_flow.data.tasks.read import read_tasks
from mapl_flow.evaluation.evaluate import evaluate
from mapl_flow.evaluation.promotion import replace_live
from mapl_flow.evaluation.verdicts import Verdict, outcomes_of
from mapl_flow.store import Store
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
) -> bool:
    """Whether a new version was promoted. `reward` only evaluates, so that training goes by the feedback."""
    team = load_team(team_file, store=store).for_run()
    live, scored_by = team.version_name, load_reward(reward, team_file.parent) if reward else None
    if not (scored_by or team.reward or agent):
        raise InputError('There is no reward to evaluate by. Give the hook or the team a "reward".')
    beside = team_file.parent / (tasks or "")
    source = beside if tasks and Path(split_sheet(beside)[0]).exists() else tasks
    chosen = (
        None if agent and not tasks else read_tasks(source or "logged:held-out", team=team.name, store=store)
    )
    version = train(algorithm, team, store=store, **{"holdout": HELD_OUT, **settings})
    if chosen:
        seen = {*version.inputs, *(team.version.inputs if team.version else ())}
        if not (chosen := [task for task in chosen if digest(task.input) not in seen]):
            raise InputError(f"{version} or {live} was trained on every task of the evaluation.")
    # A new seed for each version, or the live one's bad luck would be repeated in every round.
    seed = derive_seed(version.name)
    result = evaluate(
        team, chosen, agent=agent, reward=scored_by, version=version, against=live, store=store, seed=seed
    )
    assert result.against
    verdict = Verdict.of(outcomes_of(result.runs), outcomes_of(result.against.runs))
    test = Rounds(store, team.name).count_test(version.name)
    if not passes(verdict, test):
        gain, ends = verdict.difference, verdict.interval(risk_of(test))
        logger.info(
            "%s stays live: %s scored %+.3f on %s. Test %d needs a %.3f%% interval above 0, and got %s.",
            *(live, version, gain.mean, counted(gain.n, "task"), test, 100 - 200 * risk_of(test)),
            "{:+.3f} to {:+.3f}".format(*ends) if ends else "unknown",
        )
        return False
    replace_live(team, version, live, store, force=False)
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
    main(json.loads(sys.argv[1]))
