"""The records, the errors, and help with text and processes."""
