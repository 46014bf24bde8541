"""Many runs at once, here or on Ray."""
