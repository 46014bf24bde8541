"""MAPL: preference learning in rounds."""
