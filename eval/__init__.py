"""Benchmarks, generation and reports, installed as `megatron_ext.eval`."""
