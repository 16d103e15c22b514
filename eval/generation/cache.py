"""The key-value cache. A row rolls back by starting its next window earlier: what lies beyond is never read."""

from collections import defaultdict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_ext.model.attention import Geometry
from megatron_ext.model.config import Shape


class Window:
    """`width` neighbouring positions in each row, from the row's own start. Those before 0 stand for 0."""

    def __init__(self, starts: list[int], width: int, device: torch.device) -> None:
        self.starts, self.width, self.stop = starts, width, max(starts) + width
        self.index: tuple[slice | Tensor, slice | Tensor] = slice(None), slice(starts[0], self.stop)
        self.positions = None
        if min(starts) < max(0, *starts):
            columns = torch.tensor(starts, device=device)[:, None] + torch.arange(width, device=device)
            self.positions = columns.clamp_(min=0)
            self.index = torch.arange(len(starts), device=device)[:, None], self.positions


class Cache:
    def __init__(self, config: Shape, rows: int, capacity: int, like: Tensor) -> None:
        table = Geometry.of(torch.arange(capacity, device=like.device)[None], config)
        self.cos, self.sin = (each.expand(rows, *each.shape) for each in (table.cos, table.sin))
        self.columns = torch.arange(capacity, device=like.device)
        shape = rows, config.kv_heads, capacity, config.head_size
        # Zeros, since a masked NaN would still spoil its row.
        self.layers: dict[nn.Module, list[Tensor]] = defaultdict(lambda: [like.new_zeros(shape) for _ in range(2)])

    def geometry(self, window: Window) -> Geometry:
        """Attention with it stores the window's keys and values, and reads each row up to each position."""
        rows, width, mask = len(window.starts), window.width, None
        from_the_start = window.positions is None and window.stop == width
        if window.positions is not None:
            mask = self.columns[: window.stop] <= window.positions[:, None, :, None]
        elif width > 1 and not from_the_start:
            mask = self.columns[: window.stop] <= self.columns[window.index[1], None]

        def attend(queries: Tensor, keys: Tensor, values: Tensor, layer: nn.Module) -> Tensor:
            stored = []
            for buffer, new in zip(self.layers[layer], (keys, values), strict=True):
                buffer.transpose(1, 2)[window.index] = new.view(rows, width, *new.shape[1:])
                stored.append(buffer[:, :, : window.stop])
            heads = queries.view(rows, width, *queries.shape[1:]).transpose(1, 2)
            mixed = F.scaled_dot_product_attention(
                heads, stored[0], stored[1], mask, is_causal=from_the_start, enable_gqa=True
            )
            return mixed.transpose(1, 2)

        return Geometry(self.cos[window.index].flatten(0, 1), self.sin[window.index].flatten(0, 1), attend)
