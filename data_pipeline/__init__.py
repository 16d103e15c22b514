"""Trains tokenizers, packs text into MDS shards, and loads batches from those shards."""
