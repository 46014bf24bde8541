"""On simulated tasks: how often auto-train promotes, an interval holds, and an order stands out.

python benchmarks/verdicts.py
"""

import numpy as np

from mapl_flow.core.stats import stands_out
from mapl_flow.evaluation.verdicts import Verdict
from mapl_flow.training.hooks.auto_train_schedule import passes

APPS = 300
ORDERS = 20_000


def drawn(rng: np.random.Generator, chances: np.ndarray, samples: int = 1) -> dict[str, list[float]]:
    passed = rng.random((len(chances), samples)) < chances[:, None]
    return {str(task): own for task, own in enumerate(passed.astype(float).tolist())}


def promotes(rng: np.random.Generator, tasks: int, gain: float, rounds: range) -> bool:
    """The live version passes a task with a chance from 0.3 to 0.7. The tasks stay from round to round."""
    chances = rng.uniform(0.3, 0.7, tasks)
    return any(passes(Verdict.of(drawn(rng, chances + gain), drawn(rng, chances)), test) for test in rounds)


def covers(rng: np.random.Generator, tasks: int, samples: int, chance: float, gain: float) -> list[bool]:
    """Whether the score's interval holds the truth, and whether the difference's does."""
    chances = rng.beta(2 * chance, 2 * (1 - chance), tasks)
    better = chances + (1 - chances) * gain / (1 - chance)
    verdict = Verdict.of(drawn(rng, better, samples), drawn(rng, chances, samples))
    found = [(verdict.theirs.ci95, chance), (verdict.difference.ci95, gain)]
    return [ends is not None and ends[0] <= truth <= ends[1] for ends, truth in found]


def is_sure(rng: np.random.Generator, tasks: int, gain: float, failing: float) -> bool:
    """A graded reward, of about 0.8. Ours gain on each task, with noise, but score 0 on some."""
    theirs = rng.uniform(0.7, 0.9, tasks)
    ours = np.minimum(theirs + rng.normal(gain, 0.02, tasks), 1) * (rng.random(tasks) >= failing)
    sides = ({str(task): [one] for task, one in enumerate(side.tolist())} for side in (ours, theirs))
    return Verdict.of(*sides).sign == 1


def shows_order(rng: np.random.Generator, tasks: int, loss: float) -> bool:
    """Ours pass 0.8 of the tasks and theirs 0.6. A task's later run loses a pass with the chance `loss`."""
    leads = np.arange(tasks) % 2 == 0
    ours = rng.random(tasks) < 0.8 * (1 - loss * ~leads)
    theirs = rng.random(tasks) < 0.6 * (1 - loss * leads)
    gaps = {str(task): float(gap) for task, gap in enumerate(ours.astype(int) - theirs)}
    return bool(stands_out(gaps, {str(task) for task in np.flatnonzero(leads)}))


def main() -> None:
    rng = np.random.default_rng(0)
    print("| Tasks | True gain | In round 1 | In round 30 | Within rounds 1 to 30 |\n|---|---|---|---|---|")
    for tasks, gain in [(100, 0), (100, 0.1), (100, 0.2), (100, 0.3), (400, 0.1)]:
        spans = range(1, 2), range(30, 31), range(1, 31)
        rates = [np.mean([promotes(rng, tasks, gain, span) for _ in range(APPS)]) for span in spans]
        print(f"| {tasks} | {gain} | {' | '.join(f'{rate:.1%}' for rate in rates)} |", flush=True)
    print("\n| Tasks | Samples | Pass rate | Score covered | Difference covered |\n|---|---|---|---|---|")
    for case in [(tasks, k, chance) for tasks in (5, 16, 100) for k in (1, 4) for chance in (0.05, 0.5)]:
        rates = np.mean([covers(rng, *case, 0.1) for _ in range(APPS)], axis=0).tolist()
        print(f"| {' | '.join([*map(str, case), *(f'{rate:.1%}' for rate in rates)])} |", flush=True)
    print("\n| Tasks | Order stands out by chance | Later runs lose half | Lose all |\n|---|---|---|---|")
    for tasks in (20, 50, 200):
        rates = [np.mean([shows_order(rng, tasks, loss) for _ in range(ORDERS)]) for loss in (0, 0.5, 1)]
        print(f"| {tasks} | {' | '.join(f'{rate:.2%}' for rate in rates)} |", flush=True)
    print(
        "\n| Tasks | Gains 0.02 and fails 3% | Gains 0.02 | Gains 0.05 | Gains 0.1 |\n|---|---|---|---|---|"
    )
    for tasks in (20, 50, 100, 200):
        cases = [(0.02, 0.03), (0.02, 0), (0.05, 0), (0.1, 0)]
        rates = [np.mean([is_sure(rng, tasks, *case) for _ in range(APPS)]) for case in cases]
        print(f"| {tasks} | {' | '.join(f'{rate:.1%}' for rate in rates)} |", flush=True)


if __name__ == "__main__":
    main()
