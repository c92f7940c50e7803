"""Thin callbacks that say when to measure."""
