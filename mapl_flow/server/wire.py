"""JSON replies, and errors in OpenAI's form."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass
from datetime import datetime
from typing import Any

from pydantic import BaseModel
from starlette.responses import JSONResponse

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def to_json(value: Any) -> bytes:
    """In ASCII, since a model's text may hold a lone surrogate."""
    try:
        return json.dumps(value, separators=(",", ":"), default=_plain, allow_nan=False).encode()
    except ValueError:
        return to_json(json.loads(json.dumps(value, default=_plain), parse_constant=lambda _: None))


def _plain(item: Any) -> Any:
    if is_dataclass(item):
        return {field.name: getattr(item, field.name) for field in fields(item) if field.name[0] != "_"}
    return item.isoformat() if isinstance(item, datetime) else str(item)


class Json(JSONResponse):
    def render(self, content: Any) -> bytes:
        return to_json(content)


class Problem(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class Failure(BaseModel):
    error: Problem


@dataclass(eq=False)
class ApiError(Exception):
    status: int
    message: str
    code: str | None = None
    param: str | None = None
    headers: Mapping[str, str] | None = None

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": dict(Problem(message=self.message, type=kind, param=self.param, code=self.code))}

    def response(self) -> Json:
        return Json(self.body, self.status, self.headers)
