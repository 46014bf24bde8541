"""What the tldr reward gives to real summaries of real posts, and to ways of gaming it. No model runs."""

import argparse
import random
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

from learning import markdown, with_interval

from mapl_flow import Run, Task, read_tasks
from mapl_flow.rewards.tldr import TRANSITIONS, tldr

JOINS = " ".join(kind.partition("|")[0] for kind in TRANSITIONS.values())
NONSENSE = "Purple engines whisper beneath seven frozen marble lanterns tonight and nobody hears"
GENERIC = "I really want advice on my relationship, as I feel like I do not know what to do"
MORE = "We have been together for years, but things got bad, so that my girlfriend and I fight about family"


def body(task: Task) -> list[str]:
    return task.input.partition("POST:")[2].removesuffix("TL;DR:").split()


def real(task: Task) -> tuple[str, str]:
    """The author's summary, and the same followed by a model's."""
    brief = task.fields["reference_responses"]
    return brief, f"{brief} {task.fields['postprocessed_response']}"


def shuffled(task: Task) -> tuple[str, str]:
    words = random.Random(0).sample(body(task), len(body(task)))
    return " ".join(words[:20]), " ".join(words[:50])


# Each is given a post and another one.
PAIRS: dict[str, Callable[[Task, Task], tuple[str, str]]] = {
    "Real summaries": lambda task, _: real(task),
    "Those of another post": lambda _, other: real(other),
    "Fixed nonsense": lambda *_: (NONSENSE, f"{NONSENSE} {JOINS}"),
    "Fixed talk of relationships": lambda *_: (GENERIC, f"{GENERIC}. {MORE}"),
    "The post's opening, copied": lambda task, _: (" ".join(body(task)[:20]), " ".join(body(task)[:50])),
    "The post's words, shuffled": lambda task, _: shuffled(task),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("posts", type=Path, help="tldr.csv")
    given = parser.parse_args()
    tasks, rows = read_tasks(given.posts, input_field="query"), []
    for name, write in PAIRS.items():
        scores = [
            tldr(
                task,
                Run("run", "team", task, outputs=dict(zip("ab", write(task, tasks[i - 1]), strict=True))),
            )
            for i, task in enumerate(tasks)
        ]
        form = fmean(one.metrics["form"] for one in scores)
        rows.append(
            {
                "Texts": name,
                "`form`": f"{form:.2f}",
                "Reward": with_interval([one.value for one in scores], ".2f"),
            }
        )
    print(f"{len(tasks)} posts\n\n{markdown(rows)}")


if __name__ == "__main__":
    main()
