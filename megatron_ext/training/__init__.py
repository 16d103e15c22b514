"""The two-stage job, from checking a recipe to the last step."""
