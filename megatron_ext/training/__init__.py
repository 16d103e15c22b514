"""Runs one phase of training, from the resolved recipe to the last step."""
