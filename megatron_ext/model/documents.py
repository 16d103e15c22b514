"""Causal attention inside each of a micro-batch's packed documents, with no T x T mask."""

from collections import Counter
from dataclasses import dataclass
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..kernels.attention import sdpa, ungrouped, varlen_attention
from .batch import Batch


def sequence_starts(batch: Batch) -> Tensor:
    """Return a mask [B, T] of where a variable-length kernel's sequences start. A run of padding is one sequence.

    FlashAttention's backward pass allocates 128 rows for each sequence, and its grid holds at most 65,535.
    """
    padding = batch.padding()
    return (batch.positions == 0) & ~(padding & F.pad(padding[:, :-1], (1, 0)))


def attention_costs(batch: Batch) -> Tensor:
    """Return how many pairs of tokens a variable-length kernel scores in each row [B]."""
    columns = torch.arange(batch.tokens.shape[1], device=batch.tokens.device)
    return (columns + 1 - (columns * sequence_starts(batch)).cummax(1).values).sum(1)


def documents_in(batch: Batch, backend: str, device: torch.device) -> "Documents":
    """Plan the attention for a batch on the host, so that it never waits for a number from the device."""
    return documents_from(batch.positions == 0 if backend == "sdpa" else sequence_starts(batch), backend, device)


def documents_from(starts: Tensor, backend: str, device: torch.device) -> "Documents":
    """Plan the attention from a mask [B, T] of the sequences' first tokens."""
    offsets = F.pad(starts.flatten().nonzero()[:, 0], (0, 1), value=starts.numel())
    lengths = offsets.diff()
    if backend != "sdpa":
        return Packed(offsets.to(device, torch.int32), int(lengths.max()), backend)
    runs = [(length, len(list(run))) for length, run in groupby(lengths.tolist())]
    by_length = sorted(Counter(lengths.tolist()).items())
    if len(runs) <= 4 * len(by_length):  # sorting copies the tokens, so it has to save many calls
        return Batched(runs)
    order = lengths.repeat_interleave(lengths).argsort(stable=True)
    return Batched(by_length, order.to(device), order.argsort().to(device))


@dataclass(frozen=True)
class Packed:
    """Attends in one call of a variable-length kernel: FlashAttention's, or PyTorch's own. All need CUDA and bf16."""

    offsets: Tensor  # [documents + 1]
    longest: int
    backend: str

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, _: nn.Module) -> Tensor:
        return varlen_attention(self.backend, queries, keys, values, self.offsets, self.longest)


@dataclass(frozen=True)
class Batched:
    """Batches neighbouring documents of one length for plain causal attention, on any device and in any precision."""

    runs: list[tuple[int, int]]  # a length, and how many documents in a row have it
    order: Tensor | None = None  # [N], which sorts the tokens by their document's length first
    inverse: Tensor | None = None

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, _: nn.Module) -> Tensor:
        if queries.is_cuda and queries.dtype == torch.float32:  # grouped, that would fall back to storing all scores
            keys, values = ungrouped(queries, keys, values)
        inputs = [each if self.order is None else each.index_select(0, self.order) for each in (queries, keys, values)]
        sizes, parts = [length * count for length, count in self.runs], []
        pieces = zip(*(each.split(sizes) for each in inputs), strict=True) if len(sizes) > 1 else [inputs]
        for (length, count), piece in zip(self.runs, pieces, strict=True):
            query, key, value = (each.unflatten(0, (count, length)).transpose(1, 2) for each in piece)
            parts.append(sdpa(query, key, value, causal=True).transpose(1, 2).flatten(0, 1))
        mixed = torch.cat(parts) if len(parts) > 1 else parts[0]
        return mixed if self.inverse is None else mixed.index_select(0, self.inverse)


Documents = Packed | Batched
