"""Team files, and their schema."""
