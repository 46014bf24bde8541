"""What happens around a running graph: recording, the sandbox, caps and draws."""
