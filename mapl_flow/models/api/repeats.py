"""Most of a call through litellm is spent on working out a request like the last one, and on its logs.

So for OpenAI and vLLM, litellm makes the first request of each kind. If it left the prompt as it was, later
prompts are put into that request. A reply that is anything but ordinary is still handed to litellm to read.
"""

import json
import logging
import os
import re
from collections import deque
from collections.abc import Awaitable, Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from operator import is_
from types import FunctionType
from typing import Any

import httpx

from mapl_flow.core.costs import quiet_litellm
from mapl_flow.core.messages import LONGEST_ID
from mapl_flow.models.api.replies import cost_in

# The arguments that only shape a request. Any other may make litellm do something at each call.
_PLAIN = frozenset(
    "model api_base api_key timeout max_retries extra_headers extra_body temperature top_p top_k stop seed "  # noqa: SIM905
    "max_tokens max_completion_tokens frequency_penalty presence_penalty logit_bias user reasoning_effort "
    "verbosity response_format tools tool_choice parallel_tool_calls drop_params logprobs".split()
)
# The arguments that differ between calls of one kind.
_OWN = ("messages", "seed")
# An app that sets any of these on litellm expects it to see each call.
_HOOKS = (
    *("callbacks", "input_callback", "success_callback", "failure_callback", "_async_input_callback"),
    *("_async_success_callback", "_async_failure_callback", "pre_call_rules", "post_call_rules", "cache"),
    *("api_base", "api_key", "openai_key", "organization", "headers", "proxy_auth", "secret_manager_client"),
    *("aclient_session", "network_mock", "model_alias_map", "model_fallbacks", "max_budget", "modify_params"),
    *("custom_provider_map", "enable_json_schema_validation", "route_all_chat_openai_to_responses"),
)
_VARIABLES = re.compile("OPENAI|LITELLM|HOSTED_VLLM")
# litellm reads its replies as it does OpenAI's, with another client.
_VLLM = "hosted_vllm"
_MOST_KINDS = 256

_Send = Callable[[httpx.Request], Awaitable[httpx.Response]]


@dataclass(frozen=True)
class _Request:
    url: httpx.URL
    headers: httpx.Headers
    extensions: dict[str, Any]
    body: dict[str, Any]

    def of(self, arguments: Mapping[str, Any]) -> httpx.Request:
        body = {**self.body, **{key: arguments[key] for key in _OWN if key in arguments}}
        return httpx.Request("POST", self.url, headers=self.headers, json=body, extensions=self.extensions)


# None for a kind of call that only litellm can make.
_known: dict[Hashable, _Request | None] = {}
# litellm is slow to find that it has no price for a model. Its list's length shows that an app has added one.
_unpriced: deque[Hashable] = deque(maxlen=_MOST_KINDS)
_last: tuple[list[Any], dict[str, str | None], object] = [], {}, None


async def acompletion(arguments: Mapping[str, Any]) -> Any:
    """What `litellm.acompletion` gives or raises, with no stream."""
    kind = _kind_of(arguments)
    if kind and kind not in _known:
        return await _first(kind, arguments)
    if not (known := _known.get(kind)):
        return await quiet_litellm().acompletion(**arguments)
    outcome: httpx.Response | Exception
    try:
        outcome = await _send(known.of(arguments))
        with suppress(Exception):
            return _read(outcome, arguments)
    except Exception as error:
        outcome = error

    unread = [outcome]

    async def again(request: httpx.Request) -> httpx.Response:
        # litellm may go on to ask anew, as it does without a setting that it has been told to drop.
        if not unread:
            return await _send(request)
        if isinstance(had := unread.pop(), Exception):
            raise had
        return had

    return await _through(again, arguments)


def _surroundings() -> object:
    """The same object until the environment or a setting of litellm changes. Then all is learned anew."""
    global _last
    litellm = quiet_litellm()
    own = [*vars(litellm.OpenAIConfig).values(), *vars(litellm).values()]
    variables = {name: os.getenv(name) for name in os.environ if _VARIABLES.search(name)}
    own_before, variables_before, mark = _last
    # litellm adds names as it loads its parts, which is no change.
    if not mark or variables != variables_before or not all(map(is_, own, own_before)):
        mark = object()
        _known.clear()
        _unpriced.clear()
    _last = own, variables, mark
    return mark


def _kind_of(arguments: Mapping[str, Any]) -> Hashable:
    litellm, messages = quiet_litellm(), arguments["messages"]
    others = {key: key in _OWN or value for key, value in arguments.items() if key != "messages"}
    # Tracing libraries put a function of their own in its place.
    home = litellm.acompletion.__globals__["__name__"] if type(litellm.acompletion) is FunctionType else ""
    is_traced = not home.startswith("litellm.") or "request" in vars(litellm.main.openai.AsyncOpenAI)
    is_traced |= logging.getLogger("LiteLLM").level == logging.DEBUG
    # litellm lists "cache" as a callback after a call to Gemini, though it has no cache.
    is_hooked = any(one and one != ["cache"] for one in map(vars(litellm).get, _HOOKS))
    if is_traced or is_hooked or others.keys() - _PLAIN:
        return None
    ids = (made.get("id") for one in messages for made in one.get("tool_calls") or ())
    is_rewritten = any(type(one) is not str or len(one) > LONGEST_ID or "__thought__" in one for one in ids)
    if is_rewritten or any(type(one.get("content")) is not str for one in messages):
        return None
    shapes = [(one["role"], bool(one["content"]), *one, *map(type, one.values())) for one in messages]
    with suppress(TypeError, ValueError):
        return json.dumps(others), frozenset(pairwise([None, *shapes, None])), _surroundings()
    return None


async def _first(kind: Hashable, arguments: Mapping[str, Any]) -> Any:
    litellm = quiet_litellm()
    reach = {key: arguments[key] for key in ("model", "api_base", "api_key")}
    _, provider, key, _ = litellm.get_llm_provider(**reach)
    if len(_known) >= _MOST_KINDS:
        del _known[next(iter(_known))]
    own_key = reach["api_key"] or os.getenv("OPENAI_API_KEY")
    is_openai = provider == "openai" and own_key and key in (None, own_key)
    if not (is_openai or _provider(arguments) == _VLLM):
        _known[kind] = None
        return await litellm.acompletion(**arguments)
    seen: list[tuple[httpx.Request, httpx.Response]] = []

    async def watch(request: httpx.Request) -> httpx.Response:
        seen.append((request, await _send(request)))
        return seen[-1][1]

    # litellm may edit the prompt in place.
    prompt = json.loads(json.dumps(arguments["messages"]))
    response = await _through(watch, arguments)
    _known[kind] = None
    with suppress(Exception):
        ((request, answer),) = seen
        body, costs = json.loads(request.content), map(cost_in, (response, _read(answer, arguments)))
        is_as_given = (body.pop("messages"), body.pop("seed", None)) == (prompt, arguments.get("seed"))
        if is_as_given and len(set(costs)) == 1:
            del request.headers["content-length"]
            _known[kind] = _Request(request.url, request.headers, dict(request.extensions), body)
    return response


def _provider(arguments: Mapping[str, Any]) -> str:
    return _VLLM if arguments["model"].startswith(f"{_VLLM}/") else "openai"


async def _through(send: _Send, arguments: Mapping[str, Any]) -> Any:
    litellm = quiet_litellm()
    base = arguments["api_base"] or os.getenv("OPENAI_BASE_URL") or os.getenv("OPENAI_API_BASE")
    transport = httpx.MockTransport(send)  # type: ignore[arg-type]
    if _provider(arguments) == _VLLM:
        client = litellm.llms.custom_httpx.http_handler.AsyncHTTPHandler(transport=transport)
    else:
        http: Any = httpx.AsyncClient(transport=transport)
        client = litellm.main.openai.AsyncOpenAI(
            api_key=arguments["api_key"], base_url=base, http_client=http, max_retries=0
        )
    return await litellm.acompletion(**arguments, client=client)


async def _send(request: httpx.Request) -> httpx.Response:
    """litellm's client follows its settings for certificates and proxies."""
    shared = quiet_litellm().llms.custom_httpx.http_handler.get_async_httpx_client("openai")
    return await shared.client.send(request)  # type: ignore[no-any-return]


def _read(answer: httpx.Response, arguments: Mapping[str, Any]) -> Any:
    litellm, model = quiet_litellm(), arguments["model"]
    response = litellm.utils.convert_to_model_response_object(
        answer.raise_for_status().json(), litellm.ModelResponse(), _response_headers=dict(answer.headers)
    )
    if (names := (model, response.model, len(litellm.model_cost))) in _unpriced:
        return response
    try:
        cost = litellm.completion_cost(
            response, model, custom_llm_provider=_provider(arguments), call_type="acompletion"
        )
        response._hidden_params["response_cost"] = cost  # noqa: SLF001
    except Exception:
        if not any(name in litellm.model_cost for name in (model, model.partition("/")[2], response.model)):
            _unpriced.append(names)
    return response
