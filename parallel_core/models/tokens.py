"""A `[batch, seq]` call, checked and flattened to the tokens that the layers work on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from parallel_core import _torch
from parallel_core._devices import host_list, on_host, to_device
from parallel_core._geometry.packing import bounds_of_positions, is_per_token
from parallel_core.attention import Sequences
from parallel_core.attention.cache import Cache
from parallel_core.attention.mask import Packing
from parallel_core.data.objective import IGNORED
from parallel_core.errors import InputError
from parallel_core.models.loss_options import LossOptions
from parallel_kernels.checks import check_values

_PLAIN_LOSS = LossOptions()


class Decoding(NamedTuple):
    """What generation adds to a call.

    Attributes:
        cache: The earlier tokens, or `None` if no later call will follow.
        prompt_lengths: `[batch]`, in real tokens.
        last: `[batch]`: the one position of each row whose logits are wanted, or `None` for none.
    """

    cache: Cache | None
    prompt_lengths: Tensor
    last: Tensor | None


class Tokens:
    """The arguments of one model call.

    Rows are laid end to end, and padded so that the tokens divide among `shards` ranks. That pads less than
    padding every row would, and attention sees each row as a view.

    Attributes:
        embeds: The call's `inputs_embeds`, as they were given.
        sequences: What attention sees.
        unsplit: The same, as it is before context parallelism divides it.
        samples: The rows, or the documents of `cu_seqlens`. Documents that only positions mark don't count here.
    """

    def __init__(
        self,
        input_ids: Tensor | None,
        attention_mask: Tensor | None = None,
        *,
        shards: int,
        device: torch.device,
        inputs_embeds: Tensor | None = None,
        hidden: int = 0,
        targets: Tensor | None = None,
        position_ids: Tensor | None = None,
        cu_seqlens: Tensor | Sequence[int] | None = None,
        prefix_lengths: Tensor | None = None,
        sample_ids: Tensor | None = None,
        loss: LossOptions = _PLAIN_LOSS,
        _decoding: Decoding | None = None,
    ) -> None:
        if inputs_embeds is not None:
            input_ids = _ids_beside(inputs_embeds, input_ids, hidden, device)
        self.embeds = inputs_embeds
        if not isinstance(input_ids, Tensor) or input_ids.ndim != 2:
            given = f"has shape {tuple(input_ids.shape)}" if isinstance(input_ids, Tensor) else "is no tensor"
            raise InputError(f"input_ids must be a [batch, seq] tensor, but {given}.")
        if targets is not None and targets.shape != input_ids.shape:
            raise InputError(
                f"targets has shape {tuple(targets.shape)} and input_ids {tuple(input_ids.shape)}. They line "
                f"up position by position; mark positions with no target by {IGNORED}."
            )
        loss.check(has_targets=targets is not None)
        if attention_mask is not None and attention_mask.ndim > 2 and attention_mask.dtype == torch.bool:
            _refuse_inverted(attention_mask)
        self.shape = (input_ids.shape[0], input_ids.shape[1])
        self.padding = -input_ids.numel() % shards
        self.ids = F.pad(to_device(input_ids, device).flatten(), (0, self.padding))
        self.targets = None if targets is None else to_device(targets, device)
        self.loss = loss
        bounds, marked = None, attention_mask is None and cu_seqlens is None and _decoding is None
        if marked and position_ids is not None and is_per_token(position_ids, self.shape):
            positions = position_ids.expand(self.shape)
            if _torch.exporting():  # A graph has no place for a number of documents.
                attention_mask = _same_document(positions)
            else:
                bounds = bounds_of_positions(positions)
        if (
            attention_mask is not None
            and attention_mask.shape == input_ids.shape
            and _hides_nothing(attention_mask)
        ):
            attention_mask = None
        dense = attention_mask is not None and attention_mask.ndim > 2
        if attention_mask is not None and attention_mask.ndim == 3:
            attention_mask = attention_mask[:, None]
        self.sequences = Sequences(
            "thd",
            shape=self.shape,
            cu_seqlens=cu_seqlens,
            padding_mask=None if dense else attention_mask,
            mask=attention_mask if dense else None,
            prefix_lengths=prefix_lengths,
            positions=position_ids,
            sample_ids=sample_ids,
            targets=self.targets,
            _cache=None if _decoding is None else _decoding.cache,
            _prompt_lengths=None if _decoding is None else _decoding.prompt_lengths,
            _checked_bounds=bounds,
            _padding_unread=not dense and _decoding is None and _ignores_padding(targets, attention_mask),
        )
        self.unsplit = self.sequences
        self.samples = self.sequences if bounds is None else Sequences("thd", shape=self.shape)
        self.last = None if _decoding is None else _decoding.last

    @property
    def packing(self) -> Packing:
        return self.sequences._packing(self.ids.shape)

    def flatten(self, x: Tensor, fill: int) -> Tensor:
        """`[batch, seq, ...]` or `[batch × seq]` as `[tokens, ...]`, with `fill` in the alignment padding."""
        x = x.flatten(0, min(x.ndim - 1, 1))
        return F.pad(x, (0, 0) * (x.ndim - 1) + (0, self.padding), value=fill)

    def unflatten(self, x: Tensor) -> Tensor:
        """`[tokens, ...]` as `[batch, seq, ...]`."""
        return (x[: -self.padding] if self.padding else x).unflatten(0, self.shape)


def _ids_beside(embeds: Tensor, ids: Tensor | None, hidden: int, device: torch.device) -> Tensor:
    """The ids of a call that has `inputs_embeds`, or zeros of their shape."""
    if not isinstance(embeds, Tensor):
        raise InputError(f"inputs_embeds must be a tensor, but is a {type(embeds).__name__}.")
    wanted = (*(ids if isinstance(ids, Tensor) else embeds).shape[:2], hidden)
    if embeds.ndim != 3 or embeds.shape != wanted or not embeds.is_floating_point():
        raise InputError(
            f"inputs_embeds must be floating [batch, seq, {hidden}], with the batch and seq of any input_ids, but "
            f"is {embeds.dtype} {list(embeds.shape)}."
        )
    return torch.zeros(wanted[:2], dtype=torch.int64, device=device) if ids is None else ids


def _same_document(positions: Tensor) -> Tensor:
    """Boolean `[batch, 1, seq, seq]`."""
    index = torch.arange(positions.shape[1], device=positions.device)
    documents = (positions - positions[:, (index - 1).clamp(min=0)] != 1).long().cumsum(1)
    return documents[:, None, :, None] == documents[:, None, None]


def _refuse_inverted(mask: Tensor) -> None:
    """Megatron's causal mask is True at what is hidden, so here it would turn attention off."""
    if _torch.exporting() or min(mask.shape[-2:]) < 2:
        return
    itself, previous = mask.diagonal(0, -2, -1), mask.diagonal(-1, -2, -1)
    message = (
        "attention_mask lets tokens see later ones and not themselves, as a mask in which True hides would. Here "
        "True attends. Pass ~mask; or none, since a decoder is causal, and cu_seqlens for documents."
    )
    check_values(itself.any() | previous.all() | ~mask[..., 0, -1].all(), message)


def _hides_nothing(mask: Tensor) -> bool:
    """One on the host can be looked at with no stall. Without it, layers with experts have less to do too."""
    return on_host(mask) and host_list((mask == 1).all())


def _ignores_padding(targets: Tensor | None, mask: Tensor | None) -> bool:
    """Whether the host can tell that the result is a loss, to which no output at padding adds."""
    if (
        targets is None
        or mask is None
        or mask.shape != targets.shape
        or not (on_host(targets) and on_host(mask))
    ):
        return False
    return host_list(((mask != 0) | (targets == IGNORED)).all())
