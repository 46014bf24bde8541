"""A local agent's calls on vLLM, or on another server with its routes for adapters."""

import asyncio
import json
import logging
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import httpx

from mapl_flow.core.errors import AccessError, CallError, UnreachableError
from mapl_flow.core.records import LOCAL, Message
from mapl_flow.models.agent_weights import Weights
from mapl_flow.models.api import client, trials
from mapl_flow.models.api.endpoint import Endpoint
from mapl_flow.models.local_call import DEFAULTS
from mapl_flow.models.streams import OnPiece
from mapl_flow.runtime.replies import NUMBER_LIST, Reply, sampling_settings

logger = logging.getLogger(__name__)

# Each check that a server has passed, by its address and the model.
_proven: set[tuple[Any, ...]] = set()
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
    base = endpoint.model.removeprefix(LOCAL)
    if not folder:
        name = base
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

    checks: dict[tuple[Any, ...], Callable[[httpx.Client], None]] = {}
    if folder:
        checks[there.api_base, name] = partial(_prepare, base, name, folder)
    # The server holds a forced call to its schema, whatever the prompt says.
    if settings.get("tools") and settings.get("tool_choice") in (None, "auto"):
        checks[there.api_base, name, "tools"] = partial(_check_tools, name)

    async def ask() -> Reply:
        for what, check in checks.items():
            if what not in _proven:
                await asyncio.to_thread(_once, what, there, check)
        reply = await asyncio.wrap_future(client.complete(there, messages, sent, on_piece))
        _check_reasoning(reply, messages)
        return replace(reply, settings=sampling_settings(own), version=weights.version, cost=None)

    try:
        return await ask()
    except AccessError as error:
        if not folder or error.status != httpx.codes.NOT_FOUND:
            raise
    # The server was started again.
    _proven.discard((there.api_base, name))
    return await ask()


def _once(what: tuple[Any, ...], endpoint: Endpoint, check: Callable[[httpx.Client], None]) -> None:
    url, headers = str(endpoint.api_base), {"Authorization": f"Bearer {endpoint.api_key}"}
    try:
        with _proving, httpx.Client(base_url=url, headers=headers, timeout=endpoint.timeout) as http:
            if what not in _proven:
                check(http)
                _proven.add(what)
    except httpx.HTTPError as error:
        kind = UnreachableError if isinstance(error, httpx.ConnectError) else CallError
        raise kind(f'The server did not answer when asked for "{what[1]}": {type(error).__name__}.') from None


def _prepare(base: str, name: str, folder: Path, http: httpx.Client) -> None:
    """vLLM loads an adapter whose keys match none of its layers, and answers with the base model."""
    if trials.ask(http, name, max_tokens=1).status_code == httpx.codes.NOT_FOUND:
        _load(http, name, folder)
    differs = trials.differs(http, name, base)
    if differs is None:
        logger.warning('The server gives no log-probabilities, so "%s" may not be applied.', name)
    elif not differs and _changes_something(folder):
        raise AccessError(
            f'The server has loaded the adapter at {folder}, but answers as "{base}" does without it, '
            "apart from rounding. Export the version with --merged, and serve that folder as a model."
        )


def _check_tools(name: str, http: httpx.Client) -> None:
    if dropped := trials.left_out_of_prompts(http, name):
        raise AccessError(
            f'The server\'s chat template for "{name}" leaves {dropped} out of the prompt. '
            'Remove "served_by" from this agent, or start the server with a --chat-template that has tools.'
        )


def _check_reasoning(reply: Reply, messages: Sequence[Message]) -> None:
    """Where the prompt opens the tag, only the closing one shows that the reply starts with reasoning."""
    is_stray = not reply.reasoning and "</think>" in reply.output and "<think>" not in reply.output
    if is_stray and "think>" not in str(messages):
        raise AccessError(
            "The server left the model's reasoning in its answer. Start it with a --reasoning-parser."
        )


def _load(http: httpx.Client, name: str, folder: Path) -> None:
    answer = http.post("load_lora_adapter", json={"lora_name": name, "lora_path": str(folder)})
    # Several processes may have found it missing at once.
    if answer.is_error and "already" not in answer.text:
        rank = json.loads((folder / "adapter_config.json").read_bytes())["r"]
        raise AccessError(
            f"The server did not load the adapter at {folder}: {trials.reason(answer)} "
            f"It needs that folder at that path, --enable-lora, a --max-lora-rank of {rank} or more, "
            "and VLLM_ALLOW_RUNTIME_LORA_UPDATING=True."
        )


def _changes_something(folder: Path) -> bool:
    """An agent that never had a gradient has zeros in each B. An app that only serves has no safetensors."""
    data = (folder / "adapter_model.safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    spans = [tensor["data_offsets"] for key, tensor in json.loads(data[8:start]).items() if "lora_B" in key]
    return any(any(data[start + first : start + last]) for first, last in spans)
