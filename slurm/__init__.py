"""Submits jobs to Slurm. This package is installed as `megatron_ext.slurm`."""
