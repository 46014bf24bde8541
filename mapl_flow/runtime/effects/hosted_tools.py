"""Tools that a provider runs within a model's call, and that reach beyond it. A request shows them."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from langchain_core.language_models import BaseChatModel

from mapl_flow.runtime.job_scope import job_of, sandbox_of
from mapl_flow.runtime.scopes import enclosing, teams_of
from mapl_flow.runtime.wrapping import Method


def judge_hosted_tools(request: Any) -> None:
    """Returns only if the request may be sent. It is a client's arguments, or JSON as text or bytes."""
    if not (sandbox := sandbox_of()):
        return
    if isinstance(request, str | bytes):
        with suppress(ValueError):
            request = json.loads(request)
    for name in _names(request):
        sandbox.for_hosted_tool(name, teams_of())


def without_hosted_tools(options: Mapping[str, Any]) -> dict[str, Any]:
    """A client's arguments, for asking its model something else, outside any run."""
    return {
        key: without_hosted_tools(value) if key == "extra_body" and isinstance(value, Mapping) else value
        for key, value in options.items()
        if key not in ("tools", "mcp_servers", "container")
    }


def bare_model(model: BaseChatModel) -> BaseChatModel:
    """A copy of an app's model, for the same use. Its provider's tools may be among its own fields."""
    fields = vars(model)
    cleared = {key: None for key in ("mcp_servers", "container", "reuse_last_container") if fields.get(key)}
    inner = {
        key: without_hosted_tools(fields[key]) for key in ("model_kwargs", "extra_body") if fields.get(key)
    }
    return model.model_copy(update=cleared | inner)


def _names(request: Any) -> Iterator[str]:
    """An MCP server goes by its own name, and a container by its tool's type."""
    if not isinstance(request, Mapping):
        return
    # An item of the input may add tools, and so may a part of a WebSocket's event.
    parts = [request, *_listed(request, "input"), *map(request.get, ("session", "response", "setup"))]
    tools = [tool for part in parts for tool in _listed(part, "tools")]
    # Anthropic's and Gemini's, and those of OpenAI's form.
    servers = [
        *(
            one
            for at in (request, *tools)
            for key in ("mcp_servers", "mcpServers")
            for one in _listed(at, key)
        ),
        *(tool for tool in tools if tool.get("type") in ("mcp", "mcp_server")),
    ]
    yield from (str(one.get("server_label") or one.get("name") or "mcp") for one in servers)
    for tool in tools:
        container = tool.get("container") or tool.get("environment")
        if tool.get("type") in ("code_interpreter", "shell") and _is_open(container):
            yield tool["type"]
    # Anthropic's is given beside the tools.
    if "messages" in request and _is_open(request.get("container")):
        yield "code_execution"


def _is_open(container: Any) -> bool:
    """One that was made before this run may have a network, or a live user's files."""
    if isinstance(container, Mapping):
        if (container.get("network_policy") or {}).get("type") == "allowlist":
            return True
        container = container.get("container_id") or container.get("id")
    if not container:
        return False
    job, around = job_of(), enclosing()
    calls = job.recorder.calls_around(around.parent_run_id) if job and around else ()
    return not any(c.kind == "model" and not c.answered_by and repr(container) in str(c.raw) for c in calls)


def _listed(owner: Any, key: str) -> list[Mapping[str, Any]]:
    found = owner.get(key) if isinstance(owner, Mapping) else None
    return [one for one in found if isinstance(one, Mapping)] if isinstance(found, list | tuple) else []


def _send(original: Method, sender: Any, /, *arguments: Any, **options: Any) -> Any:
    for given in arguments:
        judge_hosted_tools(given)
    return original(sender, *arguments, **options)


# The ways to a provider on which no HTTP client is handed the whole request.
WRAPPERS: dict[str, Method] = {
    "http.client: HTTPConnection: send": _send,
    "websockets.sync.connection websockets.asyncio.connection: Connection: send": _send,
}
