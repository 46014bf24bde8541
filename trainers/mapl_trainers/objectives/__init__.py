"""What several algorithms optimize, and the groups and pairs that it takes."""
