"""Logs in, and data sets out: one file for each format."""
