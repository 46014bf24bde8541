"""Users' text: reading it from files, and keeping secrets and escape codes out of it."""
