"""Skipping bad updates."""
