"""Runs as data sets for other tools."""
