"""Optional dependencies, and the line that says how to get them."""

from importlib.util import find_spec

from mapl_flow.errors import InputError

EXTRAS = {
    "data": ("datasets", "pyarrow"),
    "train": ("torch", "transformers", "peft", "safetensors"),
    "ray": ("ray",),
    "postgres": ("psycopg",),
    "serve": ("fastapi", "uvicorn", "jinja2", "prometheus_client", "python_multipart", "opentelemetry"),
}


def missing_extra(extra: str, needed_by: str) -> InputError:
    return InputError(
        f'{needed_by} needs the "{extra}" extra. Install it with: pip install "mapl-flow[{extra}]"'
    )


def require_extra(extra: str, needed_by: str, *also: str) -> None:
    """`also` are modules that the extra installs, and that most of its uses can do without."""
    if any(find_spec(module) is None for module in (*EXTRAS[extra], *also)):
        raise missing_extra(extra, needed_by)
