"""Our errors that LangChain's middleware must know as its own, to shorten a prompt or not to try again."""

from langchain_core.exceptions import ContextOverflowError, ModelError

from mapl_flow.core.errors import AccessError, CallError


class TooLongError(CallError, ContextOverflowError):
    """The prompt does not fit in the model's context."""


class RefusedError(CallError, ModelError):
    """The provider finds fault with the request."""


class NoAccessError(AccessError, ModelError):
    """The model's name or key is wrong."""
