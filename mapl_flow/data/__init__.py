"""Tasks and logs in, data sets out, and which answers are good."""
