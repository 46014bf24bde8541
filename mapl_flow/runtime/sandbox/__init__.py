"""What a run that is not live may do, and what it gets in place of the rest."""
