"""Who may use the server: which host names it answers to, which sites may post to it, and its token."""

import hmac
import re
import socket
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from ipaddress import IPv4Address, IPv6Address, ip_address

from starlette.requests import HTTPConnection

from mapl_flow.core.errors import InputError
from mapl_flow.server.wire import ApiError

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+?)\.?)(?::\d{1,5})?")
_SHORTEST_TOKEN = 8


@dataclass(frozen=True)
class Access:
    host: str = "127.0.0.1"
    token: str | None = field(default=None, repr=False)
    allowed_hosts: Collection[str] = ()

    def __post_init__(self) -> None:
        make = 'Make one with: python -c "import secrets; print(secrets.token_urlsafe())"'
        if self.token is None and not _is_loopback(self.host):
            raise InputError(
                f'Other machines could reach "{self.host}", so it needs a token. '
                f"Set MAPL_FLOW_TOKEN or give --token. {make}"
            )
        if self.token is not None and not re.fullmatch(rf"[!-~]{{{_SHORTEST_TOKEN},}}", self.token):
            raise InputError(f"A token is {_SHORTEST_TOKEN} or more ASCII characters, with no space. {make}")
        for name in self.allowed_hosts:
            if not _name_in(name):
                raise InputError(f'--allow-host takes a name such as agents.example.com, and not "{name}".')

    @cached_property
    def _names(self) -> set[str | None]:
        own = [] if _is_loopback(self.host) else [socket.gethostname()]
        return {_name_in(name) for name in (self.host, *own, *self.allowed_hosts)} - {None}

    def check_host(self, request: HTTPConnection) -> None:
        """Another site can point its own name at this server. It cannot do that with an address."""
        name = _name_in(request.headers.get("host", ""))
        if name and (name in self._names or _is_loopback(name) or (self.token and _address(name))):
            return
        fix = f"Start it with --allow-host {name}" if name else "Send a valid Host header"
        raise ApiError(403, f"This server does not answer to that host name. {fix}.", "host_not_allowed")

    def check_origin(self, request: HTTPConnection) -> None:
        """Browsers send one of these headers, and a page cannot change them. Other clients send neither."""
        site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
        from_host = origin and origin.lower().partition("://")[2]
        # A proxy may have rewritten Host.
        proxied = site and from_host and _name_in(from_host) in self._names
        same = origin is None or from_host == request.headers["host"].lower() or proxied
        if site not in (None, "same-origin", "none") or not same:
            raise ApiError(403, "A page of another site cannot use this server.", "origin_not_allowed")

    def admits(self, request: HTTPConnection) -> bool:
        if self.token is None:
            return True
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        name, value = self.cookie
        return (scheme.lower() == "bearer" and self.is_token(given)) or _same(
            request.cookies.get(name, ""), value
        )

    def is_token(self, given: str) -> bool:
        return self.token is not None and _same(given.strip(), self.token)

    @cached_property
    def cookie(self) -> tuple[str, str]:
        """Its name and value. Browsers share cookies among ports, so servers' names for theirs differ."""
        name, value = (hmac.digest(str(self.token).encode(), p, "sha256").hex() for p in (b"name", b"value"))
        return f"mapl_flow_{name[:4]}", value


def _same(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), secret.encode())


def _name_in(host: str) -> str | None:
    match = _HOST.fullmatch(host.lower())
    return (match[1] or match[2]) if match else None


def _address(name: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(name)
    except ValueError:
        return None


def _is_loopback(name: str) -> bool:
    return name == "localhost" or bool((address := _address(name)) and address.is_loopback)
