"""A local agent's calls on vLLM, or on another server with its routes for adapters."""

import asyncio
import json
import logging
import re
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import httpx

from mapl_flow.core.errors import AccessError, CallError, UnreachableError
from mapl_flow.core.records import LOCAL, Message
from mapl_flow.models.agent_weights import Weights
from mapl_flow.models.api import client
from mapl_flow.models.api.endpoint import Endpoint
from mapl_flow.models.local_call import DEFAULTS
from mapl_flow.models.streams import OnPiece
from mapl_flow.runtime.replies import NUMBER_LIST, Reply, sampling_settings

logger = logging.getLogger(__name__)

_TRIAL = {
    "messages": [{"role": "user", "content": "Hello."}],
    "temperature": 0,
    "max_tokens": 8,
    "logprobs": True,
    "top_logprobs": 5,
}
# Each server and adapter that it has been seen to apply.
_proven: set[tuple[str | None, str]] = set()
_proving = threading.Lock()


async def complete(
    endpoint: Endpoint,
    weights: Weights,
    messages: Sequence[Message],
    settings: Mapping[str, Any],
    on_piece: OnPiece | None = None,
) -> Reply:
    """`endpoint` has the agent's own model. An adapter that the server lacks is loaded there."""
    folder = weights.adapter if isinstance(weights.adapter, Path) else None
    if not folder:
        name = endpoint.model.removeprefix(LOCAL)
    elif (folder / "adapter_config.json").exists():
        # The team, the training and the agent. What is loaded under a name never changes.
        name = re.sub(r"[^\w.-]", "_", "--".join(folder.parts[-3:]), flags=re.ASCII)
    else:
        raise AccessError(
            f'Version {weights.version} has whole weights, and "served_by" loads adapters only.'
        )
    template = {**weights.chat_template_kwargs, **settings.get("chat_template_kwargs", {})}
    # The server would otherwise apply the model's own generation config, which the engine does not.
    own = {**DEFAULTS, "top_p": 1.0, **settings, "chat_template_kwargs": template}
    sent = {key: value for key, value in own.items() if key not in ("top_k", NUMBER_LIST)}
    sent["extra_body"] = {"top_k": own.get("top_k") or -1, "repetition_penalty": 1.0}
    there = replace(endpoint, model=f"openai/{name}", api_key=endpoint.api_key or "none")

    # Many chat templates leave a developer's message out.
    messages = [{**one, "role": "system"} if one["role"] == "developer" else one for one in messages]

    async def ask() -> Reply:
        if folder and (there.api_base, name) not in _proven:
            await asyncio.to_thread(_prepare, there, endpoint.model.removeprefix(LOCAL), name, folder)
        reply = await asyncio.wrap_future(client.complete(there, messages, sent, on_piece))
        return replace(reply, settings=sampling_settings(own), version=weights.version, cost=None)

    try:
        return await ask()
    except AccessError as error:
        if not folder or error.status != httpx.codes.NOT_FOUND:
            raise
    # The server was started again.
    _proven.discard((there.api_base, name))
    return await ask()


def _prepare(endpoint: Endpoint, base: str, name: str, folder: Path) -> None:
    """vLLM loads an adapter whose keys match none of its layers, and answers with the base model."""
    url, headers = str(endpoint.api_base), {"Authorization": f"Bearer {endpoint.api_key}"}
    try:
        with _proving, httpx.Client(base_url=url, headers=headers, timeout=endpoint.timeout) as http:
            if (endpoint.api_base, name) in _proven:
                return
            if (first := _try(http, name)).status_code == httpx.codes.NOT_FOUND:
                _load(http, name, folder)
                first = _try(http, name)
            # Twice, as other requests in a batch change the rounding.
            adapted = {_logprobs(first), _logprobs(_try(http, name))}
            own = {_logprobs(_try(http, base)) for _ in range(2)}
            if None in adapted | own:
                logger.warning('The server gives no log-probabilities, so "%s" may not be applied.', name)
            elif adapted & own and _changes_something(folder):
                raise AccessError(
                    f'The server has loaded the adapter at {folder}, but answers exactly as "{base}" does '
                    "without it. Export the version with --merged, and serve that folder as a model."
                )
            _proven.add((endpoint.api_base, name))
    except httpx.HTTPError as error:
        kind = UnreachableError if isinstance(error, httpx.ConnectError) else CallError
        raise kind(f'The server did not answer when asked for "{name}": {type(error).__name__}.') from None


def _try(http: httpx.Client, model: str) -> httpx.Response:
    return http.post("chat/completions", json={"model": model, **_TRIAL})


def _logprobs(answer: httpx.Response) -> str | None:
    if answer.is_server_error or answer.status_code == httpx.codes.TOO_MANY_REQUESTS:
        raise CallError(f"The server failed at the trial of an adapter: {_reason(answer)}")
    with suppress(ValueError, LookupError, TypeError):
        if tokens := answer.json()["choices"][0]["logprobs"]["content"]:
            return json.dumps(tokens)
    return None


def _load(http: httpx.Client, name: str, folder: Path) -> None:
    answer = http.post("load_lora_adapter", json={"lora_name": name, "lora_path": str(folder)})
    # Several processes may have found it missing at once.
    if answer.is_error and "already" not in answer.text:
        rank = json.loads((folder / "adapter_config.json").read_bytes())["r"]
        raise AccessError(
            f"The server did not load the adapter at {folder}: {_reason(answer)} "
            f"It needs that folder at that path, --enable-lora, a --max-lora-rank of {rank} or more, "
            "and VLLM_ALLOW_RUNTIME_LORA_UPDATING=True."
        )


def _reason(answer: httpx.Response) -> str:
    text = answer.text
    with suppress(ValueError, LookupError, TypeError):
        text = str(answer.json()["error"]["message"])
    return f"{' '.join(text.split())[:500]} (status {answer.status_code})."


def _changes_something(folder: Path) -> bool:
    """An agent that never had a gradient has zeros in each B. An app that only serves has no safetensors."""
    data = (folder / "adapter_model.safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    spans = [tensor["data_offsets"] for key, tensor in json.loads(data[8:start]).items() if "lora_B" in key]
    return any(any(data[start + first : start + last]) for first, last in spans)
