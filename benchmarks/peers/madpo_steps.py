"""One DPO step of each contestant, on logged answers: a prompt's samples in disjoint pairs."""

import random
import tempfile
from collections import Counter

from our_step import our_step
from trl_step import trl_arguments, trl_step
from workload import AGENTS, WORDS, Workload


def mapl_flow(work: Workload) -> dict[str, float]:
    return our_step("madpo", work)


def trl(work: Workload) -> dict[str, float]:
    """DPOTrainer, for each agent in turn. Its reference is the model with the adapter turned off."""
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    spent: Counter[str] = Counter()
    draw = random.Random(0)

    class Counted(DPOTrainer):
        def training_step(self, model, inputs, *given, **more):
            spent["tokens"] += int(inputs["completion_mask"].sum())
            return super().training_step(model, inputs, *given, **more)

    def answer() -> str:
        """TRL adds a stop token."""
        return " ".join(draw.choices(WORDS, k=work.new_tokens - 1))

    for agent in AGENTS:
        prompts = [prompt for prompt in work.rendered(agent) for _ in range(work.samples // 2)]
        pairs = Dataset.from_list([{"prompt": p, "chosen": answer(), "rejected": answer()} for p in prompts])
        with tempfile.TemporaryDirectory() as folder:
            config = DPOConfig(
                **trl_arguments(folder, work, len(pairs), sequences_in_a_row=2), max_length=None
            )
            spent["total"] += trl_step(Counted, work, config, pairs)
    return dict(spent)


CONTESTANTS = {"mapl-flow": mapl_flow, "TRL": trl}
