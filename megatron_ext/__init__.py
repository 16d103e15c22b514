"""The model, its objectives and their trainer."""
