"""Forgetting and drift while fine-tuning."""
