"""A chat template as text: what it can write, how an answer is written in it, and how one is read."""
