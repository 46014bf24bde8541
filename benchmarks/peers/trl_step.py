"""One optimizer step of a TRL trainer, at the settings that make it fastest."""

from typing import Any

from workload import LEARNING_RATE, Workload, clock

from mapl_flow.models.engine.weights.loading import pick_device


def trl_arguments(folder: str, work: Workload, rows: int, sequences_in_a_row: int = 1) -> dict[str, Any]:
    """No activation checkpointing and no padding. The model's own precision is used, with no autocast."""
    batch = min(max(work.trl_batch // sequences_in_a_row, 1), rows)
    return {
        "output_dir": folder,
        "max_steps": 1,
        "per_device_train_batch_size": batch,
        "gradient_accumulation_steps": rows // batch,
        "learning_rate": LEARNING_RATE,
        "bf16": False,
        "activation_checkpointing": False,
        "pad_to_multiple_of": None,
        "use_cpu": pick_device().type == "cpu",
        "report_to": "none",
        "save_strategy": "no",
        "disable_tqdm": True,
    }


def trl_step(trainer_class: Any, work: Workload, config: Any, rows: Any, **more: Any) -> float:
    """Its seconds."""
    from transformers import PrinterCallback, TrainerCallback

    times = []

    class Meter(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            times.append(clock())

        on_step_end = on_step_begin

    parts = {"train_dataset": rows, "processing_class": work.tokenizer(), "callbacks": [Meter()]}
    trainer = trainer_class(work.adapted_model(), args=config, **parts, **more)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return times[1] - times[0]
