"""The trainer interface, and `train`."""
