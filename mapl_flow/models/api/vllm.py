"""A local agent's calls on vLLM, or on another server with its routes for adapters."""

import asyncio
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import httpx

from mapl_flow.core.errors import AccessError, CallError
from mapl_flow.core.records import LOCAL, Message
from mapl_flow.models.agent_weights import Weights
from mapl_flow.models.api import client
from mapl_flow.models.api.endpoint import Endpoint
from mapl_flow.models.local_call import DEFAULTS
from mapl_flow.models.streams import OnPiece
from mapl_flow.runtime.replies import NUMBER_LIST, Reply, sampling_settings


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

    async def ask() -> Reply:
        reply = await asyncio.wrap_future(client.complete(there, messages, sent, on_piece))
        return replace(reply, settings=sampling_settings(own), version=weights.version, cost=None)

    try:
        return await ask()
    except AccessError as error:
        if not folder or error.status != httpx.codes.NOT_FOUND:
            raise
    await _load(there, name, folder)
    return await ask()


async def _load(endpoint: Endpoint, name: str, folder: Path) -> None:
    try:
        async with httpx.AsyncClient(timeout=endpoint.timeout) as http:
            answer = await http.post(
                f"{str(endpoint.api_base).rstrip('/')}/load_lora_adapter",
                json={"lora_name": name, "lora_path": str(folder)},
                headers={"Authorization": f"Bearer {endpoint.api_key}"},
            )
    except httpx.HTTPError as error:
        raise CallError(
            f'The server did not answer when asked to load "{name}": {type(error).__name__}.'
        ) from None
    # Several calls may have found it missing at once.
    if answer.is_error and "already" not in answer.text:
        raise AccessError(
            f"The server did not load the adapter at {folder} (status {answer.status_code}). It needs that "
            "folder at that path, the flag --enable-lora, and VLLM_ALLOW_RUNTIME_LORA_UPDATING=True."
        )
