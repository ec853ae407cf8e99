"""The hidden states between layers: their norms, the adds that those take over, and each rank's share of tokens."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from parallel_core import _torch
from parallel_core import tensor_parallel as tp
from parallel_core._autograd import recompute
from parallel_core._weights.dropout import Dropout
from parallel_core.backends.matmul import compute_dtype
from parallel_core.comm.group import Group
from parallel_core.errors import ConfigError, require_choice
from parallel_core.tensor_parallel.norms import Gain
from parallel_core.transformer.attention import Attention
from parallel_core.transformer.fused_casts import norm_for, takes_casts
from parallel_core.transformer.mlp import MLP, is_untouched

_NORMS = {"layer": tp.SequenceParallelLayerNorm, "rms": tp.SequenceParallelRMSNorm}
_NORM_TYPES = tuple(_NORMS.values())
# These modules give their input to one linear, and read it nowhere else.
_FIRST_LINEARS: dict[type, str] = {Attention: "qkv", MLP: "up"}


def make_norm(
    kind: str,
    hidden: int,
    eps: float,
    group: Group,
    sequence_parallel: bool,
    gain: Gain = "weight",
    **placed: Any,
) -> Any:
    """A norm for the tokens between layers, which ranks divide only under sequence parallelism."""
    require_choice("norm", kind, tuple(_NORMS))
    if kind == "rms":
        placed["gain"] = gain
    elif gain != "weight":
        raise ConfigError(f"norm_gain is {gain!r}, but a LayerNorm's is 'weight'. Use norm='rms'.")
    return _NORMS[kind](hidden, eps, group=group if sequence_parallel else None, **placed)


def linear_dtype(norm: nn.Module, normed: Tensor) -> torch.dtype:
    """The type in which a linear reads a norm's output. A 16-bit model may keep its residual stream in fp32."""
    dtype = compute_dtype(normed)
    weight = getattr(norm, "weight", None) if dtype == torch.float32 else None
    return weight.dtype if weight is not None and weight.dtype.itemsize == 2 else dtype


def whole_tokens(x: Tensor, dropout: Dropout) -> tuple[int, ...]:
    """The shape of the tokens over all ranks, of which `x` holds this rank's."""
    return (x.shape[0] * (dropout.group.size if dropout.sequence_parallel else 1), *x.shape[1:-1])


def local_share(keys: Any, dropout: Dropout) -> Any:
    """This rank's share of a tensor that has a value for every token, if there is one."""
    whole = keys is None or not dropout.sequence_parallel
    return keys if whole else keys.tensor_split(dropout.group.size)[dropout.group.rank]


class Unsummed(NamedTuple):
    """Hidden states whose last residual add is left to the norm that reads them, which does both in one pass."""

    branch: Tensor
    residual: Tensor


def norm_and_sum(
    norm: nn.Module, x: Tensor | Unsummed, selective: bool = False, reader: nn.Module | None = None
) -> tuple[Tensor, Tensor]:
    """The normed hidden states, and the hidden states. If `reader` alone gets the first, it may be a placeholder."""
    name = _FIRST_LINEARS.get(type(reader))
    if name and reader is not None and takes_casts(linear := reader._modules.get(name)):
        first, residual = x if isinstance(x, Unsummed) else (x, None)
        dtype = linear_dtype(norm, first)
        if _torch.runs_plainly(reader) and (
            fused := norm_for(linear, norm, first, residual, dtype, selective)
        ):
            return fused
    if isinstance(x, Unsummed):
        if x.branch.dtype == x.residual.dtype and is_untouched(norm, _NORM_TYPES):
            return norm.add_and_norm(*x)  # type: ignore[operator]
        x = x.residual + x.branch
    return recompute.cheap(selective, norm, x), x
