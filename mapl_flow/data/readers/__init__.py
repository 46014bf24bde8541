"""Users' files as rows: a module for each kind of file."""
