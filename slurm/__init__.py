"""Submission to Slurm, installed as `megatron_ext.slurm`."""
