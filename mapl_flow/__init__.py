"""Teams of LLM agents that learn from their own runs."""

import lazy_loader

from mapl_flow.core.log_filter import OWN_LOGGERS, clean_records

# Each name is imported on first use, so that a command that only reads the store does not wait for LangGraph.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

clean_records(lambda name: name.partition(".")[0] in OWN_LOGGERS)
