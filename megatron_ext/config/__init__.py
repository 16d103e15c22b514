"""Defines a recipe's keys, and builds a recipe from files and overrides."""
