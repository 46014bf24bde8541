"""Tasks from files, data sets and logs."""
