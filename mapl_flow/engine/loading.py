"""Where a model runs, at what precision, and how its files are read."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from mapl_flow.errors import InputError, suggest

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


def pick_device() -> torch.device:
    if name := os.environ.get("MAPL_FLOW_DEVICE"):
        try:
            return torch.empty(0, device=name).device
        except (RuntimeError, AssertionError) as error:
            raise InputError(
                f'MAPL_FLOW_DEVICE is "{name}", which torch cannot use here. Unset it, or set it to cpu.'
            ) from error
    if torch.cuda.is_available():
        return torch.device("cuda")
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def pick_dtype(device: torch.device, saved_as: torch.dtype | None) -> torch.dtype:
    """bfloat16 where the hardware has it, unless that would round a checkpoint's weights."""
    if name := os.environ.get("MAPL_FLOW_DTYPE"):
        if name not in DTYPES:
            raise InputError(f'MAPL_FLOW_DTYPE is "{name}". {suggest(name, DTYPES)}')
        return DTYPES[name]
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    elif device.type == "mps":
        native = torch.backends.mps.is_macos_or_newer(14, 0)
    else:
        flags = torch.cpu.get_capabilities()
        native = any(flags.get(flag) for flag in ("avx512_bf16", "amx_bf16", "bf16"))
    return torch.bfloat16 if native and saved_as == torch.bfloat16 else torch.float32


def from_pretrained(auto_class: str, name: str, **options: Any) -> Any:
    """Load through a transformers auto class. Cached files are used without asking the hub."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import transformers

    loader = getattr(transformers, auto_class).from_pretrained
    try:
        try:
            with _no_progress_bars():
                return loader(name, local_files_only=True, trust_remote_code=False, **options)
        except (OSError, ValueError):
            if Path(name).is_dir():
                raise
            return loader(name, trust_remote_code=False, **options)
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise InputError(
            f'Cannot load the model "local/{name}": {reason} '
            "After local/, give a model folder or a Hugging Face id, "
            "such as local/HuggingFaceTB/SmolLM2-135M-Instruct."
        ) from error


@contextmanager
def _no_progress_bars() -> Iterator[None]:
    from transformers.utils import logging

    was_enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            logging.enable_progress_bar()
