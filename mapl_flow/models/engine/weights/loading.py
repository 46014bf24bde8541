"""Where a model runs, at what precision, and how its files are read."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from mapl_flow.core.errors import InputError, suggest
from mapl_flow.core.process.extras import require_extra
from mapl_flow.core.process.hub import ask_only_for_files, may_download_kernels
from mapl_flow.core.records import LOCAL

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
FOUR_BIT = "4bit"
TRUSTED = "MAPL_FLOW_TRUST_REMOTE_CODE"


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


def saved_dtype(config: Any) -> torch.dtype | None:
    """A model that also sees images may state it only for its text model. gpt-oss states none."""
    dtype = config.dtype or config.get_text_config().dtype or ("bfloat16" if _unpacking(config) else None)
    return getattr(torch, dtype) if isinstance(dtype, str) else dtype


def pick_dtype(device: torch.device, saved_as: torch.dtype | None) -> torch.dtype:
    """bfloat16 where the hardware is faster in it, unless that would round a checkpoint's weights."""
    if (name := os.environ.get("MAPL_FLOW_DTYPE")) and name != FOUR_BIT:
        if name not in DTYPES:
            raise InputError(f'MAPL_FLOW_DTYPE is "{name}". {suggest(name, [*DTYPES, FOUR_BIT])}')
        return DTYPES[name]
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    elif device.type == "mps":
        native = torch.backends.mps.is_macos_or_newer(14, 0)
    else:
        flags = torch.cpu.get_capabilities()
        # Without AMX, Intel's processors multiply bfloat16 at about half the rate of float32.
        is_intel = flags.get("cpu_name", "").startswith("Intel")
        native = any(map(flags.get, ["amx_bf16"] if is_intel else ["avx512_bf16", "bf16"]))
    return torch.bfloat16 if native and saved_as == torch.bfloat16 else torch.float32


def in_four_bits() -> bool:
    return os.environ.get("MAPL_FLOW_DTYPE") == FOUR_BIT


def auto_class_for(config: Any) -> str:
    """Some models that see images, such as Ministral 3 and Qwen3-VL, have no class for text alone."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    kind = type(config)
    sees = kind not in MODEL_FOR_CAUSAL_LM_MAPPING and kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return "AutoModelForImageTextToText" if sees else "AutoModelForCausalLM"


def load_model(name: str, config: Any, device: torch.device, *, shards: int = 1) -> Any:
    """A causal model on its device, at the precision that is asked for or suits it.

    With several `shards`, that many processes must call this, and each reads only its share of every weight.
    """
    options: dict[str, Any] = {"dtype": pick_dtype(device, saved_dtype(config)), "use_safetensors": True}
    if shards > 1:
        if in_four_bits() or getattr(config, "quantization_config", None):
            raise InputError(
                f'"local/{name}" is quantized, and FSDP cannot shard such weights. '
                "Use it at full precision, or launch without FSDP."
            )
        from transformers.distributed import DistributedConfig

        options["distributed_config"] = DistributedConfig(fsdp_size=shards)
        model = from_pretrained(auto_class_for(config), name, **options)
    elif not in_four_bits():
        model = from_pretrained(auto_class_for(config), name, **options).to(device)
    else:
        require_extra("4bit", f"MAPL_FLOW_DTYPE={FOUR_BIT}")
        from transformers import BitsAndBytesConfig

        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=options["dtype"],
        )
        model = from_pretrained(auto_class_for(config), name, device_map={"": device}, **options)
    for layer in model.modules():
        # On some CPUs, bitsandbytes repacks a layer at its first inference, in a form that has no backward.
        if getattr(layer, "support_avx512bf16_for_cpu", False):
            layer.support_avx512bf16_for_cpu = False
    return model


def from_pretrained(auto_class: str, name: str, **options: Any) -> Any:
    """Load through a transformers auto class. Cached files are used without asking the hub."""
    ask_only_for_files()
    import transformers

    if auto_class.startswith("AutoModel"):
        options = _unpacking(from_pretrained("AutoConfig", name)) | options

    trusted = name in {one.strip().removeprefix(LOCAL) for one in os.environ.get(TRUSTED, "").split(",")}
    loader = partial(getattr(transformers, auto_class).from_pretrained, trust_remote_code=trusted)
    try:
        try:
            with no_progress_bars():
                return loader(name, local_files_only=True, **options)
        except (OSError, ValueError):
            if Path(name).is_dir():
                raise
            return loader(name, **options)
    except (OSError, ValueError) as error:
        if "trust_remote_code" in str(error):
            raise InputError(
                f'The model "local/{name}" needs code of its own to be run on this machine. '
                f"If you have read that code and trust it, set {TRUSTED}={name}"
            ) from error
        reason = str(error).strip().splitlines()[0]
        raise InputError(
            f'Cannot load the model "local/{name}": {reason} '
            "After local/, give a model folder or a Hugging Face id, "
            "such as local/HuggingFaceTB/SmolLM2-135M-Instruct."
        ) from error


def _unpacking(config: Any) -> dict[str, Any]:
    """Packed as they are, FP8 and MXFP4 need kernels from the hub. MXFP4's also have no backward pass."""
    from transformers import FineGrainedFP8Config, Mxfp4Config

    method = dict(getattr(config, "quantization_config", None) or {}).get("quant_method")
    if method == "mxfp4":
        return {"quantization_config": Mxfp4Config(dequantize=True)}
    if method == "fp8" and not may_download_kernels():
        return {"quantization_config": FineGrainedFP8Config(dequantize=True)}
    return {}


@contextmanager
def no_progress_bars() -> Iterator[None]:
    from transformers.utils import logging

    was_enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            logging.enable_progress_bar()
