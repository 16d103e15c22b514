"""This package runs benchmarks, generates text and writes reports. It is installed as `megatron_ext.eval`."""
