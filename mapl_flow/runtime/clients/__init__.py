"""Calls that LangChain's callbacks cannot answer or do not see: providers' clients, and lookups."""

from mapl_flow.runtime.clients import chat_models, indexes, litellm_calls, sdk_calls
from mapl_flow.runtime.late_imports import watch_once_imported
from mapl_flow.runtime.run_streams import watch_stream_managers


def watch_clients() -> None:
    """Outside a recorded run and a cap, the wrappers only pass each call on."""
    watch_once_imported(
        {
            "openai._base_client": sdk_calls.watch,
            "anthropic._base_client": sdk_calls.watch,
            "openai.lib.streaming.chat._completions": watch_stream_managers,
            "openai.lib.streaming.responses._responses": watch_stream_managers,
            "anthropic.lib.streaming._messages": watch_stream_managers,
            "anthropic.lib.streaming._beta_messages": watch_stream_managers,
            "litellm.main": litellm_calls.watch,
            "litellm.router_rust.core": litellm_calls.watch_router,
            "langchain_core.language_models.chat_models": chat_models.watch,
            "langchain_core.retrievers": indexes.watch_retrievers,
            "langchain_core.vectorstores.base": indexes.watch_vector_stores,
            "langchain_core.embeddings.embeddings": indexes.watch_embeddings,
        }
    )
