"""Turns the arguments of a `transformers` model into rows of packed documents."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..model.batch import NO_LABEL, Batch, ahead

IGNORED = -100


def batch_of(
    input_ids: Tensor, labels: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None, step: int
) -> Batch:
    """Build a batch from tensors [B, T]. A document starts after padding, and wherever the positions do not go on."""
    starts = torch.zeros_like(input_ids, dtype=torch.bool)
    if position_ids is not None:
        starts[:, 1:] = position_ids.diff() != 1
    if attention_mask is not None and attention_mask.ndim == 2:
        # Some collators number the documents in the mask.
        starts |= (attention_mask == 0) | F.pad(attention_mask.long().diff() != 0, (1, 0))
    columns = torch.arange(input_ids.shape[1], device=input_ids.device)
    positions = columns - (columns * starts).cummax(1).values
    scored = (positions > 0) & (labels != IGNORED)
    return Batch(input_ids, positions, ahead(torch.where(scored, labels, NO_LABEL), 1), step)


def is_packed(batch: Batch, attention_mask: Tensor | None) -> bool:
    """Say whether any row holds two documents, with nothing but their positions to keep them apart."""
    if attention_mask is not None and attention_mask.ndim > 2:
        return False
    starts = batch.positions == 0 if attention_mask is None else (batch.positions == 0) & (attention_mask != 0)
    return bool((starts.sum(1) > 1).any())
