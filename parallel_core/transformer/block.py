"""One transformer layer."""

from __future__ import annotations

from functools import partial
from typing import Any, Literal, TypeAlias, get_args

import torch
from torch import Tensor, nn

from parallel_core import tensor_parallel as tp
from parallel_core._autograd import recompute
from parallel_core._weights.dropout import Dropout
from parallel_core.attention import Memory, Sequences
from parallel_core.backends.matmul import compute_dtype
from parallel_core.comm.group import Group
from parallel_core.errors import ConfigError, InputError, require_choice
from parallel_core.moe import Experts, MoE, MoEOutput
from parallel_core.transformer.attention import Attention
from parallel_core.transformer.mlp import MLP, is_untouched

Recompute: TypeAlias = Literal["none", "selective", "full"]
_NORMS = {"layer": tp.SequenceParallelLayerNorm, "rms": tp.SequenceParallelRMSNorm}


def make_norm(
    kind: str, hidden: int, eps: float, group: Group, sequence_parallel: bool, **placed: Any
) -> Any:
    """A norm for the tokens between layers, which ranks divide only under sequence parallelism."""
    require_choice("norm", kind, tuple(_NORMS))
    return _NORMS[kind](hidden, eps, group=group if sequence_parallel else None, **placed)


def linear_dtype(norm: nn.Module, normed: Tensor) -> torch.dtype:
    """The type in which a linear reads a norm's output. A 16-bit model may keep its residual stream in fp32."""
    dtype, weight = compute_dtype(normed), getattr(norm, "weight", None)
    return (
        weight.dtype
        if dtype == torch.float32 and weight is not None and weight.element_size() == 2
        else dtype
    )


def whole_tokens(x: Tensor, dropout: Dropout) -> tuple[int, ...]:
    """The shape of the tokens over all ranks, of which `x` holds this rank's."""
    return (x.shape[0] * (dropout.group.size if dropout.sequence_parallel else 1), *x.shape[1:-1])


def local_share(keys: Tensor, dropout: Dropout) -> Tensor:
    """This rank's share of a tensor that has a value for every token."""
    return keys.tensor_split(dropout.group.size)[dropout.group.rank] if dropout.sequence_parallel else keys


class Block(nn.Module):
    """Attention, optional cross attention and an MLP, each as `x + f(norm(x))`, or post-norm `norm(x + f(x))`.

    It takes its group, width, device, dtype and sequence parallelism from `attention`. With sequence
    parallelism, forward runs 2 all-gathers and 2 reduce-scatters, and backward 4 and 2, beside the small
    all-reduces of the norms' gradients. Without it, each direction runs 2 all-reduces.

    Args:
        attention: The attention layer.
        mlp: An `MLP`, or any module that takes and returns hidden states laid out in the same way. With a
            `moe.MoE`, the block returns a `moe.MoEOutput` whose `output` is the hidden states.
        cross_attention: An `Attention(cross=True)`, which reads the `memory` of each call.
        post_norm: Normalise after each residual sum, as BERT does.
        norm: `"layer"` or `"rms"`.
        norm_eps: The norms' epsilon.
        dropout: The probability of dropping an element of a branch, before it joins the residual.
        recompute: What backward computes again in place of keeping it. `"selective"`: the norms' outputs and the
            activation's output, but no linear. `"full"`: all but the
            input. Gradients and dropout masks are the same in every mode. It can be changed at any time.
    """

    def __init__(
        self,
        attention: Attention,
        mlp: nn.Module,
        *,
        cross_attention: Attention | None = None,
        post_norm: bool = False,
        norm: Literal["layer", "rms"] = "layer",
        norm_eps: float = 1e-5,
        dropout: float = 0.0,
        recompute: Recompute = "none",
    ) -> None:
        super().__init__()
        group, sequence_parallel = attention.group, attention.sequence_parallel
        for part in (mlp, cross_attention):
            if isinstance(part, MLP | MoE | Attention):
                theirs = part.tp_group if isinstance(part, MoE) else part.group
                same_group = theirs == group or theirs.size == group.size == 1
                if not same_group or part.sequence_parallel != sequence_parallel:
                    raise ConfigError(
                        "A block's parts must have the same group (for an MoE, its tp_group) and the same "
                        "sequence_parallel."
                    )
        like = next(attention.parameters())
        norms = partial(make_norm, norm, attention.hidden, norm_eps, group, sequence_parallel)
        dropouts = partial(Dropout, dropout, group=group, sequence_parallel=sequence_parallel)
        self.attention_norm = norms(device=like.device, dtype=like.dtype)
        self.attention = attention
        self.attention_dropout = dropouts()
        self.cross_attention = cross_attention
        if cross_attention is not None:
            self.cross_attention_norm = norms(device=like.device, dtype=like.dtype)
            self.cross_attention_dropout = dropouts()
        self.mlp_norm = norms(device=like.device, dtype=like.dtype)
        self.mlp = mlp
        self.mlp_dropout = dropouts()
        self.post_norm, self.recompute = post_norm, recompute

    @property
    def recompute(self) -> Recompute:
        """The recompute mode."""
        return self._recompute

    @recompute.setter
    def recompute(self, mode: Recompute) -> None:
        require_choice("recompute", mode, get_args(Recompute))
        self._recompute = mode
        for part in self.modules():
            if isinstance(part, MLP | Experts):
                part.selective = mode == "selective"

    def forward(
        self, x: Tensor, sequences: Sequences | None = None, *, memory: Memory | None = None
    ) -> Tensor | MoEOutput:
        """Apply the layer. `sequences` and `memory` are as for `Attention`."""
        if memory is not None and self.cross_attention is None:
            raise InputError("This block has no cross attention, so it takes no memory.")
        if memory is None and self.cross_attention is not None:
            raise InputError("This block has cross attention, so it needs a memory.")
        sequences, keys = sequences or Sequences(), None
        if self.training and any(isinstance(part, Dropout) and part._active for part in self.modules()):
            site = self.attention_dropout
            keys = sequences._keys_for(site, whole_tokens(x, site), x.device)
        if self._recompute == "full":
            return recompute.checkpoint_layers(self, self._layer, x, sequences, memory, keys)
        return self._layer(x, sequences, memory, keys)

    def _layer(
        self, x: Tensor, sequences: Sequences, memory: Memory | None, keys: Tensor | None
    ) -> Tensor | MoEOutput:
        selective = self._recompute == "selective"
        mine = None if keys is None else local_share(keys, self.attention_dropout)
        branches: list[Any] = [lambda h: self.attention(h, sequences, dropout_keys=keys)]
        norms, dropouts = [self.attention_norm, self.mlp_norm], [self.attention_dropout, self.mlp_dropout]
        if self.cross_attention is not None:
            cross = self.cross_attention
            branches.append(lambda h: cross(h, sequences, memory=memory, dropout_keys=keys))
            norms.insert(1, self.cross_attention_norm)
            dropouts.insert(1, self.cross_attention_dropout)
        branches.append(lambda h: self._feed_forward(h, sequences, keys))
        # The two orders differ only in which norm stands before a branch, and in what the residual is.
        before = [None, *norms[:-1]] if self.post_norm else norms

        out: Any = None
        for index, (branch, norm) in enumerate(zip(branches, before, strict=True)):
            if norm is None:
                out = branch(x)
                continue
            if out is None:
                normed, summed = recompute.cheap(selective, norm, x), x
            else:
                normed, summed = _add_and_norm(norm, dropouts[index - 1], out, x, mine, selective)
            x = normed if self.post_norm else summed
            # Under autocast, the 16-bit copy is the tensor that the next linear will save.
            dtype = linear_dtype(norm, normed)
            if normed.dtype != dtype:
                normed = recompute.cheap(selective, _cast, normed, dtype)
            with recompute.discard_output(selective, normed, partial(_normed, norm, dtype), summed):
                out = branch(normed)

        hidden = out.output if isinstance(out, MoEOutput) else out
        if self.post_norm:
            x = _add_and_norm(self.mlp_norm, self.mlp_dropout, hidden, x, mine, False)[0]
        else:
            x = self.mlp_dropout(hidden, mine, residual=x)
        return MoEOutput(x, *out[1:]) if isinstance(out, MoEOutput) else x

    def _feed_forward(self, x: Tensor, sequences: Sequences, keys: Tensor | None) -> Tensor | MoEOutput:
        # Looked for in each call, since the mlp may have been wrapped or replaced.
        for part in self.mlp.modules():
            if isinstance(part, MoE):
                return self.mlp(x, **self._membership(x, sequences))
            if isinstance(part, MLP):
                return self.mlp(x) if part.dropout is None else self.mlp(x, dropout_keys=keys)
        return self.mlp(x)

    def _membership(self, x: Tensor, sequences: Sequences) -> dict[str, Any]:
        """What an `MoE` needs to know of this rank's tokens."""
        tokens = whole_tokens(x, self.mlp_dropout)
        ids, count, real = sequences._remember(
            ("membership", tokens, x.device), lambda: sequences._membership(tokens, x.device)
        )
        return {
            "padding_mask": None if real is None else local_share(real, self.mlp_dropout),
            "sequence_ids": local_share(ids, self.mlp_dropout),
            "num_sequences": count,
        }

    def extra_repr(self) -> str:
        return f"recompute={self._recompute!r}"


def _add_and_norm(
    norm: Any, dropout: Dropout, branch: Tensor, residual: Tensor, keys: Tensor | None, selective: bool
) -> tuple[Tensor, Tensor]:
    """The normed sum and the sum, from one kernel where that is possible."""
    fusable = not dropout._active and branch.dtype == residual.dtype and not torch.compiler.is_compiling()
    if fusable and is_untouched(norm, tuple(_NORMS.values())):
        return norm.add_and_norm(branch, residual)
    summed = dropout(branch, keys, residual=residual)
    return recompute.cheap(selective, norm, summed), summed


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype)


def _normed(norm: nn.Module, dtype: torch.dtype, x: Tensor) -> Tensor:
    return norm(x).to(dtype)
