"""The place for evaluation code, installed as `megatron_ext.eval`. It is empty in this release."""
