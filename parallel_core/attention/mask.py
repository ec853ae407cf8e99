"""The one description of who may attend to whom, and its translation into blocks.

Lengths stay where the caller has them. Those on the host are read there, and those on a device are not read.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from parallel_core import _torch
from parallel_core._devices import HOST, host_list, on_host, to_device
from parallel_core.attention.blocks import FULL, Band, Block
from parallel_core.attention.cache import Cache
from parallel_core.errors import InputError


class Packing(NamedTuple):
    """Where sequences lie among tokens: `rows` of `length` that start `stride` apart, which `cu_seqlens` may cut."""

    cu_seqlens: Tensor | None
    rows: int
    length: int
    stride: int

    @property
    def sequences(self) -> int:
        return self.rows if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1

    def ends(self) -> tuple[Tensor, Tensor]:
        """Each sequence's first token, and the one past its last."""
        if self.cu_seqlens is None:
            starts = torch.arange(self.rows, device=HOST) * self.stride
            return starts, starts + self.length
        bounds = self.cu_seqlens.long()
        return bounds[:-1], bounds[1:]

    def longest(self) -> int:
        """The length of the longest sequence; where `cu_seqlens` is on a device, that of a row."""
        if self.cu_seqlens is None or not on_host(self.cu_seqlens):
            return self.length
        return host_list(self.cu_seqlens.diff().max())

    def check_total(self) -> None:
        if self.cu_seqlens is None:
            return
        total, tokens = self.cu_seqlens[-1], self.rows * self.length
        if not on_host(total):
            _torch.assert_async(total == tokens, "cu_seqlens must end at the number of tokens.")
        elif host_list(total) != tokens:
            raise InputError(f"The sequences hold {total} tokens, but the hidden states have {tokens}.")


class Mask(NamedTuple):
    """All that limits one call. It holds only tensors and numbers, so that it can pass through an operator.

    Attributes:
        queries: Where the queries' sequences lie.
        keys: The same for the keys. Under self-attention, each sequence's last key is that of its last query.
        padding: Not 0 at real keys. It is `[keys]`, or broadcasts to `[keys.rows, keys.stride]`.
        prefix_lengths: One for each sequence.
        allowed: Boolean, and broadcasts to `[sequences, heads, queries, keys]`.
        window: A query sees only the keys that are less than so many tokens away.
        causal: No query sees a later key, except within a prefix.
        cross: Queries and keys are different sequences.
        padding_unread: Nothing reads the outputs at padding.
        generating: As for `Block`.
        dense: The caller gave a dense mask, so the sequences must have one length.
    """

    queries: Packing
    keys: Packing
    padding: Tensor | None
    prefix_lengths: Tensor | None
    allowed: Tensor | None
    window: int | None
    causal: bool
    cross: bool
    padding_unread: bool
    generating: bool
    dense: bool


class Padding(NamedTuple):
    """What is left of a padding mask, once the host has looked at it.

    Attributes:
        key_mask: Boolean `[keys]`, or `None` if the other fields say it all.
        starts: Each sequence's first key that counts.
        stops: The key past its last.
        prefix_lengths: Cut short, where they reached into padding that is no longer masked.
    """

    key_mask: Tensor | None
    starts: Tensor
    stops: Tensor
    prefix_lengths: Tensor | None


def read_padding(mask: Mask, tokens: int, *, narrow: bool) -> Padding:
    """Drop padding that changes no result. With `narrow`, also turn padding at the ends into shorter ranges."""
    (starts, stops), keys, prefixes = mask.keys.ends(), mask.keys, mask.prefix_lengths
    if mask.padding is None:
        return Padding(None, starts, stops, prefixes)
    real = mask.padding != 0
    real = (real if real.shape == (tokens,) else real.expand(keys.rows, keys.stride)).flatten()
    real = F.pad(real, (0, tokens - real.shape[0]))
    masked = Padding(real, starts, stops, prefixes)
    if not on_host(real) or not on_host(starts):
        return masked
    before = F.pad(real.cumsum(0), (1, 0))
    counts = before[stops] - before[starts]
    first = (torch.searchsorted(before, before[starts] + 1) - 1).minimum(stops)
    last = first + counts
    if not _all(before[last] - before[first] == counts):
        return masked
    if mask.causal and mask.padding_unread:
        # No real query sees padding that follows it, unless a prefix reaches that far.
        first, last = first.where(counts > 0, starts), last.where(counts > 0, starts)
        if prefixes is not None:
            prefixes = prefixes.minimum(to_device(last - starts, prefixes.device))
        last = stops
    if _all((first == starts) & (last == stops)):
        return Padding(None, starts, stops, prefixes)
    # A band counts from the ends of the ranges, so those must stay lined up.
    lined_up = mask.window is None or (mask.causal and prefixes is None)
    lined_up = lined_up and (not mask.causal or _all(last == stops))
    return Padding(None, first, last, prefixes) if narrow and lined_up else masked


def to_blocks(mask: Mask, q: Tensor, k: Tensor, *, narrow: bool) -> list[Block]:
    """One block, or two with prefixes. `narrow` is for a kernel that takes any lengths in one call."""
    mask.queries.check_total()
    if mask.cross:
        mask.keys.check_total()
    if (
        mask.dense
        and (bounds := mask.queries.cu_seqlens) is not None
        and len(set(host_list(bounds.diff()))) > 1
    ):
        raise InputError("A dense mask needs sequences of one length. Drop it, or pad in place of packing.")
    padding = read_padding(mask, k.shape[0], narrow=narrow)
    ends = [*mask.queries.ends(), mask.keys.ends()[0], padding.starts, padding.stops]
    ends += [] if padding.prefix_lengths is None else [padding.prefix_lengths.long()]
    readable = all(map(on_host, ends))
    if not readable:
        ends = [to_device(x, q.device) for x in ends]
    q_start, q_stop, k_origin, k_start, k_stop = ends[:5]
    key_mask, allowed = (x if x is None else to_device(x, q.device) for x in (padding.key_mask, mask.allowed))
    longest = mask.queries.longest(), mask.keys.longest()
    reach = None if mask.window is None or mask.window >= longest[1] else mask.window - 1
    same = not mask.cross and mask.queries.length == mask.keys.length

    def block(queries: tuple[Tensor, Tensor], keys: tuple[Tensor, Tensor], band: Band, square: bool) -> Block:
        ranges = torch.stack([*queries, queries[0] - q_start, *keys, keys[0] - k_origin], 1)
        return Block(ranges, band, square, longest, key_mask=key_mask, allowed=allowed, name=str(band))

    if padding.prefix_lengths is not None:
        # The prefix is given with the first call, in which queries and keys are the same tokens.
        middle = (k_origin + ends[5]).clamp(k_start, k_stop)
        q_middle = q_start + middle - k_origin
        if reach is None:
            return [
                block((q_start, q_stop), (k_start, middle), FULL, False),
                block((q_middle, q_stop), (middle, k_stop), Band(None, 0), True),
            ]
        among = block((q_start, q_middle), (k_start, middle), Band(reach, reach), True)
        among.name = "prefix"
        return [among, block((q_middle, q_stop), (k_start, k_stop), Band(reach, 0), False)]

    if mask.causal and mask.queries.length == 1:  # A decoding step: the band is a range.
        first = k_start if reach is None else k_start.maximum(k_stop - reach - 1)
        only = block((q_start, q_stop), (first, k_stop), FULL, False)
    elif mask.causal:  # A query that comes before the first real key sees nothing.
        first = q_start.maximum(q_stop - (k_stop - k_start))
        only = block((first, q_stop), (k_start, k_stop), Band(reach, 0), same)
    else:
        only = block((q_start, q_stop), (k_start, k_stop), Band(reach, reach), same and reach is not None)
    narrowed = (
        mask.padding is not None and key_mask is None and not _all(k_stop - k_start == q_stop - q_start)
    )
    only.gapless = same and not narrowed and mask.queries.rows * mask.queries.length == len(q) == len(k)
    only.generating = mask.generating
    return [only]


def decoding_block(cache: Cache, window: int | None) -> Block:
    """One new token in each row. Its keys are found on the device, so every step is the same calls."""
    rows = torch.arange(cache.rows, device=cache._position.device)
    origins, stops = rows * cache.capacity, cache._position + 1
    starts = cache._padding if window is None else cache._padding.maximum(stops - window)
    ranges = torch.stack(
        [rows, rows + 1, torch.zeros_like(rows), origins + starts, origins + stops, starts], 1
    )
    return Block(ranges, FULL, False, (1, cache.capacity), generating=True, decoding=True)


def _all(flags: Tensor) -> bool:
    """Whether the host can tell that all are true."""
    return on_host(flags) and host_list(flags.all())
