"""CoFi-PGMA: counterfactual credit."""
