"""Optional dependencies, and the line that says how to get them."""

import shlex
import shutil
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

from mapl_flow.core.errors import InputError

EXTRAS = {
    "data": ("datasets", "pyarrow"),
    "train": ("torch", "transformers", "peft", "safetensors"),
    "4bit": ("bitsandbytes",),
    "prompts": ("gepa",),
    "ray": ("ray",),
    "postgres": ("psycopg",),
    "serve": ("fastapi", "uvicorn", "jinja2", "prometheus_client", "python_multipart", "opentelemetry"),
}


def install_command(extra: str) -> str:
    """For this very environment. There the name means the installed package, and no index is asked for it."""
    install, python = f'pip install "mapl-flow[{extra}]"', shlex.quote(sys.executable)
    if not find_spec("pip"):
        return f"uv {install} --python {python}"
    on_path = shutil.which("pip")
    is_ours = on_path and Path(on_path).parent == Path(sysconfig.get_path("scripts"))
    return install if is_ours else f"{python} -m {install}"


def missing_extra(extra: str, needed_by: str) -> InputError:
    return InputError(f'{needed_by} needs the "{extra}" extra. Install it with: {install_command(extra)}')


def require_extra(extra: str, needed_by: str, *also: str) -> None:
    """`also` are modules that the extra installs, and that most of its uses can do without."""
    if any(find_spec(module) is None for module in (*EXTRAS[extra], *also)):
        raise missing_extra(extra, needed_by)
