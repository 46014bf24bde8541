"""Local models: sampling, scoring and adapters. Importing this package does not import torch."""

import threading
from typing import TYPE_CHECKING

from mapl_flow.core.process.extras import require_extra
from mapl_flow.core.records import LOCAL

if TYPE_CHECKING:
    from mapl_flow.models.engine.chat import ChatFormat
    from mapl_flow.models.engine.worker import Engine


_lock = threading.RLock()
_formats: dict[str, "ChatFormat"] = {}
_engines: dict[str, "Engine"] = {}


def chat_format(model: str) -> "ChatFormat":
    """The tokenizer and limits of a `local/` model. It needs no weights, so it also checks the name."""
    with _lock:
        if model not in _formats:
            require_extra("train", f'The model "{model}"')
            from mapl_flow.models.engine.chat import ChatFormat

            _formats[model] = ChatFormat.load(model.removeprefix(LOCAL))
        return _formats[model]


def engine_for(model: str) -> "Engine":
    """The process's one engine for a `local/` model, loaded on first use."""
    with _lock:
        if model not in _engines:
            chat = chat_format(model)
            from mapl_flow.models.engine.worker import Engine

            _engines[model] = Engine(chat)
        return _engines[model]
