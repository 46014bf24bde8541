"""SCMA's reasoner: its three roles, its chain of reasoning, and its report."""
