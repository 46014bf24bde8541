"""What several algorithms optimize, and where their groups and pairs come from."""
