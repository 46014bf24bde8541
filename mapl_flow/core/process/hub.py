"""The switches that keep Hugging Face's libraries from asking the hub for anything but the files named."""

import logging
import os

_SWITCHES = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # Transformers would have a service on the hub convert a model whose safetensors it does not find.
    "DISABLE_SAFETENSORS_CONVERSION": "1",
    "USE_HUB_KERNELS": "NO",
}
# These are fetched whatever USE_HUB_KERNELS says. The first is as soon as PEFT imports bitsandbytes.
_KERNELS = (
    "quantization-bitsandbytes",
    "bitsandbytes-mps",
    "fp8-fbgemm",
    "mlx-quantization-metal-kernels",
    "quantization-eetq",
    "rwkv",
)
# A folder that cannot exist. A model that cannot do without its kernel fails with this name.
_NOWHERE = os.path.join(os.devnull, "set USE_HUB_KERNELS to YES to download and run it")  # noqa: PTH118


def ask_only_for_files() -> None:
    """Call it before those libraries are imported. What the user has set stays."""
    for name, value in _SWITCHES.items():
        os.environ.setdefault(name, value)
    own = os.environ.get("LOCAL_KERNELS", "")
    if not may_download_kernels() and _NOWHERE not in own:
        # Of two entries for a kernel, the later holds.
        entries = [*(f"kernels-community/{name}={_NOWHERE}" for name in _KERNELS), own]
        os.environ["LOCAL_KERNELS"] = ":".join(filter(None, entries))
        logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(
            lambda record: _NOWHERE not in record.getMessage()
        )


def may_download_kernels() -> bool:
    return os.environ.get("USE_HUB_KERNELS", "").lower() in ("true", "1", "y", "yes", "on")
