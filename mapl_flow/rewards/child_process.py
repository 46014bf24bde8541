"""A child process under limits, for work that a model's answer could make endless or harmful."""

import json
import os
import selectors
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any

from mapl_flow.core.errors import AccessError, MaplFlowError

_PROGRAMS = Path(__file__).resolve().with_name("confined")
_START = "import sys; sys.path.append(sys.argv[1]); import confined; confined.start(*sys.argv[2:])"
_START_SECONDS = 120
_probing = threading.Lock()


@dataclass(frozen=True)
class Limits:
    """Processor time is the real limit, as it does not depend on how busy the machine is.

    `wait_seconds` is the clock time for which the child may keep us waiting, which catches one that sleeps.
    `output_bytes` holds for what it prints, for each file that it writes and for each reply.
    """

    cpu_seconds: int | None = 3
    wait_seconds: float = 20
    memory_bytes: int = 512 * 2**20
    output_bytes: int = 2**20


class SandboxError(MaplFlowError):
    """The child could not do its job, through no fault of the answer."""


class StoppedError(MaplFlowError):
    """The child ended, or passed a limit, before it replied."""


class Sandbox(ExitStack):
    """Runs a module of `confined`, and trades lines of JSON with it.

    It sees only the standard library and the folders in `path`. `isolate` asks for bubblewrap, which
    kills the child when the thread that made it ends.
    """

    def __init__(
        self, program: str, limits: Limits, *, isolate: bool = True, path: Sequence[str] = ()
    ) -> None:
        super().__init__()
        self._limits = limits
        settings = json.dumps({**asdict(limits), "path": list(path)})
        with ExitStack() as stack:
            folder = tempfile.TemporaryDirectory(prefix="mapl-flow-", ignore_cleanup_errors=True)
            stack.callback(_remove, folder)
            output = stack.enter_context(tempfile.TemporaryFile())
            wrapper = _wrapper(folder.name) if isolate and is_isolated() else []
            self._process = stack.enter_context(
                subprocess.Popen(
                    [*wrapper, *_python(_START), str(_PROGRAMS.parent), program, settings],
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=output,
                    cwd=folder.name,
                    env=_environment(),
                    start_new_session=True,
                )
            )
            stack.callback(self._kill)
            assert self._process.stdin and self._process.stdout
            self._to, self._from = self._process.stdin.fileno(), self._process.stdout.fileno()
            os.set_blocking(self._to, False)
            try:
                self._trade(b"", time.monotonic() + _START_SECONDS)
            except StoppedError as error:
                output.seek(0)
                said = output.read().decode(errors="replace").strip().rpartition("\n")[2]
                raise SandboxError(f"The reward's child process could not start: {said or error}") from None
            self.callback(stack.pop_all().close)
        self.seconds_left = limits.wait_seconds

    def ask(self, message: Any) -> str:
        """The child's reply, as the line that it wrote. Whether to trust it is up to the caller."""
        deadline = time.monotonic() + self.seconds_left
        reply = self._trade(json.dumps(message).encode() + b"\n", deadline)
        self.seconds_left = deadline - time.monotonic()
        return reply

    @property
    def exit_code(self) -> int | None:
        """Known after `close`. Without bubblewrap, it is minus the signal that ended the child."""
        return self._process.returncode

    def _trade(self, unsent: bytes, deadline: float) -> str:
        reply = b""
        with selectors.DefaultSelector() as selector:
            selector.register(self._from, selectors.EVENT_READ)
            if unsent:
                selector.register(self._to, selectors.EVENT_WRITE)
            while b"\n" not in reply:
                if not (ready := selector.select(deadline - time.monotonic())) or time.monotonic() > deadline:
                    raise StoppedError("It gave no reply in time.")
                if any(key.fd == self._from for key, _ in ready):
                    reply += self._read(self._limits.output_bytes - len(reply))
                    continue
                try:
                    unsent = unsent[os.write(self._to, unsent) :]
                except BrokenPipeError:
                    raise StoppedError("It ended before it was asked.") from None
                if not unsent:
                    selector.unregister(self._to)
        return reply.partition(b"\n")[0].decode(errors="replace")

    def _read(self, most: int) -> bytes:
        if most <= 0:
            raise StoppedError("Its reply was too long.")
        if not (data := os.read(self._from, most)):
            raise StoppedError("It ended before it replied.")
        return data

    def _kill(self) -> None:
        # The child has not been waited for, so its id cannot have passed to another process.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)


def is_isolated() -> bool:
    """Whether bubblewrap works here. If not, this raises unless the user has agreed to do without it."""
    with _probing:
        problem = _probe()
    if problem and os.environ.get("MAPL_FLOW_UNCONFINED_CODE") != "1":
        # Of this type, as every run would meet it: it stops a job even from within a reward of the user's.
        raise AccessError(
            f"The code reward runs generated code only within bubblewrap, which {problem}. "
            "Install it and allow user namespaces. Or, on a machine that you can throw away, set "
            "MAPL_FLOW_UNCONFINED_CODE=1 to let that code reach your files and the network."
        )
    return not problem


@cache
def _probe() -> str | None:
    """Containers and some distributions install bubblewrap, and then forbid the namespaces that it needs."""
    if not shutil.which("bwrap"):
        return "is not installed"
    with tempfile.TemporaryDirectory(prefix="mapl-flow-") as folder:
        command = [*_wrapper(folder), *_python("import json, resource")]
        try:
            trial = subprocess.run(command, env=_environment(), capture_output=True, timeout=_START_SECONDS)
        except (OSError, subprocess.TimeoutExpired) as error:
            return f"does not work here ({error})"
    said = " ".join(trial.stderr.decode(errors="replace").split())
    return f"does not work here ({said})" if trial.returncode else None


def _wrapper(folder: str) -> list[str]:
    """No network, no other process, no files but the system's libraries, Python's and a temporary folder."""
    command = [shutil.which("bwrap") or "bwrap", "--unshare-all", "--die-with-parent", "--cap-drop", "ALL"]
    command += ["--dev", "/dev", "--bind", folder, "/tmp", "--chdir", "/tmp"]
    # Not all of a prefix: a container's project, with its keys and its tests, is often in /usr/src/app.
    prefixes = ["/", "/usr", "/usr/local", sys.base_prefix, os.path.realpath(sys.base_prefix)]
    libraries = [str(Path(prefix, name)) for prefix in prefixes for name in ("lib", "lib64")]
    system = ["/etc/ld.so.cache", "/nix/store", "/usr/share/zoneinfo", f"{sys.base_prefix}/share/zoneinfo"]
    for visible in dict.fromkeys([*libraries, *system, _python("")[0], str(_PROGRAMS)]):
        command += ["--ro-bind-try", visible, visible]
    return [*command, "--remount-ro", "/dev", "--remount-ro", "/"]


def _python(source: str) -> list[str]:
    # A virtual environment's copy of Python could not find its library from inside bubblewrap.
    program = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
    return [program, "-BPSs", "-X", "utf8", "-W", "ignore", "-c", source]


def _environment() -> dict[str, str]:
    """What Python needs to start, and to order sets alike each time. The child then clears it."""
    libraries = os.environ.get("LD_LIBRARY_PATH")
    return {"PYTHONHASHSEED": "0"} | ({"LD_LIBRARY_PATH": libraries} if libraries else {})


def _remove(folder: tempfile.TemporaryDirectory[str]) -> None:
    # Folders can be nested deeper than `shutil.rmtree` can follow.
    with suppress(RecursionError):
        folder.cleanup()
