"""Decides what is to be trained: teacher and student, branches, studies, and their data."""
