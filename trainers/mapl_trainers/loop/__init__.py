"""The one training loop, and the weights that it trains."""
