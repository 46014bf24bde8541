"""Learned routers: logged decisions, and the reward predictor."""
