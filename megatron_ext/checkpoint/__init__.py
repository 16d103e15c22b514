"""Weights on disk: checkpoints, and Hugging Face folders in and out."""
