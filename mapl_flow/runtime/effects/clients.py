"""Mail, messages and calls that go over a client's own socket."""

import re
import sys
from itertools import takewhile
from typing import Any

from mapl_flow.core.process.own_code import is_users_module
from mapl_flow.runtime.effects import databases, native
from mapl_flow.runtime.effects.callers import (
    MODEL_CLIENTS,
    always,
    guarding,
    is_called_by_app,
    judge,
    libraries_frames,
    module_of,
)
from mapl_flow.runtime.run_threads import TRACERS
from mapl_flow.runtime.wrapping import Method

_MAIL = "send a mail"
EVENTS = dict.fromkeys(("smtplib.connect", "smtplib.send"), lambda *_: judge(_MAIL))

# gRPC has no GET, but its methods' names follow a convention.
_GRPC_READ = re.compile(
    r"(Batch|Run|Stream|Streaming|Hybrid|Server|Model|Collection)?(Get|List|Search|Query|Read|Describe|Count"
    r"|Check|Fetch|Find|Lookup|Scroll|Recommend|Watch|Has|Exists|Show|Aggregat|Health|Connect|Reflection"
    r"|Predict|Infer|Embed|Generate(Content|Text))"
)
_FTP_WRITE = re.compile(r"(STO[RU]|APPE|DELE|RMD|RNTO)\b", re.IGNORECASE)


def _call_by_grpc(original: Method, call: Any, /, *arguments: Any, **options: Any) -> Any:
    if guarding():
        name = getattr(call, "_method", b"").decode().rpartition("/")[2]
        if not _GRPC_READ.match(name):
            judge(f'call "{name}" by gRPC')
    return original(call, *arguments, **options)


def _command_by_ftp(original: Method, client: Any, line: str) -> Any:
    if _FTP_WRITE.match(line):
        judge("change a file by FTP")
    return original(client, line)


def _send_raw(original: Method, /, *arguments: Any, **options: Any) -> Any:
    if guarding() and (is_called_by_app(("socket", "ssl")) or _is_by_unknown_client()):
        judge("write to a socket")
    return original(*arguments, **options)


def _is_by_unknown_client() -> bool:
    """Nothing tells its reads from its writes, as with a POST."""
    # Whatever runs an event loop has no part in what its callbacks do, such as a TLS handshake.
    frames = list(takewhile(lambda frame: module_of(frame) != "asyncio.events", libraries_frames()))
    packages = {module_of(frame).partition(".")[0] for frame in frames}
    wakes_a_loop = any(frame.f_code.co_name == "_write_to_self" for frame in frames)
    return bool(packages - _PLUMBING) and not (wakes_a_loop or packages & _KNOWN)


def is_unknown_library(module: str) -> bool:
    """Whether nothing here knows what it does."""
    package = module.partition(".")[0]
    is_known = package in _PLUMBING or package in _KNOWN or package in _EXCUSED
    return not (is_known or package.startswith(("lang", "mapl_")) or is_users_module(module))


def _send_by_zmq(original: Method, /, *arguments: Any, **options: Any) -> Any:
    """A notebook prints through it."""
    if guarding() and is_called_by_app(("zmq",)):
        judge("write to a socket")
    return original(*arguments, **options)


_PUBLISH, _WEB_SOCKET = always("publish a message"), always("send over a WebSocket", MODEL_CLIENTS)

WRAPPERS: dict[str, Method] = {
    "socket ssl: socket SSLSocket: send sendall sendto": _send_raw,
    "asyncio.streams: StreamWriter: write writelines": _send_raw,
    "zmq: Socket: send send_multipart": _send_by_zmq,
    "aiosmtplib: SMTP: connect sendmail": always(_MAIL),
    "ftplib: FTP: putcmd": _command_by_ftp,
    "grpc._channel: _UnaryUnaryMultiCallable _UnaryStreamMultiCallable _StreamUnaryMultiCallable"
    " _StreamStreamMultiCallable: __call__ with_call future": _call_by_grpc,
    "grpc.aio._channel: UnaryUnaryMultiCallable UnaryStreamMultiCallable StreamUnaryMultiCallable"
    " StreamStreamMultiCallable: __call__": _call_by_grpc,
    "websockets.sync.connection websockets.asyncio.connection: Connection: send": _WEB_SOCKET,
    "websocket: WebSocket: send": _WEB_SOCKET,
    "aiohttp: ClientWebSocketResponse: send_str send_bytes": _WEB_SOCKET,
    "starlette.websockets: WebSocket: send": _WEB_SOCKET,
    "pika.channel aiormq.channel: Channel: basic_publish": _PUBLISH,
    "kombu.messaging: Producer: publish": _PUBLISH,
    "kafka aiokafka: KafkaProducer AIOKafkaProducer: send": _PUBLISH,
    "confluent_kafka.cimpl: Producer: produce": _PUBLISH,
    "nats.aio.client paho.mqtt.client: Client: publish request": _PUBLISH,
    "google.cloud.pubsub_v1: PublisherClient: publish": _PUBLISH,
}

_PLUMBING = {*sys.stdlib_module_names, "mapl_flow", "langchain_core", "langgraph"}


def _packages_in(*keys: str) -> set[str]:
    return {name.partition(".")[0] for key in keys for name in key.partition(":")[0].split()}


# The clients whose writes are judged at a higher level, and those that look up names, log, count or debug.
_KNOWN = (_packages_in(*WRAPPERS, *databases.WRAPPERS) - _PLUMBING) | {
    *("http", "httpx", "httpx2", "httpcore", "httpcore2", "urllib3", "requests", "smtplib", "ftplib", "amqp"),
    *("dns", "logging", "loguru", "structlog", "statsd", "datadog", "ray", "psycopg_pool"),
    *("debugpy", "_pydevd_bundle", "_pydev_bundle"),
}
# With those that write only files, or to a screen.
_EXCUSED = _packages_in(
    *TRACERS, *MODEL_CLIENTS, *native.WRAPPERS, "numpy pandas tqdm rich ipykernel IPython"
)
