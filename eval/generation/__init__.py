"""Generates text with a KV cache and lossless self-speculative decoding. docs/generation.md is the guide."""

from .decoder import Completion, Decoder, Request

__all__ = ["Completion", "Decoder", "Request"]
