"""One step of each contestant: sampling, and one update of both agents. Each returns seconds, by part."""

import tempfile
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from workload import AGENTS, ALPHA, LEARNING_RATE, RANK, Workload, reward_of

from mapl_flow.engine import LOCAL, chat_format
from mapl_flow.engine.loading import pick_device


def clock() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def mapl_flow(work: Workload) -> dict[str, float]:
    """`train`, through the real graph and store."""
    from mapl_flow import Agent, Hooks, Run, Store, Task, train
    from mapl_flow.engine.tuned import TunedPath
    from mapl_flow.engine.worker import Engine
    from mapl_graphs import parallel
    from mapl_trainers.optimized import Optimized

    spent: Counter[str] = Counter()

    class Meter(Hooks):
        def on_run_end(self, run: Run) -> None:
            spent["tokens"] += sum(call.output_tokens or 0 for call in run.calls)

        def on_step(self, step: int, metrics: Mapping[str, float]) -> None:
            spent["total"] = metrics["seconds"]

    def timed(part: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def wrapped(*given: Any, **more: Any) -> Any:
            began = clock()
            result = method(*given, **more)
            spent[part] += clock() - began
            return result

        return wrapped

    # With no stop token, every answer has the full length.
    chat_format(LOCAL + work.model).stop_ids = frozenset()
    agents = [
        Agent(a, LOCAL + work.model, prompt=f"{{{a}_text}}", max_tokens=work.new_tokens) for a in AGENTS
    ]
    team = parallel(agents, name="peers", reward=lambda task, run: reward_of(*run.outputs.values()))
    texts = zip(*map(work.texts, AGENTS), strict=True)
    tasks = [
        Task(str(i), {f"{a}_text": t for a, t in zip(AGENTS, own, strict=True)})
        for i, own in enumerate(texts)
    ]
    parts = [
        (TunedPath, "_prefill", "prefill"),
        (TunedPath, "sample", "sampling"),
        (Engine, "backward", "update"),
    ]
    parts += [(Optimized, "step", "update"), (Optimized, "clip_gradient", "update")]
    with ExitStack() as stack:
        for owner, name, part in parts:
            stack.enter_context(patch.object(owner, name, timed(part, getattr(owner, name))))
        store = stack.enter_context(
            Store(Path(stack.enter_context(tempfile.TemporaryDirectory()), "store.db"))
        )
        size = {"steps": 1, "batch_size": work.prompts, "samples": work.samples}
        lora = {"lora_rank": RANK, "lora_alpha": ALPHA, "learning_rate": LEARNING_RATE}
        train("magrpo", team, tasks=tasks, store=store, hooks=[Meter()], progress=False, **size, **lora)
    return {
        **{name: spent[name] for name in ("total", "tokens", "prefill", "update")},
        "decode": spent["sampling"] - spent["prefill"],
        "graph and store": spent["total"] - spent["sampling"] - spent["update"],
    }


def trl(work: Workload) -> dict[str, float]:
    """GRPOTrainer, for each agent in turn: one batch of samples, no reference model and no checkpointing."""
    from datasets import Dataset
    from transformers import PrinterCallback, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    spent: Counter[str] = Counter()

    class Meter(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            spent["total"] -= clock()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            spent["total"] += clock()

    def reward(completions: list[str], completion_ids: list[list[int]], **_: Any) -> list[float]:
        spent["tokens"] += sum(map(len, completion_ids))
        return list(map(reward_of, completions))

    for agent in AGENTS:
        with tempfile.TemporaryDirectory() as folder:
            config = GRPOConfig(
                folder,
                max_steps=1,
                num_generations=work.samples,
                per_device_train_batch_size=work.samples,
                gradient_accumulation_steps=work.prompts,
                max_completion_length=work.new_tokens,
                generation_kwargs={"min_new_tokens": work.new_tokens},
                learning_rate=LEARNING_RATE,
                beta=0.0,
                bf16=False,
                activation_checkpointing=False,
                pad_to_multiple_of=None,
                use_cpu=pick_device().type == "cpu",
                report_to="none",
                save_strategy="no",
                disable_tqdm=True,
            )
            prompts = Dataset.from_dict({"prompt": work.rendered(agent)})
            parts = {"train_dataset": prompts, "processing_class": work.tokenizer(), "callbacks": [Meter()]}
            trainer = GRPOTrainer(work.adapted_model(), reward_funcs=reward, args=config, **parts)
            trainer.remove_callback(PrinterCallback)
            trainer.train()
            del trainer
    return dict(spent)


def comlrl(work: Workload) -> dict[str, float]:
    """MAGRPOTrainer, given the same adapters, which are less work than its own full fine-tuning."""
    from comlrl.trainers.reinforce.magrpo import MAGRPOConfig, MAGRPOTrainer
    from datasets import Dataset

    config = MAGRPOConfig(
        num_train_epochs=1,
        num_turns=1,
        num_generations=work.samples,
        max_new_tokens=work.new_tokens,
        rollout_buffer_size=work.prompts,
        agent_learning_rate=LEARNING_RATE,
        temperature=1.0,
        top_p=1.0,
        top_k=0,
        eval_interval=0,
    )
    # It takes a prompt to end at its first pad token, and would score the rest as part of the answer.
    tokenizer, prompt = work.tokenizer(), work.rendered(AGENTS[0])[0]
    tokenizer.pad_token = next(token for token in tokenizer.get_added_vocab() if token not in prompt)
    trainer = MAGRPOTrainer(
        agents=[work.adapted_model() for _ in AGENTS],
        tokenizer=tokenizer,
        train_dataset=Dataset.from_dict({agent: work.rendered(agent) for agent in AGENTS}),
        formatters=[lambda item, agent=agent, **_: item[agent] for agent in AGENTS],
        reward_func=lambda first, second: [reward_of(*first, *second)],
        args=config,
    )
    trainer.verbose, generate, tokens = False, trainer._generate_completions, []

    def counted(*given: Any, **more: Any) -> Any:
        made = generate(*given, **more | {"min_new_tokens": work.new_tokens})
        tokens.extend(map(len, made["completion_input_ids"][0]))
        return made

    trainer._generate_completions = counted
    began = clock()
    trainer.train()
    return {"total": clock() - began, "tokens": sum(tokens)}


CONTESTANTS = {"mapl-flow": mapl_flow, "TRL": trl, "CoMLRL": comlrl}
