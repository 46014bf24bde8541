"""How good a version, an agent or a router is, and which version goes live."""
