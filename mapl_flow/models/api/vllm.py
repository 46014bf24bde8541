"""A local agent's calls on vLLM, or on another server with its routes for adapters."""

import asyncio
import json
import logging
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import httpx

from mapl_flow.core.errors import AccessError, CallError, UnreachableError
from mapl_flow.core.records import LOCAL, Message, digest
from mapl_flow.models.agent_weights import Weights
from mapl_flow.models.api import client, draws, trials
from mapl_flow.models.api.endpoint import Endpoint
from mapl_flow.models.api.offers import IF_TAKEN
from mapl_flow.models.local_call import DEFAULTS
from mapl_flow.models.streams import OnPiece
from mapl_flow.runtime.replies import NUMBER_LIST, Reply, sampling_settings

logger = logging.getLogger(__name__)

# Each check that a server has passed, by its address and the model.
_proven: set[tuple[Any, ...]] = set()
_proving = threading.Lock()
# A file in a staged adapter's folder, which keeps a late call from loading it again.
_UNLOADED = "(unloaded)"
_CONFIG = "adapter_config.json"
_NEVER_LOADED = (httpx.codes.NOT_FOUND, httpx.codes.UNAUTHORIZED)


def can_roll_out(weights: Weights, messages: Sequence[Message], settings: Mapping[str, Any]) -> bool:
    """Whether the server would draw this call as the engine scores it."""
    is_whole = isinstance(weights.adapter, Path) and not (weights.adapter / _CONFIG).exists()
    return not is_whole and draws.is_unconstrained(messages, settings)


async def complete(
    endpoint: Endpoint,
    weights: Weights,
    messages: Sequence[Message],
    settings: Mapping[str, Any],
    on_piece: OnPiece | None = None,
    *,
    seed: int | None = None,
    learns: bool = False,
    rollout: bool = False,
) -> Reply:
    """`endpoint` has the agent's own model. An adapter that the server lacks is loaded there.

    A plain draw of an agent that `learns` keeps its tokens. Its `rollout` is always one.
    """
    folder = weights.staged or (weights.adapter if isinstance(weights.adapter, Path) else None)
    base = endpoint.model.removeprefix(LOCAL)
    name = weights.staged.name if weights.staged else _name_of(folder, weights.version) if folder else base
    if rollout:
        settings = {key: value for key, value in settings.items() if key not in ("top_p", "top_k")}
    template = {**weights.chat_template_kwargs, **settings.get("chat_template_kwargs", {})}
    own = {**DEFAULTS, "top_p": 1.0, **settings, "chat_template_kwargs": template}
    sent = draws.NEUTRAL | {key: value for key, value in own.items() if key not in ("top_k", NUMBER_LIST)}
    extras: dict[str, Any] = {**draws.NEUTRAL_EXTRAS, "top_k": own.get("top_k") or -1}
    if learns and draws.is_whole_distribution(own) and draws.is_unconstrained(messages, own):
        sent |= {"logprobs": True, IF_TAKEN: ("logprobs",)}
        extras[draws.RETURN_IDS] = True
    if rollout:
        # A watermark takes the place of the seed, so the samples of a task would be alike.
        extras["watermarking"] = False
    seed = own.get("seed") if seed is None else seed
    sent |= {"extra_body": extras} | ({} if seed is None else {"seed": seed})
    there = replace(endpoint, model=f"openai/{name}", api_key=endpoint.api_key or "none")

    # Many chat templates leave a developer's message out.
    messages = [{**one, "role": "system"} if one["role"] == "developer" else one for one in messages]

    checks: dict[tuple[Any, ...], Callable[[httpx.Client], None]] = {}
    if folder and not weights.staged:
        checks[there.api_base, name] = partial(_prepare, base, name, folder)
    # The server holds a forced call to its schema, whatever the prompt says.
    if settings.get("tools") and settings.get("tool_choice") in (None, "auto"):
        checks[there.api_base, base, "tools"] = partial(_check_tools, base)

    async def ask() -> Reply:
        for what, check in checks.items():
            if what not in _proven:
                await asyncio.to_thread(_once, what, there, check)
        reply = await asyncio.wrap_future(client.complete(there, messages, sent, on_piece))
        _check_reasoning(reply, messages)
        kept = sampling_settings(own) | ({draws.SERVED: True} if reply.logprobs else {})
        return replace(reply, settings=kept, version=weights.version, cost=None, seed=seed)

    try:
        return await ask()
    except AccessError as error:
        if not folder or error.status != httpx.codes.NOT_FOUND:
            raise
    # The server was started again.
    _proven.discard((there.api_base, name))
    if weights.staged:
        await asyncio.to_thread(load_staged, endpoint, weights.staged)
    return await ask()


def _name_of(folder: Path, version: str) -> str:
    """The team, the training and the agent. What is loaded under a name never changes."""
    if not (folder / _CONFIG).exists():
        raise AccessError(f'Version {version} has whole weights, and "served_by" loads adapters only.')
    whole = "--".join(folder.parts[-3:])
    plain = re.sub(r"[^\w.-]", "_", whole, flags=re.ASCII)
    # Two agents' names may differ only in what was replaced.
    return plain if plain == whole else f"{plain}--{digest(whole)[:8]}"


def load_staged(endpoint: Endpoint, folder: Path) -> None:
    """Under its folder's name. It needs no trial, as the training scores what is sampled with it."""
    with _proving, _client(endpoint, folder.name) as http:
        if (folder / _UNLOADED).exists() or not folder.exists():
            raise CallError("The training step that this call is for has ended.")
        _load(http, folder.name, folder)


def unload_staged(endpoint: Endpoint, folders: Sequence[Path]) -> None:
    """Once it returns, the server no longer reads these folders.

    vLLM reads an adapter again in the middle of a batch, if it has had no room to keep it.
    """
    with _proving:
        for folder in folders:
            with suppress(OSError):
                (folder / _UNLOADED).touch()
    # A server that is down has no adapters when it comes back.
    with suppress(UnreachableError), _client(endpoint, folders[0].name) as http:
        for folder in folders:
            answer = http.post("unload_lora_adapter", json={"lora_name": folder.name})
            if answer.is_error and answer.status_code not in _NEVER_LOADED:
                raise CallError(f'The server did not unload "{folder.name}": {trials.reason(answer)}')
        # Its engine has dropped the requests that we gave up on when it answers a later one.
        trials.ask(http, endpoint.model.removeprefix(LOCAL), max_tokens=1)


@contextmanager
def _client(endpoint: Endpoint, wanted: str) -> Iterator[httpx.Client]:
    url, headers = str(endpoint.api_base), {"Authorization": f"Bearer {endpoint.api_key or 'none'}"}
    try:
        with httpx.Client(base_url=url, headers=headers, timeout=endpoint.timeout) as http:
            yield http
    except httpx.HTTPError as error:
        kind = UnreachableError if isinstance(error, httpx.ConnectError) else CallError
        raise kind(
            f'The server in "served_by" did not answer when asked for "{wanted}": {type(error).__name__}.'
        ) from None


def _once(what: tuple[Any, ...], endpoint: Endpoint, check: Callable[[httpx.Client], None]) -> None:
    with _proving:
        if what not in _proven:
            with _client(endpoint, what[1]) as http:
                check(http)
            _proven.add(what)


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
    if answer.status_code == httpx.codes.UNAUTHORIZED:
        raise AccessError("The server refused the agent's api_key. It must be the one in its --api-key.")
    # Several processes may have found it missing at once.
    if answer.is_error and "already" not in answer.text:
        rank = json.loads((folder / _CONFIG).read_bytes())["r"]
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
