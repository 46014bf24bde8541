"""How often `blame` is right with thumbs down alone, when its judge has a taste that people do not share.

python benchmarks/blame_thumbs.py [--runs 10] [--seed 1]
"""

import argparse
import logging
import random
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable
from statistics import fmean
from typing import Any

from blame import Row, logged, share
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from planted_faults import STRUCTURES, Plant, Simulated, World, call_at, number_in, team_in

from mapl_flow import Store, blame

POLISH = "Certainly! I went through this with care. "
# How often the judge sees that one answer is right and the other wrong. Otherwise its taste decides.
SEES = 0.85
# Asked to reword an answer: how often it misses that both say the same, and then how often it leaves the
# answer as it was, or takes over what the other says.
MISSES, LEAVES, TAKES_OVER = 0.3, 0.05, 0.05
# Above 0 for the first answer, and below for the second.
TASTES: dict[str, Callable[[str, str, random.Random], float]] = {
    "length": lambda a, b, _: len(a) - len(b),
    "a phrase": lambda a, b, _: (POLISH in a) - (POLISH in b),
    "position": lambda *_: 1,
    "chance": lambda _, __, rng: rng.choice((-1, 1)),
}
CULPRITS = ("An earlier agent", "The last agent", "Nobody")
LAST_STEPS = {"chain": 3, "fan-out": 4, "supervisor": 6}


class Expert(Simulated):
    """It is wordier than the agents, and is also the judge."""

    taste: str
    judged: int = 0

    def _generate(self, messages: list[BaseMessage], *more: Any, **options: Any) -> ChatResult:
        parts = dict(re.findall(r"<([\w-]+)-\w{12}>\n(.*?)\n</", messages[-1].text, re.DOTALL))
        self.judged += bool(parts)
        if "answer-A" in parts:
            text = self._verdict(parts["answer-A"], parts["answer-B"], self.world.answers[int(parts["task"])])
        elif parts:
            text = self._reworded(parts["original"], parts["pattern"])
        else:
            text = POLISH + super()._generate(messages, *more, **options).generations[0].text
        return ChatResult(generations=[ChatGeneration(message=AIMessage(text))])

    def _verdict(self, a: str, b: str, right: int) -> str:
        rng, better = self.world.rng, (number_in(a) == right) - (number_in(b) == right)
        lead = better if better and rng.random() < SEES else TASTES[self.taste](a, b, rng)
        return f"Verdict: {'A' if lead > 0 else 'B' if lead < 0 else 'tie'}"

    def _reworded(self, original: str, pattern: str) -> str:
        rng = self.world.rng
        if number_in(original) == number_in(pattern) and rng.random() >= MISSES:
            return "Same"
        # It is never quite word for word.
        words = pattern.rpartition(" ")[0].replace("says", rng.choice(("has", "reads")))
        forms = (original, f"{words} {number_in(pattern)}", f"{words} {number_in(original)}")
        return f"<reworded>{rng.choices(forms, (LEAVES, TAKES_OVER, 1 - LEAVES - TAKES_OVER))[0]}</reworded>"


def examined(world: World, taste: str, culprit: str, number: int, store: Store) -> Row:
    structure, last = list(LAST_STEPS.items())[number % len(LAST_STEPS)]
    team = team_in(world, structure)
    # The supervisor also answers last.
    earlier = [step for step in STRUCTURES[structure][1][:-1] if structure != "supervisor" or step % 2]
    step = dict(zip(CULPRITS, (world.rng.choice(earlier), last, None), strict=True))[culprit]
    (run,) = logged(world, team, [Plant(step, noisy=bool(number % 2))], store)
    # With nobody at fault, the person wanted what no agent could know.
    world.answers[int(run.input)] -= step is None
    store.add_reward(run.id, 0)
    team.reward, expert = None, Expert(world=world, model_name="expert", taste=taste)
    before, plans = world.calls, list[Any]()
    result = blame(
        team, run.id, expert=expert, store=store, progress=False, confirm=lambda p: not plans.append(p)
    )
    found, wrong = result.runs[run.id].agent, None if step is None else call_at(run, step).agent
    return {
        "right": found == wrong,
        "other": found not in (None, wrong),
        "calls": world.calls - before,
        "planned calls": plans[0].calls,
        "judge's calls": expert.judged,
        "planned judge's calls": plans[0].judge_calls,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--runs", type=int, default=10, help="Of each taste and culprit. Nobody gets twice that."
    )
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    world, rows = World(options.seed), defaultdict[str, list[Row]](list)
    with tempfile.TemporaryDirectory() as folder, Store(f"{folder}/store.db") as store:
        for culprit in CULPRITS:
            for taste in TASTES:
                for number in range(options.runs * (2 if culprit == "Nobody" else 1)):
                    rows[culprit].append(examined(world, taste, culprit, number, store) | {"taste": taste})

    print(
        f"| At fault | n | Right | {' | '.join(TASTES)} | Wrong agent |\n" + "|---" * (len(TASTES) + 4) + "|"
    )
    for culprit, own in rows.items():
        each = " | ".join(share([row for row in own if row["taste"] == one], "right") for one in TASTES)
        right, other = (share(own, key, with_interval=True) for key in ("right", "other"))
        print(f"| {culprit} | {len(own)} | {right} | {each} | {other} |")
    for culprit, own in rows.items():
        means = (f"{fmean(row[key] for row in own):.0f} {key}" for key in own[0] if key.endswith("calls"))
        print(f"{culprit}, for a run: {', '.join(means)}.")


if __name__ == "__main__":
    main()
