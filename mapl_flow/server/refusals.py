"""Whatever goes wrong in a route of the API, as an error in OpenAI's form."""

import logging
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any

from fastapi import APIRouter, Request
from fastapi.exception_handlers import http_exception_handler
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic_core import from_json
from starlette.responses import Response

from mapl_flow.core.errors import InputError, MaplFlowError
from mapl_flow.server.wire import ApiError, Failure, Json
from mapl_flow.store.patience import PATIENCE, patience

logger = logging.getLogger(__name__)


def api_router() -> APIRouter:
    failure = {"model": Failure, "description": "An error in OpenAI's form."}
    return APIRouter(
        route_class=_ApiRoute, default_response_class=Json, responses={"4XX": failure, "5XX": failure}
    )


class _ApiRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def answer(request: Request) -> Response:
            try:
                if self.body_field:
                    _check_json(request.headers.get("content-type", ""), await request.body())
                with patience(PATIENCE):
                    return await handle(request)
            except RequestValidationError as error:
                raise invalid(error.errors()) from None
            except MaplFlowError as error:
                raise refusal_of(error) from None

        return answer


async def answer_stray(request: Request, error: Any) -> Response:
    """An unknown path or method under /v1 gets an error in the same form."""
    path = request.scope["path"]
    if path != "/v1" and not path.startswith("/v1/"):
        return await http_exception_handler(request, error)
    message = f"{error.detail}: {request.method} {path:.200}. The routes are listed at /openapi.json."
    return ApiError(error.status_code, message, headers=error.headers).response()


def refusal_of(error: MaplFlowError) -> ApiError:
    """For an error of the store, whose message may name its file or host."""
    if isinstance(error, InputError) and "cannot hold a store" not in str(error):
        return ApiError(400, str(error), "invalid_value")
    logger.error("%s", error)
    message = "The store cannot be used. The server's log has the cause."
    return ApiError(503, message, "store_unavailable", headers={"Retry-After": "5"})


def _check_json(kind: str, body: bytes) -> None:
    """Python's own parser takes NaN, lone surrogates and any depth, which no provider does."""
    if kind.partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "Send JSON, with the header Content-Type: application/json.", "unsupported_media")
    try:
        from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.", "invalid_json") from None


def invalid(errors: Sequence[Mapping[str, Any]]) -> ApiError:
    # Of the forms that a value may take, the one that it got furthest in says most.
    error = max(errors, key=lambda one: len(_path(one)))
    name = _path(error)
    param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in name).lstrip(".") or None
    if error["type"] == "extra_forbidden":
        return ApiError(400, f'The parameter "{param}" is unknown.', "unknown_parameter", param=param)
    if error["type"] == "missing" and param:
        return ApiError(
            400, f'The parameter "{param}" is missing.', "missing_required_parameter", param=param
        )
    rule = error["msg"].removeprefix("Value error, ").replace("Input should", "It should", 1).rstrip(".")
    what = f'The parameter "{param}"' if param else "The body"
    return ApiError(400, f"{what} is not valid. {rule}.", "invalid_value", param=param)


def _path(error: Mapping[str, Any]) -> list[str | int]:
    """Without the names that pydantic gives to the members of a union."""
    return [part for part in error["loc"][1:] if part not in ("str", "int") and "[" not in str(part)]
