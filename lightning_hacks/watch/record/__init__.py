"""Fill a recording from a running step."""
