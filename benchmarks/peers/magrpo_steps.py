"""One MAGRPO step of each contestant: sampling, and one update of both agents."""

import tempfile
from collections import Counter
from typing import Any

from our_step import our_step
from trl_step import trl_arguments, trl_step
from workload import AGENTS, LEARNING_RATE, Workload, clock, reward_of


def mapl_flow(work: Workload) -> dict[str, float]:
    return our_step("magrpo", work)


def trl(work: Workload) -> dict[str, float]:
    """GRPOTrainer, for each agent in turn: one batch of samples, and no reference model."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    spent: Counter[str] = Counter()

    def reward(completions: list[str], completion_ids: list[list[int]], **_: Any) -> list[float]:
        spent["tokens"] += sum(map(len, completion_ids))
        return list(map(reward_of, completions))

    for agent in AGENTS:
        with tempfile.TemporaryDirectory() as folder:
            config = GRPOConfig(
                **trl_arguments(folder, work, work.episodes),
                num_generations=work.samples,
                max_completion_length=work.new_tokens,
                generation_kwargs={"min_new_tokens": 0 if work.natural else work.new_tokens},
                beta=0.0,
            )
            prompts = Dataset.from_dict({"prompt": work.rendered(agent)})
            spent["total"] += trl_step(GRPOTrainer, work, config, prompts, reward_funcs=reward)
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
        made = generate(*given, **more | {"min_new_tokens": 0 if work.natural else work.new_tokens})
        tokens.extend(map(len, made["completion_input_ids"][0]))
        return made

    trainer._generate_completions = counted
    began = clock()
    trainer.train()
    return {"total": clock() - began, "tokens": sum(tokens)}


CONTESTANTS = {"mapl-flow": mapl_flow, "TRL": trl, "CoMLRL": comlrl}
