import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from mapl_flow.models.engine.weights.merging import save_merged


def test_a_small_update_to_a_bfloat16_model_survives_merging(make_model, tmp_path):
    model = make_model(dtype="bfloat16")
    base = AutoModelForCausalLM.from_pretrained(model.removeprefix("local/"), dtype=torch.float32)
    before = base.model.layers[0].self_attn.q_proj.weight.detach().clone()
    adapted = get_peft_model(base, LoraConfig(r=1, lora_alpha=1, target_modules=["q_proj"]))
    for name, weight in adapted.named_parameters():
        if "lora_" in name:
            torch.nn.init.constant_(weight, 0.01)
    adapted.save_pretrained(tmp_path / "adapter")
    save_merged(model, tmp_path / "adapter", tmp_path / "merged")
    after = AutoModelForCausalLM.from_pretrained(tmp_path / "merged").model.layers[0].self_attn.q_proj.weight
    assert torch.allclose(after - before, torch.tensor(0.01 * 0.01), atol=1e-6)
