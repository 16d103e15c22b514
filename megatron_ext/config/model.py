"""Defines the shape of a Llama, and the options that change its speed but not what it computes."""

from typing import Literal

from pydantic import Field

from .section import Few, Positive, Section, Size, Width


class RopeScaling(Section):
    """Configures Llama 3.1's scaling of the low RoPE frequencies."""

    factor: Positive
    low_freq_factor: Positive
    high_freq_factor: Positive
    original_max_position_embeddings: Size


class TransformerConfig(Section):
    dim: Width
    layers: Few
    heads: Few
    kv_heads: Few = Field(default_factory=lambda given: given.get("heads", 1))
    ffn_dim: Width = Field(default_factory=lambda given: -(-8 * given.get("dim", 1) // (3 * 64)) * 64)
    head_dim: Width | None = None  # by default dim / heads
    tie_embeddings: bool = False
    rope_theta: Positive = 500_000.0
    rope_scaling: RopeScaling | None = None
    norm_eps: Positive = 1e-5

    @property
    def head_size(self) -> int:
        return self.head_dim or self.dim // self.heads

    @property
    def layer_products(self) -> int:
        """Return the multiply-adds of one layer's weight matmuls for one token."""
        return self.dim * (2 * (self.heads + self.kv_heads) * self.head_size + 3 * self.ffn_dim)

    def sized(self, vocab_size: int) -> "LlamaConfig":
        return LlamaConfig(**self.model_dump(include=set(TransformerConfig.model_fields)), vocab_size=vocab_size)


class LlamaConfig(TransformerConfig):
    vocab_size: Size


class PerformanceConfig(Section):
    attention: Literal["auto", "flash", "flash2", "flash3", "flash4", "varlen", "sdpa"] = "auto"
    losses: Literal["auto", "triton", "torch"] = "auto"
    chunk_tokens: Size | None = None
    optimizer: Literal["torch", "apex"] = "torch"
    recompute: Literal["none", "selective", "layer"] = "none"
    compile: bool = False
    peak_tflops: Positive | None = None
    profile_steps: list[Size] = []


Precision = Literal["bf16", "fp8", "fp32"]
