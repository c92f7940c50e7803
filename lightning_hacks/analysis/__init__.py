"""What to look at and what to try next."""
