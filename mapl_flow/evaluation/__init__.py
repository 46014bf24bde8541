"""How good a version or an agent is, and which version goes live."""
