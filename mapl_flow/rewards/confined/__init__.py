"""The programs that run inside a `Sandbox`, and how one starts.

There, this is the top-level package `confined` and mapl_flow is out of reach, so imports are relative.
"""

import json
import os
import resource
import signal
import sys
from contextlib import suppress
from importlib import import_module
from typing import Any


class Channel:
    """Lines of JSON to and from the parent. What the program prints goes elsewhere."""

    def __init__(self) -> None:
        self._in, self._out = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)

    def send(self, message: Any) -> None:
        self._out.write(json.dumps(message) + "\n")
        self._out.flush()

    def receive(self) -> Any:
        if not (line := self._in.readline()):
            os._exit(0)
        return json.loads(line)


def start(program: str, settings: str) -> None:
    limits = json.loads(settings)
    os.environ.clear()
    channel = Channel()
    # The folder above this one holds the rewards, whose names are not meant for the top level.
    sys.path[-1:] = limits["path"]
    serve = import_module(f".{program}", __name__).serve
    _limit(resource.RLIMIT_CORE, 0)
    _limit(resource.RLIMIT_NPROC, 0)
    _limit(resource.RLIMIT_NOFILE, 64)
    _limit(resource.RLIMIT_FSIZE, limits["output_bytes"])
    # Python ignores this signal, which would let a program catch the error and print on.
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    if limits["cpu_seconds"]:
        _limit(resource.RLIMIT_CPU, limits["cpu_seconds"])
    # macOS refuses a limit on memory.
    with suppress(*([ValueError, OSError] if sys.platform == "darwin" else [])):
        _limit(resource.RLIMIT_AS, limits["memory_bytes"])
    channel.send("ready")
    serve(channel)


def _limit(kind: int, most: int) -> None:
    hard = resource.getrlimit(kind)[1]
    most = most if hard == resource.RLIM_INFINITY else min(most, hard)
    resource.setrlimit(kind, (most, most))
