"""From LangChain's callbacks to runs."""
