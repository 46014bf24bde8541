"""Learned routers: logged decisions, the reward predictor, and what a router is worth."""
