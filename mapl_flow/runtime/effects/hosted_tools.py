"""Tools that a provider runs within a model's call, and that reach beyond it. A request shows them."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from mapl_flow.runtime.job_scope import sandbox_of
from mapl_flow.runtime.scopes import teams_of


def judge_hosted_tools(request: Any) -> None:
    """Returns only if the request may be sent. It is a client's arguments, or JSON as text or bytes."""
    if not (sandbox := sandbox_of()):
        return
    if isinstance(request, str | bytes):
        with suppress(ValueError):
            request = json.loads(request)
    for name in _names(request):
        sandbox.for_hosted_tool(name, teams_of())


def _names(request: Any) -> Iterator[str]:
    """An MCP server goes by its own name, and a container by its tool's type."""
    tools = _listed(request, "tools")
    # Anthropic's, Gemini's, and those of OpenAI's form.
    servers = [
        *_listed(request, "mcp_servers"),
        *(server for tool in tools for server in _listed(tool, "mcpServers")),
        *(tool for tool in tools if tool.get("type") in ("mcp", "mcp_server")),
    ]
    yield from (str(one.get("server_label") or one.get("name") or "mcp") for one in servers)
    yield from (tool["type"] for tool in tools if _has_open_container(tool))


def _has_open_container(tool: Mapping[str, Any]) -> bool:
    """One that is given by its id was made before, and may have a network, or a live user's files."""
    if tool.get("type") not in ("code_interpreter", "shell"):
        return False
    container = tool.get("container") or tool.get("environment")
    if not isinstance(container, Mapping):
        return bool(container)
    return "container_id" in container or (container.get("network_policy") or {}).get("type") == "allowlist"


def _listed(owner: Any, key: str) -> list[Mapping[str, Any]]:
    found = owner.get(key) if isinstance(owner, Mapping) else None
    return [one for one in found if isinstance(one, Mapping)] if isinstance(found, list | tuple) else []
