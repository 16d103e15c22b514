"""Puts the objectives on any `transformers` causal language model, for a training loop that is not ours."""
