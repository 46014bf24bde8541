"""What logged feedback says: good answers, pairs, and which runs are held out."""
