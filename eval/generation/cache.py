"""Implements the KV cache. A row rolls back by starting its next window earlier; later entries are never read."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from megatron_ext.config.model import TransformerConfig
from megatron_ext.kernels.attention import cached_attention, sdpa
from megatron_ext.model.attention import AttentionContext


class Window:
    """A window is `width` consecutive positions from each row's own start. Negative positions are clamped to 0."""

    def __init__(self, starts: list[int], width: int, device: torch.device) -> None:
        self.starts, self.width, self.stop = starts, width, max(starts) + width
        self.index: tuple[slice | Tensor, slice | Tensor] = slice(None), slice(starts[0], self.stop)
        self.positions = None
        if min(starts) < max(0, *starts):
            columns = torch.tensor(starts, device=device)[:, None] + torch.arange(width, device=device)
            self.positions = columns.clamp_(min=0)
            self.index = torch.arange(len(starts), device=device)[:, None], self.positions


class Cache:
    def __init__(
        self, config: TransformerConfig, rows: int, capacity: int, like: Tensor, backend: str = "sdpa"
    ) -> None:
        self.backend = backend
        table = AttentionContext.of(torch.arange(capacity, device=like.device)[None], config)
        self.cos, self.sin = (each.expand(rows, *each.shape) for each in (table.cos, table.sin))
        self.columns = torch.arange(capacity, device=like.device)
        heads, size = config.kv_heads, config.head_size

        def allocate() -> Tensor:
            """Return zeros [rows, capacity, heads, size] in the kernel's layout. A masked NaN would spoil its row."""
            if backend == "sdpa":
                return like.new_zeros(rows, heads, capacity, size).transpose(1, 2)
            return like.new_zeros(rows, capacity, heads, size)

        self.layers: dict[nn.Module, list[Tensor]] = defaultdict(lambda: [allocate(), allocate()])

    def attention_context(self, window: Window) -> AttentionContext:
        """Return a context whose attention caches the window's keys and values, and reads each row causally."""
        rows, width, mask, lengths = len(window.starts), window.width, None, None
        from_the_start = window.positions is None and window.stop == width
        if self.backend != "sdpa" and min(window.starts) >= 0:  # only a mask can clamp negative positions to 0
            lengths = self.columns.new_tensor(window.starts, dtype=torch.int32) + width
        elif window.positions is not None:
            mask = self.columns[: window.stop] <= window.positions[:, None, :, None]
        elif width > 1 and not from_the_start:
            mask = self.columns[: window.stop] <= self.columns[window.index[1], None]

        def attend(queries: Tensor, keys: Tensor, values: Tensor, layer: nn.Module) -> Tensor:
            queries, stored = queries.view(rows, width, *queries.shape[1:]), self.layers[layer]
            for buffer, new in zip(stored, (keys, values), strict=True):
                buffer[window.index] = new.view(rows, width, *new.shape[1:])
            if lengths is not None:
                return cached_attention(self.backend, queries, stored[0], stored[1], lengths)
            keys, values = (buffer[:, : window.stop].transpose(1, 2) for buffer in stored)
            return sdpa(queries.transpose(1, 2), keys, values, mask, causal=from_the_start).transpose(1, 2)

        return AttentionContext(self.cos[window.index].flatten(0, 1), self.sin[window.index].flatten(0, 1), attend)
