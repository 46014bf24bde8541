"""The forms in which providers are asked and answer, as plain JSON."""
