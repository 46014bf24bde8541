"""Reading a request's body, within a limit that holds however it is sent."""

import zlib

from starlette.requests import Request

from mapl_flow.server.wire import ApiError

_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}


async def read_body(request: Request, limit: int) -> bytes:
    """The limit is on the bytes that are sent, and again on those that they inflate to."""
    encoding = request.headers.get("content-encoding", "identity").strip().lower()
    if encoding not in ("identity", *_WINDOW_BITS):
        raise ApiError(415, "Send the body as it is, or as gzip or deflate.", "unsupported_encoding")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > limit:
        raise _too_large(limit)
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise _too_large(limit)
    return bytes(body) if encoding == "identity" else _inflated(bytes(body), encoding, limit)


def _inflated(body: bytes, encoding: str, limit: int) -> bytes:
    inflater = zlib.decompressobj(_WINDOW_BITS[encoding])
    try:
        plain = inflater.decompress(body, limit + 1)
    except zlib.error:
        plain = b""
    if len(plain) > limit:
        raise _too_large(limit)
    if not inflater.eof or inflater.unused_data:
        raise ApiError(400, f"The body is not one whole {encoding} stream.", "invalid_encoding")
    return plain


def _too_large(limit: int) -> ApiError:
    message = f"The body is over {limit:,} bytes. Send less, or start the server with a higher --max-body."
    return ApiError(413, message, "request_too_large")
