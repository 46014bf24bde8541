"""Routers: their logged choices, the one that is learned from those, and what a router is worth."""
