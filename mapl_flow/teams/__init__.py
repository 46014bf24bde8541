"""A graph with its agents and reward, at a version, and its file."""
