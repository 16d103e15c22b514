"""One rank's pipeline stage, its sharded optimizer, and all that touches DeepSpeed."""
