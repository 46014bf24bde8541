"""Log-probabilities of given tokens, from packed sequences."""
