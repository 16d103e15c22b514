"""Measures what a run's states hold."""
