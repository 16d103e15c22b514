"""A Llama 3 that can be cut into tensor shards and pipeline slices. It does not need DeepSpeed."""
