"""Supervised fine-tuning on TRL's SFTTrainer: each agent imitates its good answers."""

from collections.abc import Sequence
from typing import Any, ClassVar

from mapl_trainers.on_trl.run import Lesson, OwnTokens, Turn, on_one_device, rows_of
from mapl_trainers.on_trl.trainer import OnTRL

_IGNORED = -100
_TOKENS_AT_ONCE = 2048


class SFT(OnTRL):
    """Imitate the good logged answers and people's corrections. With --student, take over an agent's role."""

    learns_from: ClassVar = "good answers"

    def usable(self, lessons: Sequence[Lesson]) -> Sequence[Lesson]:
        return [lesson for lesson in lessons if lesson.good]

    def trl_trainer(
        self, turn: Turn, lessons: Sequence[Lesson], arguments: dict[str, Any], **parts: Any
    ) -> Any:
        from trl import SFTConfig, SFTTrainer

        def row(i: int) -> dict[str, Any]:
            prompt, completion = lessons[i].example.prompt, lessons[i].example.completion
            return {"input_ids": [*prompt, *completion], "labels": [*[_IGNORED] * len(prompt), *completion]}

        # The loss is a mean over the whole batch's tokens, so its parts change only the memory needed.
        longest = max(len(one.example.prompt) + len(one.example.completion) for one in turn.lessons)
        fits = range(1, max(_TOKENS_AT_ONCE // longest, 1) + 1)
        at_once = max(size for size in fits if turn.rows_each % size == 0)
        config = SFTConfig(
            **arguments,
            per_device_train_batch_size=at_once,
            gradient_accumulation_steps=turn.rows_each // at_once,
        )
        trainer = type("SFT", (OwnTokens, SFTTrainer), {})
        return trainer(args=on_one_device(config), train_dataset=rows_of(row, len(lessons)), **parts)
