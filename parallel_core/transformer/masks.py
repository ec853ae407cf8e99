"""Combines causality, padding, prefixes, a caller's mask and a position bias into what attention takes."""

from __future__ import annotations

from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from parallel_core.comm.differentiable import sum_grads
from parallel_core.errors import InputError
from parallel_core.group import Group
from parallel_core.transformer.sequences import Memory, Run, Sequences


class Mask(NamedTuple):
    """For one run of sequences. The tensors broadcast to `[count, local heads, queries, keys]`.

    `causal` is set only where it says everything, which lets attention take its fastest kernel. `blind`
    marks queries that may attend to nothing, where the caller must set the output to zero.
    """

    causal: bool = False
    allowed: Tensor | None = None
    bias: Tensor | None = None
    may_be_blind: bool = False
    blind: Tensor | None = None

    def additive(self, dtype: torch.dtype) -> Mask:
        """All in `bias`, as fused attention wants. From a boolean mask, every layer would save its own."""
        bias = self.bias
        if self.allowed is not None:
            blocked = torch.zeros_like(self.allowed, dtype=dtype).masked_fill_(~self.allowed, -torch.inf)
            bias = blocked if bias is None else blocked + bias
        if bias is None or not self.may_be_blind:
            return Mask(self.causal, bias=bias)
        # Some fused kernels, and ONNX, turn a row of -inf into NaN. Such a row is opened, and zeroed afterwards.
        blind = (bias == -torch.inf).all(-1, keepdim=True)
        with torch.autograd.graph.saved_tensors_hooks(_same, _same) if _shared(bias) else nullcontext():
            return Mask(bias=bias.masked_fill(blind, 0), blind=blind)


class Heads(NamedTuple):
    """Which of all the heads this rank holds."""

    total: int
    first: int
    stop: int


def for_self_attention(
    sequences: Sequences, tokens: tuple[int, ...], causal: bool, heads: Heads, group: Group, like: Tensor
) -> list[Mask]:
    """One mask for each run."""
    runs, device, cache = sequences._runs(tokens), like.device, sequences._cache
    if sequences.prefix_lengths is not None and not causal:
        raise InputError("prefix_lengths opens part of a causal mask, but this attention is not causal.")
    past = 0 if cache is None else cache.length
    if cache is None:
        real = _real_keys(sequences, tokens, runs, device)
    else:
        real = [None if cache.real is None else cache.real[:, None, None, : past + runs[0].length]]
    prefixes: list[Tensor | None] = [None] * len(runs)
    if sequences.prefix_lengths is not None:
        prefixes = [*sequences._per_sequence("prefix_lengths", sequences.prefix_lengths.to(device), runs)]
    given = None if sequences.mask is None else _local_heads_of(sequences.mask.to(device), runs, heads, group)

    masks = []
    for run, allowed, prefix in zip(runs, real, prefixes, strict=True):
        # A token that is being generated always sees itself.
        may_be_blind = given is not None or (allowed is not None and not past)
        bias = _corner(sequences.position_bias, heads, run.length, past + run.length, like)
        if given is not None and given.dtype == torch.bool:
            allowed = _both(allowed, given)
        elif given is not None:
            bias = given.to(like.dtype) if bias is None else given.to(like.dtype) + bias
        if causal and allowed is None and bias is None and prefix is None and not past:
            masks.append(Mask(causal=True))
            continue
        if causal and not (past and run.length == 1):
            index = torch.arange(past + run.length, device=device)
            sees = (index <= index[past:, None])[None, None]
            allowed = _both(allowed, sees if prefix is None else sees | (index < prefix[:, None, None, None]))
        masks.append(Mask(False, allowed, bias, may_be_blind))
    return masks


def for_cross_attention(
    memory: Memory, tokens: tuple[int, ...], runs: list[Run], key_runs: list[Run], heads: Heads, like: Tensor
) -> list[Mask]:
    """One mask for each pair of runs. `tokens` is the shape of the memory's."""
    real = _real_keys(memory.sequences, tokens, key_runs, like.device)
    return [
        Mask(
            False,
            allowed,
            _corner(memory.position_bias, heads, run.length, keys.length, like),
            allowed is not None,
        )
        for run, keys, allowed in zip(runs, key_runs, real, strict=True)
    ]


def _shared(bias: Tensor) -> bool:
    """A learned bias's graph serves all layers, so it must not be saved in the first one's checkpoint."""
    return bias.requires_grad and not torch.compiler.is_compiling()


def _same(tensor: Tensor) -> Tensor:
    return tensor


def _both(first: Tensor | None, second: Tensor) -> Tensor:
    return second if first is None else first & second


def _real_keys(
    sequences: Sequences, tokens: tuple[int, ...], runs: list[Run], device: torch.device
) -> list[Tensor | None]:
    if sequences.padding_mask is None:
        return [None] * len(runs)
    real = sequences._per_token("padding_mask", sequences.padding_mask.to(device) != 0, tokens)
    return [keys[:, None, None] for keys in sequences._batches(real, runs)]


def _corner(bias: Tensor | None, heads: Heads, queries: int, keys: int, like: Tensor) -> Tensor | None:
    """The part of a position bias that sequences of these lengths use."""
    if bias is None:
        return None
    local = heads.stop - heads.first
    if bias.ndim != 3 or bias.shape[0] != local or bias.shape[1] < queries or bias.shape[2] < keys:
        raise InputError(
            f"position_bias has shape {tuple(bias.shape)}. It needs this rank's {local} heads, then at least "
            f"{queries} queries and {keys} keys."
        )
    return bias[None, :, :queries, :keys].to(like.dtype)


def _local_heads_of(mask: Tensor, runs: list[Run], heads: Heads, group: Group) -> Tensor:
    """A caller's mask with four dimensions, and only this rank's heads."""
    if len(runs) != 1:
        raise InputError("A dense mask needs sequences of one length. Drop it, or pad in place of packing.")
    whole = (runs[0].count, heads.total, runs[0].length, runs[0].length)
    fits = all(n in (1, m) for n, m in zip(mask.shape[::-1], whole[::-1], strict=False))
    if not 2 <= mask.ndim <= 4 or not fits:
        raise InputError(f"mask has shape {tuple(mask.shape)}, which does not broadcast to {whole}.")
    if mask.requires_grad:  # Each rank's heads give a part of a learned mask's gradient.
        mask = sum_grads(mask, group)
    mask = mask[(None,) * (4 - mask.ndim)]
    return mask if mask.shape[1] == 1 else mask[:, heads.first : heads.stop]
