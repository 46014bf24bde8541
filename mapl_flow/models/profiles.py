"""What LangChain's middleware asks of a model: how many tokens it reads, and how many a prompt has."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from langchain_core.language_models import ModelProfile

from mapl_flow.core.costs import quiet_litellm
from mapl_flow.core.errors import InputError
from mapl_flow.core.records import LOCAL, Message
from mapl_flow.models.engine import chat_format


def profile_of(model: str) -> ModelProfile | None:
    """From a local model's own files, or the list that ships with litellm. No server is asked."""
    if model.startswith(LOCAL):
        with suppress(InputError):
            return {"max_input_tokens": chat_format(model).context}
    known = quiet_litellm().model_cost
    limits = known.get(model) or known.get(model.partition("/")[2]) or {}
    found: Any = {
        key: int(limits[key]) for key in ("max_input_tokens", "max_output_tokens") if limits.get(key)
    }
    return found or None


def estimated_tokens(messages: Sequence[Message], tools: Sequence[Mapping[str, Any]]) -> int:
    """By the tokenizer that ships with litellm. Given a model's name, it might download another."""
    functions = [tool for tool in tools if "function" in tool]
    count = quiet_litellm().token_counter
    return int(count(messages=list(messages), tools=functions or None, use_default_image_token_count=True))
