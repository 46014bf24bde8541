"""KTO (arXiv 2402.01306) on TRL's KTOTrainer: each agent learns from its good and its bad answers."""

from collections.abc import Sequence
from typing import Any, ClassVar

from pydantic import Field

from mapl_trainers.on_trl.run import Lesson, OwnTokens, Turn, on_one_device, rows_of
from mapl_trainers.on_trl.trainer import OnTRL


class KTO(OnTRL):
    """Learn from thumbs up and down. No prompt needs to repeat."""

    learns_from: ClassVar = "rated answers"

    epochs: float = Field(default=1, gt=0)
    """Passes over each agent's answers."""
    batch_size: int = Field(default=8, ge=2)
    """Answers in a step. They pass through the model together, as the KL term is estimated among them."""
    learning_rate: float = Field(default=2e-4, gt=0)
    """AdamW's learning rate at the start. It falls in a straight line to 0."""
    beta: float = Field(default=0.1, gt=0)
    """How sharply the loss turns on an answer's log-ratio to the starting version."""
    balance: bool = True
    """Weigh the good and the bad answers equally in sum, however many there are of each."""

    def usable(self, lessons: Sequence[Lesson]) -> Sequence[Lesson]:
        return lessons if len({lesson.good for lesson in lessons}) == 2 else ()

    def trl_trainer(
        self, turn: Turn, lessons: Sequence[Lesson], arguments: dict[str, Any], **parts: Any
    ) -> Any:
        from trl import KTOConfig, KTOTrainer

        size = turn.batch_size

        def row(i: int) -> dict[str, Any]:
            # The KL term scores each prompt with its neighbour's answer, within the batch.
            own, neighbour = lessons[i].example, lessons[i - i % size + (i - 1) % size].example
            return {
                "prompt_ids": own.prompt,
                "completion_ids": own.completion,
                "KL_completion_ids": neighbour.completion,
                "label": lessons[i].good,
            }

        share = sum(lesson.good for lesson in turn.lessons) / len(turn.lessons) if self.balance else 0.5
        config = KTOConfig(
            **arguments,
            per_device_train_batch_size=turn.rows_each,
            beta=self.beta,
            desirable_weight=0.5 / share,
            undesirable_weight=0.5 / (1 - share),
        )
        trainer = type("KTO", (OwnTokens, KTOTrainer), {})
        return trainer(args=on_one_device(config), train_dataset=rows_of(row, len(lessons)), **parts)
