"""Turns shards into each step's rows."""
