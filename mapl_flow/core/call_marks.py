"""Keys of a call's `settings` that say how it was made."""

from mapl_flow.core.records import Call

# A model that was asked through a provider's own client has that library's name here.
CLIENT = "client"
# A tool call that is a retrieval or an embedding says which.
LOOKUP, RETRIEVAL, EMBEDDING = "lookup", "retrieval", "embedding"


def is_lookup(call: Call) -> bool:
    return LOOKUP in call.settings
