"""An adapter folded into its base model, as a transformers folder that needs no PEFT."""

import os
from pathlib import Path

import torch

from mapl_flow.models.engine import chat_format
from mapl_flow.models.engine.weights.layer_names import with_peft_adapter
from mapl_flow.models.engine.weights.loading import DTYPES, auto_class_for, from_pretrained, no_progress_bars


def save_merged(model: str, adapter: Path, folder: Path) -> None:
    """In float32 unless MAPL_FLOW_DTYPE says otherwise, as bfloat16 rounds most of a small update away."""
    chat = chat_format(model)
    dtype = DTYPES.get(os.environ.get("MAPL_FLOW_DTYPE", ""), torch.float32)
    base = from_pretrained(auto_class_for(chat.config), chat.name, dtype=torch.float32, use_safetensors=True)
    merged = with_peft_adapter(base, chat.config, adapter, torch_device="cpu").merge_and_unload()
    with no_progress_bars():
        merged.to(dtype).save_pretrained(folder)
    chat.save_tokenizer(folder)
