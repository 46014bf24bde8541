"""One step of `train`, through the real graph and store, with its seconds by part."""

import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

from workload import AGENTS, ALPHA, LEARNING_RATE, RANK, Workload, clock, reward_of

from mapl_flow.core.records import LOCAL
from mapl_flow.models.engine import chat_format, engine_for


def our_step(
    algorithm: str, work: Workload, names: Sequence[str] = AGENTS, steps: int = 1
) -> dict[str, float]:
    """Of several steps, the last is timed. madpo learns from a log of disjoint pairs, which is made first."""
    from mapl_flow import Agent, Hooks, Run, Store, Task, train
    from mapl_flow.jobs.rollouts import Rollouts
    from mapl_flow.models.engine.decoding import batch as decoding
    from mapl_flow.models.engine.decoding.paths import Sampler
    from mapl_flow.models.engine.worker import Engine
    from mapl_graphs import parallel

    spent: Counter[str] = Counter()

    class Meter(Hooks):
        def on_run_end(self, run: Run) -> None:
            spent["tokens"] += sum(call.output_tokens or 0 for call in run.calls)

        def on_step(self, step: int, metrics: Mapping[str, float]) -> None:
            spent["total"] = metrics["seconds"]
            spent["tokens"] += int(metrics.get("pairs", 0)) * 2 * len(names) * work.new_tokens
            if step < steps:
                spent.clear()

    def timed(part: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def wrapped(*given: Any, **more: Any) -> Any:
            began = clock()
            result = method(*given, **more)
            spent[part] += clock() - began
            return result

        return wrapped

    if not work.natural:
        chat_format(LOCAL + work.model).stop_ids = frozenset()
    agents = [Agent(a, LOCAL + work.model, prompt=f"{{{a}_text}}", max_tokens=work.new_tokens) for a in names]
    texts = zip(*map(work.texts, names), strict=True)
    tasks = [
        Task(str(i), {f"{a}_text": t for a, t in zip(names, own, strict=True)}) for i, own in enumerate(texts)
    ]
    settings = {"steps": steps, "batch_size": work.prompts, "samples": work.samples}
    settings |= {"lora_rank": RANK, "lora_alpha": ALPHA, "learning_rate": LEARNING_RATE}
    with ExitStack() as stack:
        store = stack.enter_context(
            Store(Path(stack.enter_context(tempfile.TemporaryDirectory()), "store.db"))
        )
        if algorithm == "madpo":
            team, options = parallel(agents, name="peers"), {}
            runs = list(Rollouts(team, tasks, store, "live", samples=work.samples, seed=0))
            for winner, loser in zip(runs[::2], runs[1::2], strict=True):
                store.add_preference(winner.id, loser.id)
        else:
            team = parallel(agents, name="peers", reward=lambda task, run: reward_of(*run.outputs.values()))
            options = {"tasks": tasks}
        parts = [
            (decoding, "prefill", "prefill"),
            (Sampler, "advance", "sampling"),
            (Engine, "call", "update"),
        ]
        for owner, name, part in parts:
            stack.enter_context(patch.object(owner, name, timed(part, getattr(owner, name))))
        stack.enter_context(patch("mapl_trainers.loop.loop.batch_at", _from_here(spent)))
        train(algorithm, team, store=store, hooks=[Meter()], progress=False, **options, **settings)
    paths = engine_for(LOCAL + work.model).paths
    if not paths.is_tuned or (paths.captures is not None and paths.captures.broken):
        sys.exit("The engine gave up its tuned path or its captured steps. Run a training to see why.")
    return {
        **{name: spent[name] for name in ("total", "tokens", "prefill", "update")},
        "decode": spent["sampling"] - spent["prefill"],
        "graph and store": spent["total"] - spent["sampling"] - spent["update"],
    }


def _from_here(spent: Counter[str]) -> Callable[..., Any]:
    """A step begins by choosing its batch. The engine's work on new adapters comes before that."""
    from mapl_trainers.loop.batches import batch_at

    def choose(*given: Any) -> Any:
        spent["update"] = 0
        return batch_at(*given)

    return choose
