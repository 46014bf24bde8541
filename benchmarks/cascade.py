"""Reward against cost for cascades over four models' real GSM8K solutions. No model runs.

A call costs its model's billions of parameters. Every rule is tried on the first questions. For each loss
of accuracy that might be accepted, the cheapest is then run on the other questions, as a routing team.
"""

import argparse
import json
import math
import re
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations, product
from pathlib import Path
from statistics import fmean

import numpy as np
from learning import markdown, with_interval
from recorded_answers import recorded_agents
from scipy.optimize import minimize
from scipy.special import expit

from mapl_flow import Task, evaluate
from mapl_graphs import routing
from mapl_graphs.cascade import agreed
from mapl_graphs.verdicts import conclusion

PRICES = {"6b_finetuning": 6, "6b_verification": 6, "175b_finetuning": 175, "175b_verification": 175}
*CHEAPER, LARGE = PRICES
LOSSES = (0.0, 0.02, 0.05, 0.1)
# None is for no confidence function.
THRESHOLDS = (None, *(round(0.05 * i, 2) for i in range(1, 17)))

Confidence = Callable[[Task, str], float]


@dataclass(frozen=True)
class Rule:
    order: tuple[str, ...]
    agree: int
    threshold: float | None

    def __str__(self) -> str:
        return f"{', '.join(self.order)}; `agree` {self.agree}" + f", `threshold` {self.threshold}" * bool(
            self.threshold
        )


def signs(question: str, solution: str) -> list[float]:
    """What can be read off a solution without knowing the answer."""
    given, used = (set(re.findall(r"\d+(?:\.\d+)?", text)) for text in (question, solution))
    sizes = [math.log(len(question) / 200), math.log1p(solution.count("\n"))]
    return [1, *sizes, conclusion(solution).isdigit(), len(given - used) / max(len(given), 1)]


def fitted_confidence(rows: Sequence[dict]) -> Confidence:
    """A logistic regression of whether a cheaper model's solution is right."""
    x = np.array([signs(row["question"], row[model]["solution"]) for row in rows for model in CHEAPER])
    y = np.array([row[model]["is_correct"] for row in rows for model in CHEAPER])
    weights = minimize(lambda w: np.mean(np.logaddexp(0, x @ w) - y * (x @ w)), np.zeros(x.shape[1])).x
    return lambda task, answer: float(expit(weights @ signs(task.input, answer)))


def outcome(rule: Rule, row: dict, sure: dict[str, float]) -> tuple[float, float]:
    """Whether the rule's answer is right, and its cost. The team's runs are checked against this."""
    for count in range(rule.agree, len(rule.order)):
        trusted = {
            one: row[one]["solution"] for one in rule.order[:count] if sure[one] >= (rule.threshold or 0)
        }
        if chosen := agreed(trusted, rule.agree):
            return row[chosen]["is_correct"], sum(PRICES[one] for one in rule.order[:count])
    return row[LARGE]["is_correct"], sum(PRICES[one] for one in rule.order)


def outcomes(rules: Sequence[Rule], rows: Sequence[dict], confidence: Confidence) -> np.ndarray:
    """Of shape (rules, questions, 2)."""
    found = []
    for row in rows:
        sure = {one: confidence(Task(row["question"]), row[one]["solution"]) for one in CHEAPER}
        found.append([outcome(rule, row, sure) for rule in rules])
    return np.array(found, float).swapaxes(0, 1)


def as_a_team(rule: Rule, rows: Sequence[dict], confidence: Confidence) -> np.ndarray:
    asked = {row["question"]: row for row in rows}

    def reward(task, run):
        return next(
            asked[task.input][one]["is_correct"] for one, text in run.outputs.items() if text == run.output
        )

    sure = {"confidence": confidence, "threshold": rule.threshold} if rule.threshold else {}
    with (
        recorded_agents(lambda model, text: asked[text][model]["solution"]) as agent,
        tempfile.TemporaryDirectory() as folder,
    ):
        team = routing([*map(agent, rule.order)], cascade=True, agree=rule.agree, reward=reward, **sure)
        runs = {run.input: run for run in evaluate(team, list(asked), store=Path(folder, "store.db")).runs}
    return np.array(
        [(runs[one].reward, sum(PRICES[call.agent] for call in runs[one].calls)) for one in asked]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("solutions", type=Path, help="GSM8K's example_model_solutions.jsonl")
    parser.add_argument(
        "--unseen", type=int, default=519, help="the last questions, which no choice is made on"
    )
    given = parser.parse_args()
    rows = [json.loads(line) for line in given.solutions.read_text(encoding="utf-8").splitlines()]
    seen, unseen = rows[: -given.unseen], rows[-given.unseen :]
    confidence = fitted_confidence(seen)
    orders = [(*first, LARGE) for size in (1, 2, 3) for first in combinations(CHEAPER, size)]
    rules = [
        Rule(*one)
        for one in product(orders, (1, 2), THRESHOLDS)
        if len(one[0]) > one[1] and one[1:] != (1, None)
    ]
    accuracy, cost = outcomes(rules, seen, confidence).mean(axis=1).T
    best = fmean(row[LARGE]["is_correct"] for row in seen)
    chosen = {"The default rule": Rule((*CHEAPER[:2], LARGE), 2, None)}
    for loss in LOSSES:
        if (fit := np.flatnonzero(accuracy >= best - loss)).size:
            chosen[f"Cheapest within {loss:.2f}"] = rules[fit[cost[fit].argmin()]]

    large, small = (
        np.array([row[one]["is_correct"] for row in unseen], float) for one in (LARGE, CHEAPER[1])
    )
    table = [
        {
            "Choice": f"{one} alone",
            "Rule": "",
            "Accuracy": with_interval(own.tolist()),
            "Cost": f"{PRICES[one] / PRICES[LARGE]:.0%}",
        }
        for one, own in ((LARGE, large), (CHEAPER[1], small))
    ]
    ran = {rule: as_a_team(rule, unseen, confidence) for rule in dict.fromkeys(chosen.values())}
    for name, rule in chosen.items():
        found = ran[rule]
        np.testing.assert_array_equal(found, outcomes([rule], unseen, confidence)[0])
        right, paid = found.T
        to_large = (paid.mean() - PRICES[CHEAPER[1]]) / (PRICES[LARGE] - PRICES[CHEAPER[1]])
        table.append(
            {
                "Choice": name,
                "Rule": str(rule),
                "Accuracy": with_interval(right.tolist()),
                "Cost": with_interval((paid / PRICES[LARGE]).tolist(), ".0%"),
                "Less the large model": with_interval((right - large).tolist(), "+.3f"),
                "Less a random mix": with_interval(
                    (right - to_large * large - (1 - to_large) * small).tolist(), "+.3f"
                ),
            }
        )
    print(f"{len(rules)} rules on {len(seen)} questions, and {len(unseen)} unseen ones\n\n{markdown(table)}")


if __name__ == "__main__":
    main()
