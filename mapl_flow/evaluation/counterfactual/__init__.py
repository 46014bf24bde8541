"""Replay, and the credit that it gives each agent."""
