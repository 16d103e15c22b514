"""Text -> tokenizer -> packed MDS shards -> batches."""
