"""The one description of who may attend to whom, and its translation into blocks.

Lengths stay where the caller has them. Those on the host are read there, and those on a device are not read.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from parallel_core._devices import HOST, host_list, on_host, to_device
from parallel_core.attention.blocks import FULL, Band, Block
from parallel_core.attention.cache import Cache
from parallel_core.errors import InputError
from parallel_kernels.checks import check_values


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
            check_values(total == tokens, "cu_seqlens must end at the number of tokens.")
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
        chunk: A query sees only its own run of so many keys, counted from its sequence's first real one.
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
    chunk: int | None
    causal: bool
    cross: bool
    padding_unread: bool
    generating: bool
    dense: bool


def cached_keys(
    cache: Cache, shape: tuple[int, ...], new: int, last: int | None
) -> tuple[Packing, Tensor | None]:
    """`keys` and `padding` of a `Mask`, for what `cache.extend` returned. `last` is the window or the chunk."""
    if shape == (cache.rows, cache.capacity):
        return Packing(None, cache.rows, cache.length + new, cache.capacity), cache._valid
    if not cache.length and shape == (cache.rows, new):
        return Packing(None, cache.rows, new, new), None if cache._valid is None else cache._valid[:, :new]
    if shape != (cache.rows, slots := cache._slots(last)):
        raise InputError(
            "In generation, attention reads all keys so far: k, v = sequences.cache.extend(self, k, v). With a "
            "window or a chunk, you may pass its size as last=."
        )
    return Packing(None, cache.rows, slots, slots), None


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


def first_real_keys(padding: Padding) -> Tensor:
    """That of each sequence, or the key past its last if it has none."""
    if padding.key_mask is None:
        return padding.starts
    device = padding.starts.device if on_host(padding.key_mask) else padding.key_mask.device
    real, starts, stops = (to_device(x, device) for x in padding[:3])  # type: ignore[arg-type]
    before = F.pad(real.cumsum(0), (1, 0))
    return (torch.searchsorted(before, before[starts] + 1) - 1).minimum(stops)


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
    chunk = mask.chunk if mask.chunk is not None and mask.chunk < mask.keys.longest() else None
    if chunk is not None:
        ends[3] = first_real_keys(padding)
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
        if chunk is not None:
            first = first + (k_stop - 1 - first).clamp(min=0) // chunk * chunk
        only = block((q_start, q_stop), (first, k_stop), FULL, False)
    elif mask.causal:  # A query that comes before the first real key sees nothing.
        first = q_start.maximum(q_stop - (k_stop - k_start))
        only = block((first, q_stop), (k_start, k_stop), Band(reach, 0), same)
    else:
        only = block((q_start, q_stop), (k_start, k_stop), Band(reach, reach), same and reach is not None)
    narrowed = (
        mask.padding is not None
        and (key_mask is None or chunk is not None)
        and not _all(k_stop - k_start == q_stop - q_start)
    )
    only.gapless = same and not narrowed and mask.queries.rows * mask.queries.length == len(q) == len(k)
    only.generating = mask.generating
    if chunk is not None and mask.queries.length > 1 and mask.queries.sequences:
        _cut_into_chunks(only, chunk, len(k))
    return [only]


def _cut_into_chunks(block: Block, chunk: int, tokens: int) -> None:
    """Make a sequence of each chunk of a causal block, so that a kernel sees only finer documents."""
    ranges = block.ranges
    counts = (ranges[:, 4] - ranges[:, 3] + chunk - 1) // chunk
    ends = counts.cumsum(0)
    # On a device only a bound on their number is known. The spare ones come last, and are empty.
    total = max(host_list(ends[-1]), 1) if block.on_host else len(ranges) + tokens // chunk
    index = torch.arange(total, device=ranges.device)
    sequence = torch.searchsorted(ends, index, right=True).clamp(max=len(ranges) - 1)
    q_start, q_stop, q_offset, k_start, k_stop, k_offset = ranges[sequence].unbind(1)
    first = (k_start + (index - (ends - counts)[sequence]) * chunk).minimum(k_stop)
    stop = (first + chunk).minimum(k_stop)
    q_first, q_last = ((x + q_stop - k_stop).maximum(q_start) for x in (first, stop))
    sides = [q_first, q_last, q_offset + q_first - q_start, first, stop, k_offset + first - k_start]
    block.ranges, block.longest = torch.stack(sides, 1), (min(block.longest[0], chunk), chunk)


def decoding_block(cache: Cache, mask: Mask) -> Block:
    """One new token in each row. Its keys are found on the device, so every step is the same calls."""
    rows = torch.arange(cache.rows, device=cache._position.device)
    starts, stops = _visible(mask, cache, cache._padding, cache._position + 1)
    origins, slots = rows * mask.keys.stride, mask.keys.stride
    ranges = torch.stack(
        [rows, rows + 1, torch.zeros_like(rows), origins + starts, origins + stops, starts], 1
    )
    return Block(ranges, FULL, False, (1, slots), generating=True, decoding=True)


def with_filled_slots(mask: Mask, cache: Cache) -> Mask:
    """For a decoding step on a rolling buffer: the same mask, as padding that the host can read."""
    stops = _visible(mask, cache, cache._host_padding, torch.full((1,), cache.length + 1, device=HOST))[1]
    keys = mask.keys._replace(length=max(host_list(stops), default=1))
    padding = torch.arange(keys.stride, device=HOST) < stops[:, None]
    return mask._replace(keys=keys, padding=padding, window=None, chunk=None)


def _visible(mask: Mask, cache: Cache, padding: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
    """The first slot that each row's newest token sees, and the slot past the last."""
    if mask.window is None and mask.chunk is None:
        return padding, length
    counts = length - padding
    counts = counts.clamp(max=mask.window) if mask.chunk is None else (counts - 1) % mask.chunk + 1
    rolling = mask.keys.stride != cache.capacity
    return (torch.zeros_like(counts), counts) if rolling else (length - counts, length)


def _all(flags: Tensor) -> bool:
    """Whether the host can tell that all are true."""
    return on_host(flags) and host_list(flags.all())
