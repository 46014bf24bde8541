"""Calls to providers, through litellm, and to vLLM."""
