"""Benchmarks on synthetic tokens. Only a whole step needs more than torch."""
