"""Combines causality, padding, prefixes and a caller's mask into one mask for each run of sequences."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from parallel_core.errors import InputError
from parallel_core.transformer.sequences import Run, Sequences


def allowed(
    sequences: Sequences, tokens: Sequence[int], causal: bool, device: torch.device
) -> list[Tensor | None]:
    """For each run, who may attend to whom, broadcastable to `[count, 1, length, length]`.

    `None` means that the layer's own causal flag says it all, which lets attention take its fastest kernel.
    """
    runs = sequences.runs(tokens)
    if sequences.prefix_lengths is not None and not causal:
        raise InputError("prefix_lengths opens part of a causal mask, but this attention is not causal.")
    if sequences.padding_mask is None and sequences.prefix_lengths is None and sequences.mask is None:
        return [None] * len(runs)
    masks = []
    for run in runs:
        index = torch.arange(run.length, device=device)
        masks.append((index <= index[:, None] if causal else index[None] >= 0)[None, None])
    if sequences.prefix_lengths is not None:
        lengths = sequences.per_sequence("prefix_lengths", sequences.prefix_lengths.to(device), runs)
        masks = [
            mask | (torch.arange(run.length, device=device) < prefix[:, None, None, None])
            for mask, run, prefix in zip(masks, runs, lengths, strict=True)
        ]
    if sequences.padding_mask is not None:
        real = sequences.per_token("padding_mask", sequences.padding_mask.to(device) != 0, tokens)
        masks = [
            mask & keys[:, None, None]
            for mask, keys in zip(masks, sequences.batches(real, runs), strict=True)
        ]
    return list(masks)


def local_heads_of(mask: Tensor, runs: list[Run], heads: int, local: range) -> Tensor:
    """A caller's mask with four dimensions, and only this rank's heads."""
    if len(runs) != 1:
        raise InputError("A dense mask needs sequences of one length. Drop it, or pad in place of packing.")
    whole = (runs[0].count, heads, runs[0].length, runs[0].length)
    if not 2 <= mask.ndim <= 4 or any(
        n not in (1, m) for n, m in zip(mask.shape[::-1], whole[::-1], strict=False)
    ):
        raise InputError(f"mask has shape {tuple(mask.shape)}, which does not broadcast to {whole}.")
    mask = mask[(None,) * (4 - mask.ndim)]
    return mask if mask.shape[1] == 1 else mask[:, local.start : local.stop]


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """The form that fused attention wants. Given a boolean mask, every layer would make and save its own."""
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, -torch.inf)
