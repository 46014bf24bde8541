"""A gate among six models' real AlpacaEval answers: which one it puts on top for unseen instructions.

The team has 3 layers, and one agent runs in the second, whose answer is the team's. So the gate's choice
decides the reward. It is trained on the same runs in two ways: from every answer's score, and from the
team's reward alone.
"""

import argparse
import gzip
import json
import random
import tempfile
from pathlib import Path
from statistics import fmean

from learning import markdown, with_interval
from recorded_answers import recorded_agents

from mapl_flow import Store, Task, train
from mapl_flow.jobs.rollouts import Rollouts
from mapl_graphs import mmoa
from mapl_graphs.encoders import SENTENCES

TRAININGS = {
    "LSTM gate, from scores": {"score_answers": True},
    "linear gate, from scores": {"score_answers": True, "gate": "linear"},
    "LSTM gate, from team rewards": {},
    "linear gate, from team rewards": {"gate": "linear"},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "judged", type=Path, help="JSON Lines, gzipped: instruction, answers: {model: {output, win}}"
    )
    parser.add_argument("--unseen", type=int, default=305)
    parser.add_argument("--encoder", default=SENTENCES)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    given = parser.parse_args()
    rows = [json.loads(line) for line in gzip.decompress(given.judged.read_bytes()).splitlines()]
    # The file is sorted by the instructions' source.
    random.Random(0).shuffle(rows)
    seen, unseen = rows[: -given.unseen], rows[-given.unseen :]
    models = list(rows[0]["answers"])

    def answer(model: str, prompt: str) -> str:
        number, _, rest = prompt.partition("\n")
        author = (
            rest.partition("\n")[0].removeprefix("Answer from ").rstrip(":") if model == "editor" else model
        )
        return seen[int(number)]["answers"][author]["output"]

    def reward(task, run):
        return fmean(
            a["win"]
            for a in seen[task.fields["row"]]["answers"].values()
            if a["output"].strip() == run.output.strip()
        )

    def wins(choose) -> list[float]:
        return [100 * choose(row) for row in unseen]

    best = max(models, key=lambda model: sum(row["answers"][model]["win"] for row in seen))
    single = wins(lambda row: row["answers"][best]["win"])
    choices = {
        "uniform": wins(lambda row: fmean(a["win"] for a in row["answers"].values())),
        f"best single model, {best}": single,
    }
    with recorded_agents(answer) as agent, tempfile.TemporaryDirectory() as folder:
        agents = [
            agent(name).model_copy(update={"prompt": "{row}\n{previous}"}) for name in (*models, "editor")
        ]
        team, store = mmoa(agents, layers=3, active=1, reward=reward), Store(Path(folder, "store.db"))
        tasks = [Task(row["instruction"], {"row": i}) for i, row in enumerate(seen)]
        list(Rollouts(team, tasks, store, "live", seed=0))
        for name, settings in TRAININGS.items():
            versions = [
                train("mmoa", team, store=store, encoder=given.encoder, seed=seed, **settings)
                for seed in given.seeds
            ]
            gates = [team.with_version(version).learned for version in versions]

            def by_gates(row, gates=gates):
                first = {model: row["answers"][model]["output"] for model in models}
                logits = [gate.logits_after(Task(row["instruction"]), [first]) for gate in gates]
                return fmean(row["answers"][max(own, key=own.get)]["win"] for own in logits)

            choices[name] = wins(by_gates)
    choices["oracle"] = wins(lambda row: max(a["win"] for a in row["answers"].values()))

    def less(own: list[float], other: list[float]) -> str:
        return with_interval([a - b for a, b in zip(own, other, strict=True)], "+.1f") * (own is not other)

    print(f"{len(seen)} logged runs, {len(unseen)} unseen instructions, the mean of seeds {given.seeds}\n")
    print(
        markdown(
            [
                {
                    "Choice": name,
                    "Win rate": with_interval(own, ".1f"),
                    "Less uniform": less(own, choices["uniform"]),
                    "Less the best single model": less(own, single),
                }
                for name, own in choices.items()
            ]
        )
    )


if __name__ == "__main__":
    main()
