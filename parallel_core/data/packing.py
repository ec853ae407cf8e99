"""Packs samples of different lengths into microbatches under a token budget."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from xxhash import xxh3_64_hexdigest

from parallel_core.comm.group import GroupLike
from parallel_core.comm.values import agreeing
from parallel_core.data.batch import Batch, Placement
from parallel_core.data.placement import place
from parallel_core.data.ragged import Ragged
from parallel_core.data.sampler import data_group
from parallel_core.data.targets import Targets
from parallel_core.errors import ConfigError, InputError, require_positive

# A layer of width h takes 24 h² FLOPs a token in its linears, and 2 h n in causal attention over n tokens.
_ATTENTION_EQUALS_LINEARS_AT = 12 * 2048
_SAME_SAMPLES = (
    "Give every rank the whole global batch, in one order, and the same options: packing does the dividing."
)


def pack(
    samples: Iterable[Mapping[str, Any] | Sequence[Mapping[str, Any]]],
    *,
    group: GroupLike,
    max_tokens: int,
    min_microbatches: int = 1,
    per_sample: Collection[str] = (),
    cost: Callable[[np.ndarray], np.ndarray] | None = None,
    first_id: int | None = None,
) -> Batch:
    """Collective. This data rank's share of a global batch, as microbatches of one packed row each.

    All ranks get the same number of microbatches, and about the same work. A microbatch has `cu_seqlens`,
    `sample_ids`, and the samples' keys:

    | In a sample | In a microbatch |
    |---|---|
    | `[tokens, ...]` | `[1, tokens, ...]`; in a microbatch with no sample, `[0, 1, ...]` |
    | A number, or a key of `per_sample` | `[samples, ...]`; a list if the shapes differ |
    | Anything else, such as a string | A list |

    Args:
        samples: The whole global batch, the same on every rank: dicts with `input_ids`, of tensors, arrays or lists.
            A tuple or list of dicts, such as a preference pair, stays side by side in one microbatch.
        group: The data ranks: `mesh.dp`.
        max_tokens: The most tokens in a microbatch.
        min_microbatches: The fewest microbatches for a rank. A pipeline idles less with more.
        per_sample: The keys of arrays that belong to a whole sample, and have no entry for each token.
        cost: Maps an array of lengths to the samples' work. By default `n + n**2 / 24576`, which is that of a
            decoder of width 2,048.
        first_id: The first sample's id, from which the others count on; the ids fix the dropout masks. By default it
            is a hash of the batch's tokens. Samples may also bring their own, as `sample_ids`.
    """
    ranks = data_group(group)
    with agreeing(ranks, who="The data ranks", advice=_SAME_SAMPLES, error=InputError) as facts:
        packer = Packer(max_tokens, min_microbatches, per_sample, cost)
        if first_id is not None and not (hasattr(first_id, "__index__") and 0 <= first_id < 2**62):
            raise ConfigError(f"first_id must be an integer from 0 to 2**62 - 1, but is {first_id!r}.")
        if isinstance(samples, Mapping | str) or not (
            isinstance(samples, Iterable) or hasattr(samples, "__getitem__")
        ):
            raise InputError(
                f"samples must be a list of dicts, one for each sample, but is a {type(samples).__name__}."
            )
        ragged = Ragged(list(samples), per_sample)
        packed = packer.pack(ragged, ranks.size, ranks.rank)
        facts |= packer.facts() | {"first_id": first_id and int(first_id)} | packed.facts
        first = packed.digest >> 2 if first_id is None else int(first_id)
        for microbatch, indices in zip(
            packed.microbatches, packed.placement.samples[ranks.rank], strict=True
        ):
            if "sample_ids" in microbatch and first_id is not None:
                raise ConfigError(
                    "The samples have sample_ids, and first_id would give them others. Leave one out."
                )
            microbatch.setdefault(
                "sample_ids", torch.tensor(indices, dtype=torch.int64, device="cpu") + first
            )
    count, (*targets, tokens) = len(ragged.lengths), packed.counts
    return Batch(
        packed.microbatches,
        Targets(*targets),
        tokens,
        count,
        1,
        False,
        (count,),
        _packed=(packed.placement, ranks),
    )


class Packed(NamedTuple):
    """One rank's microbatches, with no ids yet. The rest is the same on all ranks, unless `facts` differ.

    Attributes:
        counts: As from `Ragged.counts`.
        digest: A checksum of the tokens.
    """

    microbatches: list[dict[str, Any]]
    placement: Placement
    counts: tuple[int, int, int]
    digest: int
    facts: dict[str, Any]


@dataclass(frozen=True)
class Packer:
    """The options of `pack`, and the part of its work that needs no other rank."""

    max_tokens: int
    min_microbatches: int
    per_sample: Collection[str]
    cost: Callable[[np.ndarray], np.ndarray] | None

    def __post_init__(self) -> None:
        require_positive(max_tokens=self.max_tokens, min_microbatches=self.min_microbatches)
        if isinstance(self.per_sample, str) or not isinstance(self.per_sample, Collection):
            raise ConfigError(f"per_sample must be a list of keys, but is {self.per_sample!r}.")
        if self.cost is not None and not callable(self.cost):
            raise ConfigError(f"cost must be a function of an array of lengths, but is {self.cost!r}.")

    def facts(self) -> dict[str, Any]:
        sizes = {"max_tokens": int(self.max_tokens), "min_microbatches": int(self.min_microbatches)}
        return sizes | {"per_sample": sorted(self.per_sample)}

    def pack(self, ragged: Ragged, ranks: int, rank: int) -> Packed:
        placement, digests = Placement(self._place(ragged, ranks), ragged.lengths), ragged.digests()
        facts = {"the number of samples": len(ragged.lengths), "the samples' keys": sorted(map(str, digests))}
        facts |= {f"the checksum of the samples' {key}": digests[key] for key in sorted(digests, key=str)}
        facts["the checksum of the lengths and their places"] = xxh3_64_hexdigest(repr(placement).encode())
        microbatches = [ragged.microbatch(indices) for indices in placement.samples[rank]]
        return Packed(microbatches, placement, ragged.counts(), digests.get(ragged.key, 0), facts)

    def _place(self, ragged: Ragged, ranks: int) -> list[list[list[int]]]:
        if not ragged.lengths:
            return [[] for _ in range(ranks)]
        lengths, starts = np.array(ragged.lengths), ragged.bounds[:-1]
        sizes = np.add.reduceat(lengths, starts)
        if len(long := np.flatnonzero(sizes > self.max_tokens)):
            item = int(long[0])
            alone = ragged.bounds[item + 1] == starts[item] + 1
            who = (
                ragged.name(starts[item])
                if alone
                else f"Group {ragged.origin(item)}, whose samples stay together,"
            )
            raise InputError(
                f"{who} has {sizes[item]} tokens, but max_tokens is {self.max_tokens}. Cut it, leave it out, or raise "
                f"max_tokens to {sizes.max()}, which fits this batch."
            )
        costs = np.add.reduceat(self._costs(lengths.astype(np.float64)), starts)
        options = {"capacity": int(self.max_tokens), "at_least": int(self.min_microbatches)}
        members = [range(*span) for span in pairwise(ragged.bounds)]
        return [
            [[index for item in items for index in members[item]] for items in bins]
            for bins in place(sizes.tolist(), costs.tolist(), ranks=ranks, **options)
        ]

    def _costs(self, lengths: np.ndarray) -> np.ndarray:
        if self.cost is None:
            return lengths + lengths * lengths / _ATTENTION_EQUALS_LINEARS_AT
        costs = np.asarray(self.cost(lengths), np.float64)
        if costs.shape != lengths.shape or not (np.isfinite(costs) & (costs > 0)).all():
            raise ConfigError(
                f"cost must give a positive, finite number for each length, but gave {costs!r:.80}."
            )
        return costs
