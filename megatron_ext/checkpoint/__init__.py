"""Saves and loads checkpoints, and imports and exports Hugging Face models."""
