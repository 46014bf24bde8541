"""A job's runs on the workers of a Ray cluster."""
