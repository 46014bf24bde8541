"""Which agent could have done better with what it knew: the search, its replays, and what it reports."""
