"""A model's weights: loading them, adapters, and the memory that they take."""
