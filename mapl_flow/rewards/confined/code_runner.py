"""Runs generated code: arguments in, results out. It never sees the tests, so it has no verdict to forge."""

import ast
import json
import os
import random
import sys
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any

from . import Channel
from .plain_values import decode, encode

# Root is exempt from the limit on processes, and without bubblewrap it could raise the other limits.
_FORBIDDEN = (
    *("os.fork", "os.exec", "os.spawn", "os.posix_spawn", "os.system", "os.kill", "subprocess."),
    *("_thread.start", "resource.", "ctypes."),
)


def serve(channel: Channel) -> None:
    program = channel.receive()
    random.seed(0)
    sys.addaudithook(_forbid)
    channel.send("ready")
    main = None
    while True:
        given = channel.receive()
        arguments, keywords = decode(given)
        try:
            main = main or _load(**program)
            reply = {"value": encode(main(*arguments, **keywords))}
            json.dumps(reply)
        except (MemoryError, SystemExit):
            os._exit(1)
        except Exception as error:
            reply = {"raised": next(k.__name__ for k in type(error).__mro__ if k.__module__ == "builtins")}
        # An argument that is no longer plain data stays as the test gave it.
        with suppress(TypeError, ValueError, RecursionError):
            if json.dumps(left := encode((arguments, keywords))) != json.dumps(given):
                reply["arguments"] = left
        channel.send(reply)


def _load(prelude: str, helper: str, main: str, entry_point: str) -> Callable[..., Any]:
    """Each agent's code is a module of its own, so that their other names do not collide."""
    names = _module("solution", prelude, main)
    if helper:
        names["aux"] = _module("helper", prelude, helper)["aux"]
    function: Callable[..., Any] = names[entry_point]
    return function


def _module(name: str, *sources: str) -> dict[str, Any]:
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(exit=sys.exit, quit=sys.exit)
    for statement in ast.parse("\n".join(sources)).body:
        # A line of prose may parse, as "Output: none" does, and must not spoil the functions around it.
        # Nor must `unittest.main()`, which exits.
        try:
            exec(compile(ast.Module([statement], []), name, "exec"), vars(module))
        except MemoryError:
            raise
        except (Exception, SystemExit):
            continue
    return vars(module)


def _forbid(event: str, _: Any) -> None:
    if event.startswith(_FORBIDDEN):
        os._exit(1)
