"""Turns text into packed shards."""
