"""A version's settings, put into an agent's calls before they are recorded, capped, replayed or sent."""
