"""One model call: an `Agent`, on an API or on the local engine."""
