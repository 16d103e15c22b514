"""Computes the testbeds' metrics. Checkers use the rules and the prompt, never a generator's own answer."""
