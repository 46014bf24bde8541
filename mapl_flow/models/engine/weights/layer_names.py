"""Which layers an adapter changes, and what its file calls them.

Transformers loads only the text model of some checkpoints that also see images, such as Qwen3.5's. vLLM loads
the whole, and applies nothing of an adapter that names the layers as the text model does.
"""

import json
import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import nn

PREFIX = "base_model.model."
CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"


def adapted_layers(model: Any) -> dict[str, nn.Linear]:
    """The linear layers of the text decoder."""
    # The routers of Llama 4 and PhiMoE are linear layers that give several results.
    inside = {one for one in model.get_decoder().modules() if not type(one).__name__.endswith("Router")}
    inside.discard(model.get_output_embeddings())
    return {name: one for name, one in model.named_modules() if isinstance(one, nn.Linear) and one in inside}


def target_modules(model: Any) -> list[str]:
    """The same, as PEFT's config names them."""
    layers = adapted_layers(model)
    short = {name.rpartition(".")[2] for name in layers}
    # PEFT would also take a parameter of that name, such as the experts' down_proj.
    names = (name for name, _ in (*model.named_modules(), *model.named_parameters()) if name not in layers)
    if short.isdisjoint(name.rpartition(".")[2] for name in names):
        return sorted(short)
    return sorted(name.removeprefix("model.") for name in layers)


def saved_names(model: Any, config: Any) -> dict[str, str]:
    """If the checkpoint whose config this is also sees images, its name for each layer of `model`."""
    from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoModelForImageTextToText

    if type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return {}
    if type(model.config) is type(config):
        return {name: name for name in adapted_layers(model)}
    with torch.device("meta"):
        whole = AutoModelForImageTextToText.from_config(config)
    saved = {_from_layers(name): name for name in adapted_layers(whole)}
    return {name: saved.get(_from_layers(name), name) for name in adapted_layers(model)}


def _from_layers(name: str) -> str:
    return "".join(name.partition("layers.")[1:]) or name


def rename_saved(folder: Path, names: dict[str, str]) -> None:
    """In an adapter that was saved by the loaded model's names.

    Its config then has PEFT's auto classes load the whole checkpoint. PEFT would only warn if it were given
    the text model alone, and apply nothing. With the layers' whole names for targets, it refuses.
    """
    if not names:
        return
    tensors, layers = {}, set()
    for key, tensor in load_file(folder / WEIGHTS).items():
        name, dot, rest = key.removeprefix(PREFIX).partition(".lora_")
        layers.add(saved := names.get(name, name))
        tensors[PREFIX + saved + dot + rest] = tensor.clone()
    save_file(tensors, folder / WEIGHTS, metadata={"format": "pt"})
    config = json.loads((folder / CONFIG).read_bytes()) | {
        "target_modules": sorted(layers),
        # PEFT reads the class only if there is no task.
        "task_type": None,
        "auto_mapping": {"base_model_class": "AutoModelForImageTextToText", "parent_library": "transformers"},
    }
    (folder / CONFIG).write_text(json.dumps(config, indent=2), encoding="utf-8")


def with_peft_adapter(model: Any, config: Any, folder: Path, **options: Any) -> Any:
    from peft import PeftConfig, PeftModel

    own: Any = PeftConfig.from_pretrained(str(folder))
    back = {saved: name for name, saved in saved_names(model, config).items()}
    if back and own.auto_mapping:
        own.target_modules = {back.get(saved, saved) for saved in own.target_modules}
        own.task_type = "CAUSAL_LM"
    keys = {f"^{re.escape(saved)}(?=\\.)": name for saved, name in back.items() if saved != name}
    return PeftModel.from_pretrained(model, folder, config=own, key_mapping=keys or None, **options)
