"""One transformer layer."""

from __future__ import annotations

from functools import partial
from typing import Any, Literal, TypeAlias, get_args

import torch
from torch import Tensor, nn

from parallel_core import recompute
from parallel_core import tensor_parallel as tp
from parallel_core.backends.matmul import compute_dtype
from parallel_core.dropout import Dropout
from parallel_core.errors import ConfigError, require_choice
from parallel_core.group import Group
from parallel_core.moe import Experts, MoE, MoEOutput
from parallel_core.transformer.attention import Attention
from parallel_core.transformer.mlp import MLP, is_untouched
from parallel_core.transformer.sequences import Sequences

Recompute: TypeAlias = Literal["none", "selective", "full"]
_NORMS = {"layer": tp.SequenceParallelLayerNorm, "rms": tp.SequenceParallelRMSNorm}


def make_norm(
    kind: str, hidden: int, eps: float, group: Group, sequence_parallel: bool, **placed: Any
) -> Any:
    """A norm for the tokens between layers, which ranks divide only under sequence parallelism."""
    require_choice("norm", kind, tuple(_NORMS))
    return _NORMS[kind](hidden, eps, group=group if sequence_parallel else None, **placed)


def whole_tokens(x: Tensor, dropout: Dropout) -> tuple[int, ...]:
    """The shape of the tokens over all ranks, of which `x` holds this rank's."""
    return (x.shape[0] * (dropout.group.size if dropout.sequence_parallel else 1), *x.shape[1:-1])


def local_share(keys: Tensor, dropout: Dropout) -> Tensor:
    """This rank's share of a tensor that has a value for every token."""
    return keys.tensor_split(dropout.group.size)[dropout.group.rank] if dropout.sequence_parallel else keys


class Block(nn.Module):
    """A pre-norm layer: `h = x + attention(norm(x))`, then `h + mlp(norm(h))`.

    It takes its group, width, device, dtype and sequence parallelism from `attention`. With sequence
    parallelism, forward runs 2 all-gathers and 2 reduce-scatters, and backward 4 and 2, beside the small
    all-reduces of the norms' gradients. Without it, each direction runs 2 all-reduces.

    Args:
        attention: The attention layer.
        mlp: An `MLP`, or any module that takes and returns hidden states laid out in the same way. With a
            `moe.MoE`, the block returns a `moe.MoEOutput` whose `output` is the hidden states.
        norm: `"layer"` or `"rms"`.
        eps: The norms' epsilon.
        dropout: The probability of dropping an element of either branch, before it joins the residual.
        recompute: What backward computes again in place of keeping it. `"selective"`: the norms' outputs, the
            activation's output and any explicit attention scores, but no linear. `"full"`: all but the
            input. Gradients and dropout masks are the same in every mode. It can be changed at any time.
    """

    def __init__(
        self,
        attention: Attention,
        mlp: nn.Module,
        *,
        norm: Literal["layer", "rms"] = "layer",
        eps: float = 1e-5,
        dropout: float = 0.0,
        recompute: Recompute = "none",
    ) -> None:
        super().__init__()
        group, sequence_parallel = attention.group, attention.sequence_parallel
        if isinstance(mlp, MLP | MoE):
            theirs = mlp.tp_group if isinstance(mlp, MoE) else mlp.group
            if (
                theirs != group and theirs.size * group.size > 1
            ) or mlp.sequence_parallel != sequence_parallel:
                raise ConfigError(
                    "attention and mlp must have the same group (for an MoE, its tp_group) and the same "
                    "sequence_parallel."
                )
        like = next(attention.parameters())
        norms = partial(make_norm, norm, attention.hidden, eps, group, sequence_parallel)
        dropouts = partial(Dropout, dropout, group=group, sequence_parallel=sequence_parallel)
        self.attention_norm = norms(device=like.device, dtype=like.dtype)
        self.attention = attention
        self.attention_dropout = dropouts()
        self.mlp_norm = norms(device=like.device, dtype=like.dtype)
        self.mlp = mlp
        self.mlp_dropout = dropouts()
        self.recompute = recompute

    @property
    def recompute(self) -> Recompute:
        """The recompute mode."""
        return self._recompute

    @recompute.setter
    def recompute(self, mode: Recompute) -> None:
        require_choice("recompute", mode, get_args(Recompute))
        self._recompute = mode
        for part in self.modules():
            if isinstance(part, Attention | MLP | Experts):
                part.selective = mode == "selective"

    def forward(self, x: Tensor, sequences: Sequences | None = None) -> Tensor | MoEOutput:
        """Apply the layer. `sequences` is as for `Attention`."""
        sequences = sequences or Sequences()
        keys = None
        if self.attention_dropout.active or self.mlp_dropout.active or self.attention.dropout.active:
            keys = sequences.keys_for(
                self.attention_dropout, whole_tokens(x, self.attention_dropout), x.device
            )
        if self._recompute == "full":
            return recompute.checkpoint(self._layer, x, sequences, keys)
        return self._layer(x, sequences, keys)

    def _layer(self, x: Tensor, sequences: Sequences, keys: Tensor | None) -> Tensor | MoEOutput:
        selective = self._recompute == "selective"
        mine = None if keys is None else local_share(keys, self.attention_dropout)
        first, second = partial(_normed, self.attention_norm), partial(_normed, self.mlp_norm)

        normed = recompute.cheap(selective, first, x)
        with recompute.rebuilt(selective, normed, first, x):
            branch = self.attention(normed, sequences, keys=keys)

        fusable = not self.attention_dropout.active and branch.dtype == x.dtype == compute_dtype(x)
        if (
            fusable
            and not torch.compiler.is_compiling()
            and is_untouched(self.mlp_norm, tuple(_NORMS.values()))
        ):
            normed, x = self.mlp_norm.add_and_norm(branch, x)
        else:
            x = self.attention_dropout(branch, mine, residual=x)
            normed = recompute.cheap(selective, second, x)
        # Looked for in each call, since the mlp may have been wrapped or replaced.
        routed = any(isinstance(part, MoE) for part in self.mlp.modules())
        with recompute.rebuilt(selective, normed, second, x):
            branch = self.mlp(normed, **self._membership(x, sequences)) if routed else self.mlp(normed)
        if isinstance(branch, MoEOutput):
            return branch._replace(output=self.mlp_dropout(branch.output, mine, residual=x))
        return self.mlp_dropout(branch, mine, residual=x)

    def _membership(self, x: Tensor, sequences: Sequences) -> dict[str, Any]:
        """What an `MoE` needs to know of this rank's tokens."""
        tokens = whole_tokens(x, self.mlp_dropout)
        ids, count, real = sequences.remember(
            ("membership", tokens, x.device), lambda: sequences.membership(tokens, x.device)
        )
        return {
            "padding_mask": None if real is None else local_share(real, self.mlp_dropout),
            "sequence_ids": local_share(ids, self.mlp_dropout),
            "num_sequences": count,
        }

    def extra_repr(self) -> str:
        return f"recompute={self._recompute!r}"


def _normed(norm: nn.Module, x: Tensor) -> Tensor:
    """The very tensor that the next linear will save: under autocast, the 16-bit one."""
    return norm(x).to(compute_dtype(x))
