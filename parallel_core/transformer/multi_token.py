"""Multi-token prediction (DeepSeek-V3, 2024, section 2.2): modules that each look one token further ahead."""

from __future__ import annotations

from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from parallel_core import tensor_parallel as tp
from parallel_core._weights.randomness import Init
from parallel_core.attention import Sequences
from parallel_core.attention.sequences import given_or_plain
from parallel_core.errors import InputError
from parallel_core.moe import MoEOutput
from parallel_core.tensor_parallel.norms import Gain
from parallel_core.transformer.block import Block
from parallel_core.transformer.residual import linear_dtype, make_norm


class MultiTokenPredictor(nn.Module):
    """One depth of multi-token prediction: `norm(block(projection([norm(embedded), norm(hidden)])))`.

    The caller shares the model's embedding and head with it, and gets its tokens and targets from `shift_tokens`.
    The projection's outputs are split over the block's group. It sends what a `ColumnParallelLinear` with
    `gather_output` does, and under sequence parallelism one more all-gather in backward.

    Args:
        block: Its layer, from which it takes its group, width, device, dtype and sequence parallelism.
        norm: As for `Block`.
        norm_gain: As for `Block`.
        norm_eps: As for `Block`.
        init: The distribution of the projection's weight. By default, that of `nn.Linear`.
    """

    def __init__(
        self,
        block: Block,
        *,
        norm: Literal["layer", "rms"] = "rms",
        norm_gain: Gain = "weight",
        norm_eps: float = 1e-6,
        init: Init | None = None,
    ) -> None:
        super().__init__()
        mixer, like = block.attention, next(block.parameters())
        self.group, self.sequence_parallel, hidden = mixer.group, mixer.sequence_parallel, mixer.hidden
        shared: dict[str, Any] = {"group": self.group, "sequence_parallel": self.sequence_parallel}
        shared |= {"device": like.device, "dtype": like.dtype}
        norms = partial(make_norm, norm, hidden, norm_eps, gain=norm_gain, **shared)
        self.embedding_norm, self.hidden_norm = norms(), norms()
        self.projection = tp.ColumnParallelLinear(
            2 * hidden, hidden, bias=False, gather_output=True, init=init, **shared
        )
        self.block = block
        self.norm = norms()

    def forward(
        self, hidden: Tensor, embedded: Tensor, sequences: Sequences | None = None
    ) -> Tensor | MoEOutput:
        """The hidden states for the head and for the next depth; in a `MoEOutput` if the block gives one.

        Args:
            hidden: The last depth's result, or for the first depth the model's hidden states after its final norm.
            embedded: The embeddings of the shifted tokens, laid out as `hidden` is.
            sequences: Those of the model's own layers.
        """
        both = torch.cat([self.embedding_norm(embedded), self.hidden_norm(hidden)], -1)
        x = self.projection(both.to(linear_dtype(self.hidden_norm, both)))
        if self.sequence_parallel:
            x = tp.scatter_tokens(x, self.group)
        out = self.block(x.to(hidden.dtype), sequences)
        return MoEOutput(self.norm(out.output), *out[1:]) if isinstance(out, MoEOutput) else self.norm(out)


def shift_tokens(ids: Tensor, targets: Tensor, sequences: Sequences | None = None) -> tuple[Tensor, Tensor]:
    """The tokens and targets of the next depth of multi-token prediction: each position gets those of the next.

    Where the next position is padding or in another sequence, the token stays and the target is -100.

    Args:
        ids: All the tokens, laid out as the hidden states are. Under context parallelism, shift and then shard.
        targets: Of the same shape, with -100 where there is none.
        sequences: Describes them.
    """
    sequences, tokens = given_or_plain(sequences), ids.shape
    require_shiftable(sequences)
    if targets.shape != tokens:
        raise InputError(f"targets has shape {tuple(targets.shape)}, but ids has {tuple(tokens)}.")
    member, _, real = sequences._membership(tokens, ids.device)
    ids, targets, member = (sequences._flatten(x) for x in (ids, targets, member))
    continues = (member.roll(-1) == member) & (torch.arange(len(ids), device=ids.device) < len(ids) - 1)
    if real is not None:
        real = sequences._flatten(real)
        continues = continues & real & real.roll(-1)
    ids, targets = ids.roll(-1).where(continues, ids), targets.roll(-1).where(continues, -100)
    return sequences._unflatten(ids, tokens), sequences._unflatten(targets, tokens)


def require_shiftable(sequences: Sequences) -> None:
    if sequences._is_split:
        raise InputError("shift_tokens needs whole sequences. Shift the tokens first, and then shard them.")
    if sequences.mask is not None or sequences.prefix_lengths is not None:
        raise InputError(
            "Multi-token prediction takes no dense mask, which may hide where a document ends, and no "
            "prefix_lengths, within which a position would see its target. Use a padding mask and cu_seqlens."
        )
