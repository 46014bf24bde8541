"""`demo`: the whole loop, on the `tools` example."""

import logging
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import mapl_flow
from mapl_flow.cli import options
from mapl_flow.cli.evaluate import as_json, show
from mapl_flow.cli.examples import copy_example
from mapl_flow.cli.printing import clip, command, note, say, say_json, table
from mapl_flow.core.process.extras import EXTRAS, install_command, require_extra

if TYPE_CHECKING:
    from mapl_flow.evaluation.evaluate import Evaluation

_SHOWN = 3


def demo(
    usual: options.Usual,
    steps: Annotated[int, Option(metavar="N", min=1, help="Training steps.")] = 12,
    seed: Annotated[int, Option(metavar="N", help="Fixes every sample.")] = 0,
    folder: Annotated[
        Path, Option("--dir", metavar="FOLDER", help="Where to write the team and its tasks.")
    ] = Path("mapl-flow-demo"),
) -> None:
    """Watch two small agents learn to work together. It needs no key, GPU or server."""
    require_extra("train", "The demo")
    from mapl_flow.evaluation.evaluate import paired_difference

    copy_example("tools", folder)
    team_file, tasks, unseen = folder / "team.yaml", folder / "tasks.jsonl", folder / "unseen.jsonl"
    team, opened = options.base_team(team_file), usual.opened
    note("A request needs two tool calls. Two SmolLM2-135M-Instruct agents get the same prompt, and each has")
    note("room for one call. From one reward for the team, they have to learn who takes which.")

    # Cut-off answers and steps in which every run is right are expected here. Failures show in the table.
    logging.disable(logging.WARNING)
    try:
        note(
            "\n1. The untrained team, on cities that training will not see. (The model is a 270 MB download.)"
        )
        before = mapl_flow.evaluate(team, unseen, store=opened, seed=seed)
        note(f"\n2. Training with MAGRPO: {steps} steps of 4 tasks x 16 samples.")
        # With 8 samples of each task, some seeds settle on copying the prompt's example, and stay there.
        # The limit on tokens is meant to end these answers, as it leaves each agent room for one call.
        version = mapl_flow.train(
            "magrpo",
            team,
            tasks=tasks,
            store=opened,
            steps=steps,
            batch_size=4,
            samples=16,
            seed=seed,
            cut_off_cost=0,
        )
        note("\n3. The trained team, on the same unseen tasks.")
        after = mapl_flow.evaluate(team, unseen, version=version, store=opened, seed=seed)
    finally:
        logging.disable(logging.NOTSET)
    gain = paired_difference(after.runs, before.runs)
    if usual.json:
        say_json(
            {"version": version.name, "before": as_json(before), "after": as_json(after), "difference": gain}
        )
        return

    _show_answers(before, after)
    say()
    show(replace(after, against=before, difference=gain), ("exact", "idle", "overlap"))
    say(f"Exact match went from {before.metrics['exact']:.0%} to {after.metrics['exact']:.0%}.")
    say("\nTry next:")
    for words in (
        ("runs", "show", after.runs[0].id[:8]),
        ("run", team_file, "--version", version, "--tasks", unseen, "--limit", 8),
        ("train", "magrpo", team_file, "--tasks", tasks, "--from", version, "--steps", 5),
        ("eval", team_file, "--tasks", unseen, "--against", version),
    ):
        say(f"  {usual.command(*words)}")
    say(f"  {command('init', 'tldr', '--dir', 'my-team')}")
    say("\nTo browse the runs, curves and versions, start this and open the address that it prints:")
    if not all(map(find_spec, EXTRAS["serve"])):
        say(f"  {install_command('serve')}")
    say(f"  {usual.command('serve', team_file)}")


def _show_answers(before: "Evaluation", after: "Evaluation") -> None:
    for pair in zip(before.runs[:_SHOWN], after.runs, strict=False):
        say(f"\n{pair[0].input}")
        table(
            [
                (f"  {when}" if i == 0 else "", f"{agent}:", clip(answer, 70))
                for when, run in zip(("before", "after"), pair, strict=True)
                for i, (agent, answer) in enumerate(run.outputs.items())
            ]
        )
