"""A router among four models' real GSM8K solutions, trained from logs that show only the chosen one's reward.

Then off-policy estimates of that router's accuracy, from simulated logs of the unseen questions.
"""

import argparse
import json
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import numpy as np
from learning import markdown, with_interval
from recorded_answers import recorded_agents

from mapl_flow import Store, Task, train
from mapl_flow.jobs.rollouts import Rollouts
from mapl_graphs import routing
from mapl_graphs.encoders import SENTENCES
from mapl_graphs.routers.decisions import Decision
from mapl_graphs.routers.estimators import estimates
from mapl_graphs.routers.learned import LearnedRouter

MODELS = ("6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification")
# The simulated logs lean to the small models, as a router that saves money would.
LOGGING = (0.4, 0.25, 0.2, 0.15)


def trained_router(rows: list[dict], encoder: str, seed: int) -> LearnedRouter:
    """The untrained team chooses uniformly, and runs each question once."""
    asked = {row["question"]: row for row in rows}

    def reward(task, run):
        return float(asked[task.input][run.calls[-1].output]["is_correct"])

    with (
        recorded_agents(lambda model, text: asked[text][model]["solution"]) as agent,
        tempfile.TemporaryDirectory() as folder,
    ):
        team, store = (
            routing([agent(model) for model in MODELS], reward=reward),
            Store(Path(folder, "store.db")),
        )
        list(Rollouts(team, [Task(question) for question in asked], store, "live", seed=seed))
        return team.with_version(train("cofi", team, store=store, encoder=encoder)).learned


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("solutions", type=Path, help="GSM8K's example_model_solutions.jsonl")
    parser.add_argument(
        "--unseen", type=int, default=519, help="the last questions, which training never gets"
    )
    parser.add_argument("--logs", type=int, default=200)
    parser.add_argument("--log-size", type=int, default=300)
    parser.add_argument("--encoder", default=SENTENCES)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    rows = [json.loads(line) for line in given.solutions.read_text(encoding="utf-8").splitlines()]
    seen, unseen = rows[: -given.unseen], rows[-given.unseen :]
    router = trained_router(seen, given.encoder, given.seed)

    asked = [(Task(row["question"]), {model: row[model]["solution"] for model in MODELS}) for row in unseen]
    correct = np.array([[row[model]["is_correct"] for model in MODELS] for row in unseen], float)
    target = np.array([router.route(*one) for one in asked])
    best = max(range(len(MODELS)), key=lambda j: sum(row[MODELS[j]]["is_correct"] for row in seen))
    choices = {
        "uniform": correct.mean(axis=1),
        f"best single model, {MODELS[best]}": correct[:, best],
        "trained router": (target * correct).sum(axis=1),
        "oracle": correct.max(axis=1),
    }
    print(f"{len(seen)} logged runs, {len(unseen)} unseen questions\n")
    print(
        markdown(
            [
                {
                    "Choice": name,
                    "Accuracy": with_interval(own.tolist()),
                    "Less the best single model": with_interval((own - correct[:, best]).tolist(), "+.3f")
                    * bool((own != correct[:, best]).any()),
                }
                for name, own in choices.items()
            ]
        )
    )

    truth, rng, found = choices["trained router"].mean(), np.random.default_rng(given.seed), defaultdict(list)
    for _ in range(given.logs):
        tasks, chosen = (
            rng.integers(len(unseen), size=given.log_size),
            rng.choice(len(MODELS), given.log_size, p=LOGGING),
        )
        log = [
            Decision(*asked[i], LOGGING, MODELS[j], correct[i, j]) for i, j in zip(tasks, chosen, strict=True)
        ]
        predictor = LearnedRouter(MODELS, True, given.encoder).fitted(log)
        predicted = [predictor.values(one.task, one.options, unseen=True) for one in log]
        for name, estimate in estimates(log, target[tasks], predicted).items():
            found[name].append(estimate)
    if given.logs:
        print(f"{given.logs} logs of {given.log_size} runs. The true value is {truth:.3f}.\n")
        print(
            markdown(
                [
                    {
                        "Estimator": name.replace("_", " "),
                        "Bias": f"{fmean(one.mean - truth for one in own):+.3f}",
                        "RMS error": f"{fmean((one.mean - truth) ** 2 for one in own) ** 0.5:.3f}",
                        "Coverage": f"{fmean(one.ci95[0] <= truth <= one.ci95[1] for one in own):.1%}",
                    }
                    for name, own in found.items()
                    if name not in ("logged", "difference")
                ]
            )
        )


if __name__ == "__main__":
    main()
