"""Findings, the record of a run and its file, and the catalogue of rules. Nothing here imports torch."""
