"""Where a model is reached, and how patiently."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Endpoint:
    model: str
    api_base: str | None = field(repr=False)
    api_key: str | None = field(repr=False)
    timeout: float
    max_retries: int
    max_concurrency: int
