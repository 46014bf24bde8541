"""MMoA: a learned gate for a mixture of agents."""
