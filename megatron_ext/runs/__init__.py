"""Owns a run directory: its paths, its identity and its history."""
