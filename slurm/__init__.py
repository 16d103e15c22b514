"""The place for Slurm submission code, installed as `megatron_ext.slurm`. It is empty in this release."""
