"""Some requests need their provider itself: for its own tools, or for the turns that it stores."""

import os
from collections.abc import Mapping
from typing import Any

from mapl_flow.core.costs import quiet_litellm
from mapl_flow.core.errors import AccessError
from mapl_flow.runtime.detours import is_providers_own, model_name
from mapl_flow.runtime.revisions.revision import LIMITS, Revision

_ADDRESSES = {"openai": "https://api.openai.com", "anthropic": "https://api.anthropic.com"}
_HELD = ("previous_response_id", "conversation", "prompt", "mcp_servers")
_REASONING = ("reasoning", "reasoning_effort", "thinking", "verbosity")


def own_client_edits(
    revision: Revision, client: Any, asked: Mapping[str, Any], *, is_stored: bool
) -> dict[str, Any] | None:
    """The keys of `asked` to change, if the app's own `client` is to ask the version's model.

    The provider keeps the reply to a request that `is_stored`, and a later one may go on from that.
    """
    needs = [tool["type"] for tool in asked.get("tools") or () if is_providers_own(tool)]
    needs += [key for key in _HELD if asked.get(key)]
    if not (needs or is_stored or asked.get("logprobs") or (asked.get("n") or 1) > 1):
        return None
    if name := _name_for(revision.model, client):
        return {"model": name, **_unfit(revision, asked)}
    if needs:
        raise AccessError(
            f"{revision.version} gives an agent the model {revision.settings.model}, but its request has "
            f'"{needs[0]}", which only the provider of its own model can serve. Choose a model of that '
            "provider. If the app's client has an address, set OPENAI_BASE_URL or ANTHROPIC_BASE_URL to it."
        )
    return None


def _name_for(model: Any, client: Any) -> str | None:
    """None unless `client` leads to where the model would be asked anyway."""
    provider = next((one for one in _ADDRESSES if type(client).__module__.startswith(one)), None)
    owner, _, name = model_name(model).rpartition("/")
    owner = owner or quiet_litellm().model_cost.get(name, {}).get("litellm_provider")
    if not provider or owner != provider:
        return None
    given = (os.getenv(f"{provider.upper()}_{key}") for key in ("BASE_URL", "API_BASE"))
    addresses = (next(filter(None, (model.api_base, *given)), _ADDRESSES[provider]), str(client.base_url))
    return name if len({one.rstrip("/").removesuffix("/v1") for one in addresses}) == 1 else None


def _unfit(revision: Revision, asked: Mapping[str, Any]) -> dict[str, Any]:
    """OpenAI's reasoning models refuse a temperature, and other models refuse to reason."""
    assert revision.model
    if not (listed := quiet_litellm().model_cost.get(model_name(revision.model).rpartition("/")[2])):
        return {}
    most = listed.get("max_output_tokens")
    limits = {key: most for key in LIMITS if most and (asked.get(key) or 0) > most}
    if listed.get("supports_reasoning"):
        keys = ("temperature", "top_p") if listed["litellm_provider"] == "openai" else ()
        return limits | {key: None for key in keys if key not in revision.sampling}
    text = {key: one for key, one in (asked.get("text") or {}).items() if key not in _REASONING}
    included = [one for one in asked.get("include") or () if not one.startswith(_REASONING)]
    return {**limits, **dict.fromkeys(_REASONING), "text": text or None, "include": included or None}
