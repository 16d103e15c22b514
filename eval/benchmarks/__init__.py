"""Scores models with lm-evaluation-harness, and with pass@k."""
