"""Models that also see images, and mixtures of experts: loaded for text, trained and exported."""

import json
import re
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from mapl_flow import Agent, export_version, import_logs, train
from mapl_flow.models.agent_weights import Weights
from mapl_flow.models.engine import engine_for
from mapl_flow.models.engine.weights.layer_names import PREFIX, WEIGHTS, with_peft_adapter
from mapl_flow.models.engine.weights.loading import saved_dtype
from mapl_graphs import single
from tiny_models import GROUPED

EXPERTS = {**GROUPED, "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
WITHIN = "model.language_model.layers."


def layers_in(folder):
    return {key.removeprefix(PREFIX).partition(".lora_")[0] for key in load_file(folder / WEIGHTS)}


@pytest.mark.parametrize(
    ("architecture", "settings", "start"),
    [
        ("mistral3", {}, WITHIN),
        ("qwen3_vl", {}, WITHIN),
        ("qwen3_5", {}, WITHIN),
        ("glm4_moe", EXPERTS, "model.layers."),
    ],
)
def test_an_adapter_has_the_checkpoints_own_layer_names_and_answers_alike_everywhere(
    make_model, store, architecture, settings, start
):
    model = make_model(architecture, **settings)
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]
    Path("chats.jsonl").write_text(json.dumps({"messages": chat}))
    import_logs("chats.jsonl", team="t", store=store)
    agent = Agent("assistant", model, temperature=0, max_tokens=4)
    version = train("sft", single([agent], name="t"), store=store, steps=2, learning_rate=0.02)
    folder, engine = version.artifacts["assistant"].path, engine_for(model)
    engine.adapters.save(engine.adapter_at(folder), Path("again"))
    assert layers_in(folder) == layers_in(Path("again"))
    assert all(name.startswith(start) for name in layers_in(folder))

    def answer(folder):
        return agent.with_weights(Weights("v1", folder)).invoke("Hi").content

    assert answer(folder) != answer(None)
    prompt = torch.tensor([engine.chat.encode_prompt(chat[:1])])
    for merged in (False, True):
        out = export_version(version, f"out-{merged}", merged=merged, store=store)["assistant"]
        (code,) = re.findall("```python\n(.*?)```", (out / "README.md").read_text(), re.DOTALL)
        assert ("AutoPeftModelForCausalLM" in code) != merged
        exec(code.replace("PATH/TO/THIS/FOLDER", str(out.resolve())), names := {})
        ids = names["model"].generate(input_ids=prompt, max_new_tokens=4, do_sample=False)
        assert engine.chat.decode(ids[0, prompt.shape[1] :].tolist()) == answer(folder)
    if architecture == "glm4_moe":
        # Ollama reads no other.
        assert json.loads((out / "config.json").read_text())["rope_theta"] == 10_000

    if architecture == "qwen3_5":
        text_model = AutoModelForCausalLM.from_pretrained(engine.chat.name)
        for saved in (folder, "again"):
            with pytest.raises(ValueError, match="not found in the base model"):
                PeftModel.from_pretrained(text_model, saved)
        # Earlier releases named the layers as the text model does.
        with_peft_adapter(text_model, engine.chat.config, folder).save_pretrained("old")
        assert all(name.startswith("model.layers.") for name in layers_in(Path("old")))
        assert answer(Path("old").resolve()) == answer(folder)


def test_a_dtype_that_only_the_text_config_states_is_found():
    assert saved_dtype(AutoConfig.for_model("qwen3_vl", text_config={"dtype": "bfloat16"})) == torch.bfloat16
