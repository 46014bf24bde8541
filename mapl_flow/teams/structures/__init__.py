"""What structures tell trainers and reports of themselves."""
