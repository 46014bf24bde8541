"""Trainer plugins, and the one loop that they share. Reach them by name, through `mapl_flow.train`."""
