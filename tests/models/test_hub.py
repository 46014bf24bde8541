"""What is asked of the model hub, and checkpoints that transformers would run with code from there."""

import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from mapl_flow.core.process.hub import ask_only_for_files
from mapl_flow.models.engine import chat_format
from mapl_flow.models.engine.weights.loading import load_model, saved_dtype

SWITCHES = ("HF_HUB_DISABLE_TELEMETRY", "DISABLE_SAFETENSORS_CONVERSION", "USE_HUB_KERNELS", "LOCAL_KERNELS")
PROGRAM = """
import sys
from contextlib import suppress
from mapl_flow import InputError
from mapl_flow.models.engine import engine_for
from mapl_flow.models.engine.weights.loading import from_pretrained

engine_for(sys.argv[1])
import kernels, peft

# As bitsandbytes does, on some processors only.
for name in ("quantization-bitsandbytes", "bitsandbytes-mps"):
    with suppress(Exception):
        kernels.get_kernel(f"kernels-community/{name}", version=1)
try:
    from_pretrained("AutoModelForCausalLM", "someone/pickled", use_safetensors=True)
except InputError as error:
    print(error)
"""


def test_the_hub_is_asked_for_no_kernel_and_no_conversion(model, tmp_path):
    config, asked = Path(model.removeprefix("local/"), "config.json").read_bytes(), []

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            found = self.path.endswith("/config.json")
            self.send_response(200 if found else 404)
            headers = {"ETag": '"1"'} if found else {"X-Error-Code": "EntryNotFound"}
            headers |= {"X-Repo-Commit": "a" * 40, "Content-Length": len(config) * found}
            for pair in headers.items():
                self.send_header(*pair)
            self.end_headers()
            self.wfile.write(config * (found and self.command == "GET"))

        do_GET = do_POST = do_HEAD

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {
            name: value for name, value in os.environ.items() if name not in SWITCHES and name[:3] != "HF_"
        }
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "cache")}
        env |= {"MAPL_FLOW_DTYPE": "4bit"}
        ended = subprocess.run(
            [sys.executable, "-c", PROGRAM, model], env=env, capture_output=True, text=True
        )
        hub.shutdown()
    assert "safetensors" in ended.stdout and "kernel" not in ended.stderr, ended.stderr
    assert all("/someone/pickled" in path for path in asked)
    assert asked[-1].endswith("/model.safetensors.index.json")


@pytest.mark.parametrize("allowed", ["YES", "NO"])
def test_the_users_own_kernels_and_switch_hold(allowed, monkeypatch):
    own = "kernels-community/rwkv=/opt/rwkv"
    monkeypatch.setattr(os, "environ", {"USE_HUB_KERNELS": allowed, "LOCAL_KERNELS": own})
    ask_only_for_files()
    ask_only_for_files()
    entries = os.environ["LOCAL_KERNELS"].split(":")
    assert entries[-1] == own and len(set(entries)) == len(entries)
    assert (len(entries) == 1) == (allowed == "YES")


def in_fp8(name, weight):
    if not name.endswith("_proj.weight"):
        return {name: weight}, weight
    packed = weight.to(torch.float8_e4m3fn)
    return {name: packed, f"{name}_scale_inv": torch.full((1, 1), 2.0)}, 2 * packed.float()


def in_mxfp4(name, weight):
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {name: weight}, weight
    # Each half of a byte is the code of 1, and each scale is that of 2.
    scales = torch.full((len(weight), weight.shape[2], weight.shape[1] // 32), 128, dtype=torch.uint8)
    blocks = torch.full((*scales.shape, 16), 0x22, dtype=torch.uint8)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, torch.full_like(weight, 2)


@pytest.mark.parametrize(
    ("architecture", "method", "packing"), [("llama", "fp8", in_fp8), ("gpt_oss", "mxfp4", in_mxfp4)]
)
def test_weights_that_need_a_kernel_from_the_hub_are_unpacked(
    make_model, architecture, method, packing, tmp_path, monkeypatch
):
    from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

    folder = shutil.copytree(make_model(architecture).removeprefix("local/"), tmp_path / "model")
    both = {name: packing(name, one) for name, one in load_file(folder / "model.safetensors").items()}
    save_file({n: t for packed, _ in both.values() for n, t in packed.items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"dtype": None}
    (folder / "config.json").write_text(
        json.dumps(config | {"quantization_config": {"quant_method": method}})
    )
    # As on a GPU, where transformers would not unpack them by itself.
    monkeypatch.setattr(AUTO_QUANTIZER_MAPPING[method], "validate_environment", lambda *_, **__: None)
    monkeypatch.setenv("MAPL_FLOW_DTYPE", "float32")
    chat = chat_format(f"local/{folder}")
    loaded = load_model(chat.name, chat.config, torch.device("cpu")).state_dict()
    assert all(torch.equal(loaded[name], expected) for name, (_, expected) in both.items())
    assert saved_dtype(chat.config) == torch.bfloat16
