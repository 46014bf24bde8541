"""A server with vLLM's routes and habits, which loads adapters with PEFT and samples from a tiny model."""

import json
import threading
from copy import deepcopy
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from provider import Raw, error


class InferenceServer:
    """It answers for `provider`. Its attributes are its flags and its faults."""

    def __init__(self, provider, model, *, dtype=torch.float32):
        self.url, self.base = provider.url, model.removeprefix("local/")
        self._tokenizer = AutoTokenizer.from_pretrained(self.base)
        self._lock = threading.Lock()
        self.logprobs_mode, self.max_lora_rank = "raw_logprobs", 16
        # The model's generation config, for whatever a request does not say.
        self.generation_config = {"temperature": 0.6, "top_k": 3, "top_p": 0.8, "min_p": 0.3}
        self.applies_adapters = self.gives_ids = True
        self.adapters, self.most_adapters = {}, 0
        # vLLM's prefix cache is by name and outlasts an unload, so a name's first weights live on.
        self.weights = AutoModelForCausalLM.from_pretrained(self.base, dtype=dtype)
        self._by_name = {self.base: self.weights}
        self.sampled = []
        provider.answer = self.answer

    def answer(self, request):
        with self._lock:
            if "lora_path" in request:
                return self._load(request["lora_name"], Path(request["lora_path"]))
            if "lora_name" in request:
                return (200, {}, "Success") if self.adapters.pop(request["lora_name"], None) else error(404)
            if request["model"] not in (self.base, *self.adapters):
                return error(404, "The model does not exist.")
            return self._chat({**self.generation_config, **request})

    def _load(self, name, folder):
        if name in self.adapters:
            return error(400, f"The lora adapter '{name}' has already been loaded.")
        if (rank := json.loads((folder / "adapter_config.json").read_text())["r"]) > self.max_lora_rank:
            return error(500, f"LoRA rank {rank} is greater than max_lora_rank {self.max_lora_rank}.")
        if name not in self._by_name:
            self._by_name[name] = PeftModel.from_pretrained(deepcopy(self.weights), folder).merge_and_unload()
        self.adapters[name] = folder
        self.most_adapters = max(self.most_adapters, len(self.adapters))
        return 200, {}, "Success"

    @torch.no_grad()
    def _draw(self, request, prompt):
        model = self._by_name[request["model"] if self.applies_adapters else self.base]
        generator, ids = torch.Generator().manual_seed(request.get("seed", len(self.sampled))), []
        while len(ids) < request["max_tokens"] and self._tokenizer.eos_token_id not in ids:
            raw = model(torch.tensor([prompt + ids]), use_cache=False).logits[0, -1].float()
            logits = _truncated(raw / (request["temperature"] or 1), request)
            drawn = torch.multinomial(logits.softmax(0), 1, generator=generator)
            ids.append(int(drawn if request["temperature"] else raw.argmax()))
            reported = logits if self.logprobs_mode.startswith("processed") else raw
            reported = reported.log_softmax(0) if self.logprobs_mode.endswith("logprobs") else reported
            likely = reported.topk(request.get("top_logprobs", 0)).indices.tolist()
            first, *top = [self._entry(token, reported) for token in (ids[-1], *likely)]
            yield ids[-1], {**first, "top_logprobs": top}

    def _entry(self, token, reported):
        return {"token": self._tokenizer.decode([token]), "logprob": max(float(reported[token]), -9999.0)}

    def _chat(self, request):
        prompt = self._tokenizer.apply_chat_template(request["messages"], add_generation_prompt=True)[
            "input_ids"
        ]
        ids, entries = map(list, zip(*self._draw(request, prompt), strict=True))
        self.sampled.append(request)
        with_ids = request.get("return_token_ids") and self.gives_ids
        ending = "stop" if ids[-1] == self._tokenizer.eos_token_id else "length"
        usage = {
            "prompt_tokens": len(prompt),
            "completion_tokens": len(ids),
            "total_tokens": len(prompt + ids),
        }
        head = {"id": "chat", "created": 1, "model": request["model"]}
        start = {**head, "prompt_token_ids": prompt if with_ids else None}

        def choice(key, start, end):
            text = self._tokenizer.decode(ids[start:end], skip_special_tokens=True)
            return {
                "index": 0,
                key: {"role": "assistant", "content": text},
                "logprobs": {"content": entries[start:end]} if request.get("logprobs") else None,
                "token_ids": ids[start:end] if with_ids else None,
                "finish_reason": ending if end == len(ids) else None,
            }

        if not request.get("stream"):
            return 200, {}, {**start, "choices": [choice("message", 0, len(ids))], "usage": usage}
        chunks = [
            {**start, "choices": [choice("delta", 0, 0)]},
            *({**head, "choices": [choice("delta", i, i + 1)]} for i in range(len(ids))),
            {**head, "choices": [], "usage": usage},
        ]
        events = [json.dumps({**chunk, "object": "chat.completion.chunk"}) for chunk in chunks]
        return Raw([f"data: {event}\n\n" for event in (*events, "[DONE]")], "text/event-stream")


def _truncated(logits, request):
    chances, order = logits.softmax(0).sort(descending=True)
    dropped = chances < request["min_p"] * chances[0]
    if request["top_p"] < 1:
        dropped |= chances.cumsum(0) - chances >= request["top_p"]
    if request["top_k"] > 0:
        dropped[request["top_k"] :] = True
    return logits.index_fill(0, order[dropped], -torch.inf)
