"""Computations that autograd would do too slowly, or in too much memory."""
