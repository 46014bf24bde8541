"""Sampling: which rows share a batch, their cache, and each next token."""
